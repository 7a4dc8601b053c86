"""Running under DeepSpeed: joining the ranks, and measuring what each one holds."""

import os
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from forkwise.configs.deepspeed import deepspeed_config
from forkwise.configs.schema import Sharding
from forkwise.errors import UserError
from forkwise.rl.distributed.rank import RankInfo

# Ranks wait while others decode, or write a model. One that dies is noticed by other means.
_PATIENCE = timedelta(hours=3)


@dataclass(frozen=True)
class ShardSizes:
    """Element counts on one rank, after training."""

    ranks: int
    parameters_held: int
    optimizer_held: int


def name_accelerator() -> None:
    """Left to guess, DeepSpeed warns on standard output, even when a library only imports it."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def init_distributed(place: RankInfo, store: torch.distributed.Store) -> None:
    """Call first in each process of a job, before any trainer's config exists."""
    name_accelerator()
    on_gpu = torch.cuda.is_available()
    os.environ.update(
        RANK=str(place.rank),
        LOCAL_RANK=str(place.local_rank),
        WORLD_SIZE=str(place.ranks),
        LOCAL_WORLD_SIZE=str(place.local_ranks),
        ACCELERATE_USE_DEEPSPEED="true",
    )
    if on_gpu:
        if place.local_rank >= (gpus := torch.cuda.device_count()):
            raise UserError(f"rank {place.rank} has no GPU of its own: its machine has {gpus}")
        torch.cuda.set_device(place.local_rank)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_ranks))

    import deepspeed.ops
    from accelerate import PartialState

    # DeepSpeed would spend minutes compiling this optional shared-memory transport for CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed calls collectives by names that torch has deprecated, which warns at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    backend = "nccl" if on_gpu else "gloo"
    torch.distributed.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.ranks, timeout=_PATIENCE
    )
    PartialState(backend=backend)


def partition(model: nn.Module, sharding: Sharding) -> None:
    """For ZeRO-3, a parameter at a time. DeepSpeed would first move the whole model to the GPU."""
    if sharding.zero != 3 or sharding.tensor > 1:
        return
    import deepspeed

    zero = deepspeed_config(sharding, bfloat16=False)["zero_optimization"]
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
    host = "cpu" if sharding.offload_parameters else None
    deepspeed.zero.Init(model, remote_device=host, config_dict_or_path=config, dtype=torch.float32)
    # peft reads a table from outside the module that holds it, and the gradient of its trained
    # rows comes after ZeRO would have let them go.
    for module in model.modules():
        if hasattr(module, "token_adapter"):
            deepspeed.utils.set_z3_leaf_module(module, True)
            for rows in module.get_submodule("token_adapter.trainable_tokens_delta").parameters():
                deepspeed.zero.register_external_parameter(model, rows)


def unwrap_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """accelerate and DeepSpeed each wrap the optimizer that has the state."""
    return unwrap_optimizer(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def shard_sizes(model: nn.Module, optimizer: Any, ranks: int) -> ShardSizes:
    return ShardSizes(
        ranks=ranks,
        parameters_held=sum(getattr(p, "ds_tensor", p).numel() for p in model.parameters()),
        optimizer_held=sum(
            value.numel()
            for state in unwrap_optimizer(optimizer).state.values()
            for value in state.values()
            if torch.is_tensor(value) and value.ndim
        ),
    )
