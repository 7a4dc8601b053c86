"""Stopping a forward pass at the LM head, so that logits can be made a few tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from forkwise.models.cpu.linear import fast_linear

# Many models scale or soft-cap their logits, each under a config key of its own. What a model makes
# of a tiny logit shows the scale, and what it makes of a huge one shows the cap.
_TINY, _HUGE = 2.0**-20, 2.0**60
_MAX_CAP = 2.0**30


@dataclass(frozen=True)
class Head:
    """A model's LM head with its inputs at T tokens: all that is needed to make their logits."""

    hidden: Tensor  # [T, width]
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None  # [vocabulary]
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, tokens: slice) -> Tensor:
        """Compute the float32 logits [tokens, vocabulary] that the model itself would return."""
        logits = fast_linear(self.hidden[tokens], self.weight, self.bias).float()
        if self.softcap:
            return torch.tanh(logits * (self.scale / self.softcap)) * self.softcap
        return logits if self.scale == 1 else logits * self.scale


def stop_at_head(model: nn.Module, forward: Callable[[], Any]) -> Head:
    """Call `forward`, which runs the model, with the head's matrix product left out.

    The head's tensors leave as the outputs of the head and of the model, where ZeRO-3 gathers
    weights and hooks the backward pass. So each rank gathers them once, whatever its tokens.
    """
    root: Any = getattr(model, "module", model)  # inside DeepSpeed's engine
    head, found = root.get_output_embeddings(), list[Tensor]()

    def probe(module: nn.Module, inputs: Any, outputs: tuple[Tensor, ...]) -> Tensor:
        found.extend(outputs)
        return torch.tensor([[[_TINY, _HUGE]]], device=outputs[0].device)

    head.forward = lambda hidden: (hidden, *(t.view_as(t) for t in _parameters(head)))
    try:
        with (
            head.register_forward_hook(probe),
            root.register_forward_hook(lambda _, __, out: (out.logits, *found), prepend=True),
        ):
            probed, hidden, weight, *bias = forward()
    finally:
        del head.forward
    tiny, huge = probed.flatten().tolist()
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return Head(
        hidden.squeeze(0).to(dtype),
        weight.to(dtype),
        bias[0].to(dtype) if bias else None,
        scale=tiny / _TINY,
        softcap=huge if huge < _MAX_CAP else None,
    )


def _parameters(head: Any) -> list[Tensor]:
    """Return the head's weight, and its bias if it has one. LoRA trains the tags' rows apart."""
    adapter = getattr(head, "token_adapter", None)
    layer: Any = head if adapter is None else adapter.base_layer
    weight = layer.weight
    if adapter is not None and not adapter.disable_adapters:
        weight = adapter.get_merged_weights(adapter.active_adapters)
    return [weight] if layer.bias is None else [weight, layer.bias]
