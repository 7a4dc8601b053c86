"""Computing in float32 with weights that are held in half precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Cast each parameter as the forward pass reads it, so that no float32 model ever exists."""
    narrow = [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dtype in (torch.bfloat16, torch.float16)
    ]
    for module, name in narrow:
        parametrize.register_parametrization(module, name, _Upcast(), unsafe=True)
    try:
        yield
    finally:
        for module, name in narrow:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)


class _Upcast(nn.Module):
    def forward(self, parameter: Tensor) -> Tensor:
        return parameter.float()
