"""Running under DeepSpeed: joining the ranks, and measuring what each one holds."""

import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Held:
    """Element counts on one rank, after training."""

    ranks: int
    parameters_held: int
    optimizer_held: int


def name_accelerator() -> None:
    """Left to guess, DeepSpeed warns on standard output, even when a library only imports it."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def join_ranks(rank: int, ranks: int, rendezvous: Path) -> None:
    """Call first in each process of a one-machine job, before any trainer's config exists."""
    name_accelerator()
    on_gpu = torch.cuda.is_available()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_WORLD_SIZE=str(ranks),
        ACCELERATE_USE_DEEPSPEED="true",
    )
    if on_gpu:
        torch.cuda.set_device(rank)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))

    import deepspeed.ops
    from accelerate import PartialState

    # DeepSpeed would spend minutes compiling this optional shared-memory transport for CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed calls collectives by names that torch has deprecated, which warns at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    backend = "nccl" if on_gpu else "gloo"
    # A file, because a TCP store listens on every interface whatever its address.
    store = torch.distributed.FileStore(str(rendezvous), ranks)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    PartialState(backend=backend)


def measure(model: torch.nn.Module, optimizer: Any, ranks: int) -> Held:
    # accelerate and DeepSpeed each wrap the optimizer that has the state.
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return Held(
        ranks=ranks,
        parameters_held=sum(getattr(p, "ds_tensor", p).numel() for p in model.parameters()),
        optimizer_held=sum(
            value.numel()
            for state in optimizer.state.values()
            for value in state.values()
            if torch.is_tensor(value) and value.ndim
        ),
    )
