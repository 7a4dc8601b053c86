"""A model's plain weights, whatever has sharded or adapted them. Every function is a collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forkwise.configs.deepspeed import split_axis
from forkwise.rl.distributed.world import World
from forkwise.rl.lora import merged_lora_weight


def gather_tensor_parallel(name: str, part: Tensor, world: World) -> Tensor:
    """Of a parameter, or of anything of its shape, that tensor parallelism may have split."""
    if world.tensor == 1 or (axis := split_axis(name)) is None:
        return part
    from deepspeed.utils.groups import get_tensor_model_parallel_group

    parts = [torch.empty_like(part) for _ in range(world.tensor)]
    torch.distributed.all_gather(parts, part.contiguous(), get_tensor_model_parallel_group())
    return torch.cat(parts, axis)


def tensor_parallel_shard(name: str, tensor: Tensor, world: World) -> Tensor:
    axis = split_axis(name)
    return tensor if axis is None else tensor.chunk(world.tensor, axis)[world.rank % world.tensor]


def gather_param(name: str, parameter: nn.Parameter, world: World) -> Tensor:
    if not hasattr(parameter, "ds_id"):
        return gather_tensor_parallel(name, parameter.detach(), world)
    from deepspeed import zero

    with zero.GatheredParameters([parameter]):
        return gather_tensor_parallel(name, parameter.detach().clone(), world)


class InferenceModel:
    """The model as it was before training wrapped it, holding weights only while they are needed.

    Each rank decodes on a copy of its own, so ranks need not keep in step, and may end apart.
    """

    def __init__(self, model: PreTrainedModel, world: World) -> None:
        hollow = {id(p): nn.Parameter(torch.empty(0), False) for p in model.parameters()}
        self._copy = deepcopy(model, hollow)
        self._copy.eval()
        self._model = model
        self._world = world

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """One at a time, under their names in a plain checkpoint."""
        for name, _ in self._copy.named_parameters():
            yield (
                name,
                merged_lora_weight(
                    self._model, name, partial(gather_param, name, world=self._world)
                ).to(dtype),
            )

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
