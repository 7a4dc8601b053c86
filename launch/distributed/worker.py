"""One rank of one stage, in a new process. DeepSpeed cannot be set up twice in one."""

import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from forkwise.console import quiet_libraries
from forkwise.errors import Paused, RankFailure, UserError, explain
from forkwise.models.cpu.malloc import keep_freed_memory
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.zero import init_distributed


@dataclass(frozen=True)
class Rendezvous:
    """The ranks of one machine meet through a file: a TCP store listens on every interface."""

    name: str  # the file, or a prefix in the store
    address: tuple[str, int] | None = None

    def store(self, ranks: int) -> dist.Store:
        if self.address:
            return dist.PrefixStore(self.name, dist.TCPStore(*self.address))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        return dist.FileStore(self.name, ranks)


class RankProcess:
    def __init__(self, place: RankInfo, job: Path, meeting: Rendezvous) -> None:
        context = multiprocessing.get_context("spawn")
        self._rank = place.rank
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(place, job, meeting, theirs))
        self._process.start()
        theirs.close()
        self.ended = False

    def messages(self) -> Iterator[Any]:
        """Those that have come. Raises what the rank raised, or that it died."""
        code = self._process.exitcode
        while self._pipe.poll():
            try:
                message = self._pipe.recv()
            except EOFError:
                break
            if isinstance(message, Exception):
                raise message
            yield message
        if code:
            how = f"was killed by signal {-code}" if code < 0 else "failed with the error above"
            raise RankFailure(f"rank {self._rank} {how}")
        self.ended = code == 0

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _main(place: RankInfo, job: Path, meeting: Rendezvous, pipe: Connection) -> None:
    watch = threading.Thread(target=_end_with_parent, daemon=True)
    watch.start()
    os.dup2(2, 1)  # DeepSpeed prints on standard output, which is kept for results
    quiet_libraries()
    keep_freed_memory()
    try:
        init_distributed(place, meeting.store(place.ranks))
        from forkwise.rl.train import train_stage

        pipe.send(train_stage(pickle.loads(job.read_bytes()), lambda *row: pipe.send(row)))
    except Exception as error:
        if not isinstance(error, Paused) and not explain(error):
            raise
        pipe.send(error if isinstance(error, Paused) else UserError(explain(error)))
        watch.join()  # to leave now would make the other ranks fail, and bury the message
    dist.barrier()
    dist.destroy_process_group()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
