"""Which architectures can run tree attention. Others are refused, with the reason."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from forkwise.data.packing import pack
from forkwise.data.trace import Fork, Span, Thread, Trace
from forkwise.errors import UserError
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.logprobs import collate
from forkwise.models.upcast import in_float32

_SOFTMAX_LAYERS = {"full_attention", "sliding_attention"}


def check_architecture(config: PreTrainedConfig) -> None:
    """Refuse what the config alone rules out, before any weight is read."""
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _refusal(config, "it is not a decoder-only language model")
    text = config.get_text_config()
    if other_layers := set(getattr(text, "layer_types", None) or ()) - _SOFTMAX_LAYERS:
        raise _refusal(config, f"it has layers of the kind {', '.join(sorted(other_layers))}")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not hasattr(text, "num_attention_heads"):
        raise _refusal(config, "it has recurrent layers, and threads need softmax attention")
    if not model_class._can_set_attn_implementation():
        raise _refusal(config, "its attention does not use transformers' AttentionInterface")


@torch.no_grad()
def enable_trees(model: PreTrainedModel) -> None:
    """Switch to tree attention, and prove on a small tree that the model computes the same."""
    check_architecture(model.config)
    model.eval()
    prompt, sibling, child = (1, 2, 3), (4, 5, 6, 7), (8, 9, 10)
    plain = torch.tensor([prompt + child], device=model.device)
    with in_float32(model):
        expected = model(input_ids=plain, use_cache=False).logits[0, -len(child) :].float()

    use_tree_attention(model)
    # The last token is predicted, and predicts nothing.
    fork = Fork(tuple(Thread((Span(ids, sampled=True),)) for ids in (sibling, (*child, 1))))
    batch = collate(pack(Trace(prompt, Thread((fork,)))), model.device)
    try:
        with in_float32(model):
            actual = batch.head(model).logits(slice(-len(child), None))
    except (TypeError, AttributeError, ValueError, RuntimeError, IndexError) as error:
        raise _refusal(model.config, f"it cannot run tree attention ({error})") from error
    if actual.shape != expected.shape or (actual - expected).norm() > 1e-3 * expected.norm():
        raise _refusal(model.config, "its output on a tree differs from a plain forward pass")


def _refusal(config: PreTrainedConfig, reason: str) -> UserError:
    name = config.architectures[0] if config.architectures else type(config).__name__
    return UserError(f"{name} (model type '{config.model_type}') is not supported: {reason}")
