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
from forkwise.models.precision import best_device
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


def gather_master(name: str, parameter: nn.Parameter, world: World) -> Tensor:
    """Return a trained parameter in float32, as the optimizer has it and not as it is rounded."""
    if parameter.dtype == torch.float32:
        return gather_param(name, parameter, world)
    from deepspeed.utils import safe_get_full_fp32_param

    return gather_tp_shards(name, safe_get_full_fp32_param(parameter), world)


class InferenceModel:
    """The model as it was before training wrapped it, holding weights only while they are needed.

    Each rank decodes on a copy of its own, so the ranks need not synchronize while they decode.
    """

    def __init__(self, model: PreTrainedModel, world: World, *, lora: bool = False) -> None:
        empty_parameters = {id(p): nn.Parameter(torch.empty(0), False) for p in model.parameters()}
        self.skeleton = deepcopy(model, empty_parameters)
        self.skeleton.eval()
        self._model = model
        # The weights that will not be trained, as they are mapped from their files.
        self._frozen = {
            n: p.data for n, p in model.named_parameters() if lora or not p.requires_grad
        }
        self._world = world

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yield the full weights one at a time, under their names in a plain checkpoint."""
        for name, _ in self.skeleton.named_parameters():
            gather = partial(gather_param, name, world=self._world)
            yield name, merged_lora_weight(self._model, name, gather).to(dtype)

    def masters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the full weights in float32 one at a time, with no rounding of an update."""
        for name, _ in self.skeleton.named_parameters():
            yield name, merged_lora_weight(self._model, name, partial(self._master, name))

    def _master(self, name: str, parameter: nn.Parameter) -> Tensor:
        if parameter.requires_grad:
            return gather_master(name, parameter, self._world)
        return self._frozen[name].to(best_device(), torch.float32)  # the model's copy is rounded

    @contextmanager
    def filled(self, dtype: torch.dtype, device: torch.device) -> Iterator[PreTrainedModel]:
        """Lend the model with the current weights."""
        try:
            for name, weight in self.weights(dtype):
                self.skeleton.get_parameter(name).data = weight.to(device)
            yield self.skeleton.to(device)  # buffers keep their dtype
        finally:
            for parameter in self.skeleton.parameters():
                parameter.data = parameter.new_empty(0)
