"""Tree attention, plugged into transformers as an attention implementation.

The model gets the tokens of a whole batch as one flat sequence with no padding. Only here are
they sorted into rows, and each attends to the slots of its row that a `Pattern` allows. Decoding
and training both come through here; they differ in where the keys live.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

TREE_ATTENTION = "forkwise_tree"


@dataclass
class Pattern:
    """Who attends to what in one forward pass: N tokens, in R rows of Q queries and K keys."""

    places: Tensor  # [N], each token's index into the flattened R x Q grid
    allowed: Tensor  # [R, Q, K], bool
    positions: Tensor  # [N]
    key_positions: Tensor  # [R, K]
    # Stores a layer's new keys and values [N, H, D], and returns all of them [R, H, K, D].
    # With no cache, the keys are this pass's own tokens.
    cache: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    _masks: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    def to_rows(self, flat: Tensor) -> Tensor:
        """[N, ...] -> [R, Q, ...]"""
        rows, queries, _ = self.allowed.shape
        grid = flat.new_zeros(rows * queries, *flat.shape[1:]).index_copy_(0, self.places, flat)
        return grid.view(rows, queries, *flat.shape[1:])

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, [R, 1, Q, K]. A sliding window counts positions, not slots."""
        if (window, dtype) not in self._masks:
            allowed = self.allowed
            if window is not None:
                oldest = self.to_rows(self.positions) - window
                allowed = allowed & (self.key_positions[:, None, :] > oldest[:, :, None])
            # Finite, so that a padding query, which may see nothing, gives no NaN.
            mask = torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype)
            self._masks[window, dtype] = mask.masked_fill_(allowed, 0)[:, None]
        return self._masks[window, dtype]


def tree_logits(model: nn.Module, ids: Tensor, pattern: Pattern, wanted: Tensor) -> Tensor:
    """The logits after the `wanted` ones of N tokens, [len(wanted), vocabulary], in float32."""
    # Every model hands a 4-D mask to its layers as it is, while some drop extra arguments.
    carrier = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device)
    vars(carrier)["tree_pattern"] = pattern
    output = model(
        input_ids=ids[None],
        attention_mask=carrier,
        position_ids=pattern.positions[None],
        use_cache=False,
        logits_to_keep=wanted,
    )
    logits: Tensor = output.logits[0].float()
    return logits


def use_tree_attention(model: PreTrainedModel) -> None:
    """From here on the model runs through `tree_logits` only. Saved copies are unaffected."""
    AttentionInterface.register(TREE_ATTENTION, _attend)
    model.set_attn_implementation(TREE_ATTENTION)


def _attend(
    module: Any,
    query: Tensor,  # [1, H, N, D], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    pattern: Pattern = attention_mask.tree_pattern
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    query = pattern.to_rows(query).transpose(1, 2)
    if pattern.cache is None:
        key, value = (pattern.to_rows(x).transpose(1, 2) for x in (key, value))
    else:
        key, value = pattern.cache(key, value)
    window = others["sliding_window"] if "sliding_window" in others else _window(module)
    mask = pattern.mask(window, query.dtype)
    if softcap is None and s_aux is None:
        grouped = key.shape[1] != query.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, scale=scaling, enable_gqa=grouped
        )
    else:
        output = _attend_stepwise(query, key, value, mask, scaling, softcap, s_aux)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, pattern.places)[None], None


def _window(module: Any) -> int | None:
    """The window of a layer that leaves it to transformers' mask, and so does not pass it."""
    config = getattr(module, "config", None)
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def _attend_stepwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For what the fused kernel lacks: capped scores (Gemma 2) and sink logits (gpt-oss)."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]] @ value
