"""The process that is one rank of one job: training a stage, or sampling on vLLM.

A process can set DeepSpeed or vLLM up only once.
"""

import atexit
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from forkwise.console import quiet_libraries
from forkwise.data.parallel import exit_with_parent
from forkwise.errors import Paused, RankFailure, UserError, explain
from forkwise.models.cpu.malloc import keep_freed_memory
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.zero import init_distributed
from forkwise.rl.spec import StageSpec

# vLLM reads these when it is imported, which TRL does.
_VLLM_DEFAULTS = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True)
class Rendezvous:
    """Where ranks find each other: a file on one machine, as a TCP store opens every interface."""

    name: str  # the file, or a prefix in the store
    address: tuple[str, int] | None = None

    def store(self, world_size: int) -> dist.Store:
        if self.address:
            return dist.PrefixStore(self.name, dist.TCPStore(*self.address))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        return dist.FileStore(self.name, world_size)


class RankProcess:
    def __init__(self, info: RankInfo, spec_file: Path, rendezvous: Rendezvous) -> None:
        context = multiprocessing.get_context("spawn")
        self._rank = info.rank
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(info, spec_file, rendezvous, theirs))
        self._process.start()
        theirs.close()
        self.ended = False

    def messages(self) -> Iterator[Any]:
        """Yield the messages received so far, and raise if the rank has failed or died."""
        code = self._process.exitcode
        while self._pipe.poll():
            try:
                message = self._pipe.recv()
            except (EOFError, ConnectionResetError):
                break
            if isinstance(message, Exception):
                raise message
            yield message
        if code:
            cause = f"was killed by signal {-code}" if code < 0 else "failed with the error above"
            raise RankFailure(f"rank {self._rank} {cause}")
        self.ended = code == 0

    def send(self, message: Any) -> None:
        with suppress(BrokenPipeError):  # `messages` then says how the rank has ended
            self._pipe.send(message)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _main(info: RankInfo, spec_file: Path, rendezvous: Rendezvous, pipe: Connection) -> None:
    watchdog = threading.Thread(target=exit_with_parent, daemon=True)
    watchdog.start()
    os.dup2(2, 1)  # DeepSpeed prints on standard output, which is kept for results
    os.environ.update(_VLLM_DEFAULTS | dict(os.environ))
    quiet_libraries()
    keep_freed_memory()
    try:
        init_distributed(info, rendezvous.store(info.ranks))
        _work(spec := pickle.loads(spec_file.read_bytes()), pipe)
    except Exception as error:
        if not isinstance(error, Paused) and not explain(error):
            raise
        pipe.send(error if isinstance(error, Paused) else UserError(explain(error)))
        watchdog.join()  # exiting now would make the other ranks fail, and bury the message
    dist.barrier()
    dist.destroy_process_group()
    if spec.vllm.mode == "colocate":
        # The last to be registered runs first. `vllm_colocated.py` says why vLLM's must not run.
        atexit.register(os._exit, 0)


def _work(spec: Any, pipe: Connection) -> None:
    if isinstance(spec, StageSpec):
        from forkwise.rl.train import train_stage

        pipe.send(train_stage(spec, lambda *row: pipe.send(row)))
    else:
        from forkwise.launch.distributed.sampling import serve_jobs

        serve_jobs(spec, pipe)
