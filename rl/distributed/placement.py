"""Putting a memory-mapped model on this rank's device, one parameter at a time.

No rank then holds a whole model in its own host memory, whatever the model's size.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from forkwise.configs.deepspeed import deepspeed_config, split_axis
from forkwise.configs.schema import Sharding
from forkwise.models.precision import best_device


def place(model: nn.Module, sharding: Sharding, dtype: torch.dtype) -> None:
    """Cast a model's parameters, and move them to the device or into their ZeRO-3 partitions."""
    if sharding.zero == 3 and sharding.tensor == 1:
        _partition(model, sharding, dtype)
        return
    for name, parameter in model.named_parameters():
        if sharding.tensor == 1 or split_axis(name) is None:
            # What is trained must let go of its file, which may be a checkpoint that is pruned.
            parameter.data = parameter.data.to(best_device(), dtype, copy=parameter.requires_grad)
        elif dtype == torch.float32:  # DeepSpeed moves each rank's part, and casts only downwards
            parameter.data = parameter.data.float()
    if sharding.tensor == 1:
        model.to(best_device())


def tile_mlps(model: nn.Module, tiles: int) -> None:
    """Have DeepSpeed run each MLP on a part of the tokens at a time, and keep no activations."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    def tiled(mlp: nn.Module, hidden: torch.Tensor) -> Any:
        return TiledMLP.apply(type(mlp).forward, mlp, hidden, tiles, [*mlp.parameters()])

    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.forward = partial(tiled, module)


def _partition(model: nn.Module, sharding: Sharding, dtype: torch.dtype) -> None:
    import deepspeed

    zero = deepspeed_config(sharding, bfloat16=False)["zero_optimization"]
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
    host = "cpu" if sharding.offload_parameters else None
    deepspeed.zero.Init(_CastOnAccess(model, dtype), remote_device=host, config_dict_or_path=config)
    for buffer in model.buffers():  # DeepSpeed moves nothing of a model that is partitioned already
        buffer.data = buffer.data.to(best_device())
    # peft reads a table from outside the module that holds it, and the gradient of its trained
    # rows comes after ZeRO would have let them go.
    for module in model.modules():
        if hasattr(module, "token_adapter"):
            for parameter in module.parameters():
                deepspeed.zero.register_external_parameter(module, parameter)
            for rows in module.get_submodule("token_adapter.trainable_tokens_delta").parameters():
                deepspeed.zero.register_external_parameter(model, rows)


class _CastOnAccess(nn.Module):
    """Casts each parameter just before ZeRO-3 partitions it, which it does in whatever dtype."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self._model, self._dtype = model, dtype

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        for parameter in self._model.parameters():
            parameter.data = parameter.data.to(best_device(), self._dtype, copy=True)
            yield parameter
