"""Running under DeepSpeed: the process group, and the size of each shard."""

import os
import sys
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from forkwise.errors import UserError
from forkwise.rl.distributed.rank import RankInfo

# Ranks wait while others decode, or write a model. One that dies is noticed by other means.
_TIMEOUT = timedelta(hours=3)


@dataclass(frozen=True)
class ShardSizes:
    """How many parameter and optimizer elements one rank holds, after training."""

    ranks: int
    parameters_held: int
    optimizer_held: int


def set_deepspeed_accelerator() -> None:
    """Tell DeepSpeed if there is no GPU. Left to guess, it warns on standard output at import."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def init_distributed(info: RankInfo, store: torch.distributed.Store | None) -> None:
    """Join the process group, unless there is no `store` and the process is in one already.

    Call it first in each process, before any trainer's config exists.
    """
    set_deepspeed_accelerator()
    on_gpu = torch.cuda.is_available()
    os.environ.update(
        RANK=str(info.rank),
        LOCAL_RANK=str(info.local_rank),
        WORLD_SIZE=str(info.ranks),
        LOCAL_WORLD_SIZE=str(info.local_ranks),
        ACCELERATE_USE_DEEPSPEED="true",
    )
    if on_gpu:
        if info.local_rank >= (gpus := torch.cuda.device_count()):
            raise UserError(f"rank {info.rank} has no GPU of its own: its machine has {gpus}")
        torch.cuda.set_device(info.local_rank)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // info.local_ranks))

    import deepspeed.ops
    from accelerate import PartialState

    # DeepSpeed would spend minutes compiling this optional shared-memory transport for CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed calls collectives by names that torch has deprecated, which warns at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    backend = "nccl" if on_gpu else "gloo"
    if store is not None:
        torch.distributed.init_process_group(
            backend, store=store, rank=info.rank, world_size=info.ranks, timeout=_TIMEOUT
        )
    PartialState(backend=backend)


def adopt_launcher() -> None:
    """Put DeepSpeed in charge of the process group that a script's own TRL config has joined."""
    from forkwise.rl.trl_patches import forget_distributed_state

    if not torch.distributed.is_initialized():
        raise UserError("sharding needs ranks: start the script with torchrun, or use forkwise.run")
    if "deepspeed.comm" in sys.modules and sys.modules["deepspeed.comm"].is_initialized():
        raise UserError("DeepSpeed takes one trainer in a process: start a script for each")
    forget_distributed_state()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    init_distributed(RankInfo(*(int(os.environ[name]) for name in names)), None)


def unwrap_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """Return the optimizer that has the state, which accelerate and DeepSpeed each wrap."""
    return unwrap_optimizer(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def shard_sizes(model: nn.Module, optimizer: Any, ranks: int) -> ShardSizes:
    parameters = sum(getattr(p, "ds_tensor", p).numel() for p in model.parameters())
    values = (v for state in unwrap_optimizer(optimizer).state.values() for v in state.values())
    moments = sum(value.numel() for value in values if torch.is_tensor(value) and value.ndim)
    return ShardSizes(ranks, parameters, moments)
