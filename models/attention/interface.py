"""Tree attention, plugged into transformers as an attention implementation.

The model gets the tokens of a whole batch as one flat sequence. Only attention knows of the tree.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from forkwise.models.attention.sdpa import Variant
from forkwise.models.cpu.linear import use_fast_linear

TREE_ATTENTION = "forkwise_tree"


class Attention(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """Attend over [1, H, N, D] inputs, giving [1, N, H, D]. KV heads may be fewer than H."""


def tree_logits(
    model: nn.Module, ids: Tensor, positions: Tensor, attention: Attention, wanted: Tensor
) -> Tensor:
    """Run N tokens, and return float32 logits [len(wanted), vocabulary] after the `wanted` ones."""
    logits: Tensor = run_tree(model, ids, positions, attention, wanted).logits
    return logits.squeeze(0).float()


def run_tree(
    model: nn.Module, ids: Tensor, positions: Tensor, attention: Attention, wanted: Tensor
) -> Any:
    """Run N tokens, of which only the `wanted` ones reach the LM head, and return the output."""
    # Every model hands a 4-D mask to its layers as it is, while some drop extra arguments.
    carrier = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device)
    vars(carrier)["tree_attention"] = attention
    return model(
        input_ids=ids[None],
        attention_mask=carrier,
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=wanted,
    )


def use_tree_attention(model: PreTrainedModel) -> None:
    """Switch a model to run through `run_tree` only. Saved copies are unaffected."""
    AttentionInterface.register(TREE_ATTENTION, _attend)
    model.set_attn_implementation(TREE_ATTENTION)
    use_fast_linear(model)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    attention: Attention = attention_mask.tree_attention
    window = others["sliding_window"] if "sliding_window" in others else sliding_window(module)
    if query.dtype != value.dtype:  # under autocast, RoPE leaves queries and keys in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    return attention.attend(query, key, value, Variant(scaling, window, softcap, s_aux)), None


def sliding_window(module: Any) -> int | None:
    """Find the sliding window that transformers' mask gives an attention layer."""
    config = getattr(module, "config", None)
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None
