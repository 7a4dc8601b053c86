"""A model's plain weights, whatever has sharded or adapted them. Every function is a collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forkwise.configs.deepspeed import split_axis
from forkwise.rl.distributed.world import Grid
from forkwise.rl.lora import folded


def unsplit(name: str, part: Tensor, grid: Grid) -> Tensor:
    """Of a parameter, or of anything of its shape, that tensor parallelism may have split."""
    if grid.tensor == 1 or (axis := split_axis(name)) is None:
        return part
    from deepspeed.utils.groups import get_tensor_model_parallel_group

    parts = [torch.empty_like(part) for _ in range(grid.tensor)]
    torch.distributed.all_gather(parts, part.contiguous(), get_tensor_model_parallel_group())
    return torch.cat(parts, axis)


def own_part(name: str, tensor: Tensor, grid: Grid) -> Tensor:
    axis = split_axis(name)
    return tensor if axis is None else tensor.chunk(grid.tensor, axis)[grid.rank % grid.tensor]


def whole(name: str, parameter: nn.Parameter, grid: Grid) -> Tensor:
    if not hasattr(parameter, "ds_id"):
        return unsplit(name, parameter.detach(), grid)
    from deepspeed import zero

    with zero.GatheredParameters([parameter]):
        return unsplit(name, parameter.detach().clone(), grid)


class PlainCopy:
    """The model as it was before training wrapped it, holding weights only while they are needed.

    Each rank decodes on a copy of its own, so ranks need not keep in step, and may end apart.
    """

    def __init__(self, model: PreTrainedModel, grid: Grid) -> None:
        hollow = {id(p): nn.Parameter(torch.empty(0), False) for p in model.parameters()}
        self._copy = deepcopy(model, hollow)
        self._copy.eval()
        self._model = model
        self._grid = grid

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """One at a time, under their names in a plain checkpoint."""
        for name, _ in self._copy.named_parameters():
            yield name, folded(self._model, name, partial(whole, name, grid=self._grid)).to(dtype)

    @contextmanager
    def filled(self, dtype: torch.dtype, device: torch.device | None) -> Iterator[PreTrainedModel]:
        """With no device, this rank only helps the others. Buffers keep their format."""
        try:
            for name, weight in self.weights(dtype):
                if device is not None:
                    self._copy.get_parameter(name).data = weight.to(device)
            yield self._copy.to(device)
        finally:
            for parameter in self._copy.parameters():
                parameter.data = parameter.new_empty(0)
