"""Recovering a model's plain weights from ZeRO, TP (tensor parallelism) and LoRA.

Gathering is a collective, so every rank must take part.
"""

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


def gather_tp_shards(name: str, part: Tensor, world: World) -> Tensor:
    """Join the TP shards of the parameter `name`, or of any tensor that has its shape."""
    if world.tensor == 1 or (axis := split_axis(name)) is None:
        return part
    from deepspeed.utils.groups import get_tensor_model_parallel_group

    parts = [torch.empty_like(part) for _ in range(world.tensor)]
    torch.distributed.all_gather(parts, part.contiguous(), get_tensor_model_parallel_group())
    return torch.cat(parts, axis)


def tp_shard(name: str, tensor: Tensor, world: World) -> Tensor:
    axis = split_axis(name)
    return tensor if axis is None else tensor.chunk(world.tensor, axis)[world.rank % world.tensor]


def gather_param(name: str, parameter: nn.Parameter, world: World) -> Tensor:
    if not hasattr(parameter, "ds_id"):
        return gather_tp_shards(name, parameter.detach(), world)
    from deepspeed import zero

    with zero.GatheredParameters([parameter]):
        return gather_tp_shards(name, parameter.detach().clone(), world)


class InferenceModel:
    """The model as it was before training wrapped it, holding weights only while they are needed.

    Each rank decodes on a copy of its own, so the ranks need not synchronize while they decode.
    """

    def __init__(self, model: PreTrainedModel, world: World) -> None:
        empty_parameters = {id(p): nn.Parameter(torch.empty(0), False) for p in model.parameters()}
        self._copy = deepcopy(model, empty_parameters)
        self._copy.eval()
        self._model = model
        self._world = world

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yield the full weights one at a time, under their names in a plain checkpoint."""
        for name, _ in self._copy.named_parameters():
            gather = partial(gather_param, name, world=self._world)
            yield name, merged_lora_weight(self._model, name, gather).to(dtype)

    @contextmanager
    def filled(self, dtype: torch.dtype, device: torch.device | None) -> Iterator[PreTrainedModel]:
        """Lend the model with current weights. A rank with no `device` only helps to gather."""
        try:
            for name, weight in self.weights(dtype):
                if device is not None:
                    self._copy.get_parameter(name).data = weight.to(device)
            yield self._copy.to(device)  # buffers keep their dtype
        finally:
            for parameter in self._copy.parameters():
                parameter.data = parameter.new_empty(0)
