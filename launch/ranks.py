"""Training a stage in this process, or in one new process for each DeepSpeed rank."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

from forkwise.configs.errors import UserError
from forkwise.engine.precision import release_device
from forkwise.launch.console import quiet_libraries
from forkwise.launch.memory import keep_freed_memory
from forkwise.rl.job import Job, Log
from forkwise.rl.sharding import Held, join_ranks

_POLL_SECONDS = 0.1


def check_devices(ranks: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        raise UserError(f"launch.ranks is {ranks}, and this machine has {gpus} GPUs")


def train_on_ranks(job: Job, log: Log) -> Held:
    """Metrics come back to this process. When one rank fails, the others are ended."""
    release_device()
    if not job.config.uses_deepspeed():
        from forkwise.rl.stage import train

        return train(job, log)

    messages = torch.multiprocessing.get_context("spawn").SimpleQueue()
    held = None
    with tempfile.TemporaryDirectory() as scratch:
        ranks = torch.multiprocessing.start_processes(
            _rank_main,
            args=(job, Path(scratch, "rendezvous"), messages),
            nprocs=job.config.launch.ranks,
            join=False,
        )
        try:
            ended = False
            while not ended:
                ended = ranks.join(_POLL_SECONDS)
                while not messages.empty():
                    match message := messages.get():
                        case UserError():
                            raise message
                        case Held():
                            held = message
                        case _:
                            log(*message)
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
    assert held is not None
    return held


def _rank_main(rank: int, job: Job, rendezvous: Path, messages: Any) -> None:
    os.dup2(2, 1)  # DeepSpeed prints on standard output, which is kept for results
    quiet_libraries()
    keep_freed_memory()
    join_ranks(rank, job.config.launch.ranks, rendezvous)
    from forkwise.rl.stage import train

    try:
        held = train(job, lambda step, metrics: messages.put((step, metrics)))
    except UserError as error:
        messages.put(error)
        return
    if rank == 0:
        messages.put(held)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
