"""The processes that a launcher started, one for each rank.

The first runs the pipeline. For each training stage it announces a job, and every one of them runs
its rank of it. Only the first reports, and only it exits with an error.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from forkwise.errors import Paused, RankFailure, UserError
from forkwise.launch.distributed.env import LauncherEnv
from forkwise.launch.distributed.worker import RankProcess, Rendezvous

POLL_SECONDS = 0.1
_TO_ARRIVE, _TO_ANSWER = 600, 40  # seconds


class Cluster:
    def __init__(self, launched: LauncherEnv) -> None:
        self._launched = launched
        serves = launched.rank == 0 and not launched.has_store
        with _connected(launched):
            wait = timedelta(seconds=_TO_ARRIVE)
            store = dist.TCPStore(*launched.address, is_master=serves, timeout=wait)
        self._store = dist.PrefixStore(f"forkwise/{launched.attempt}", store)
        self._jobs = 0
        self._heard: dict[int, tuple[int, float]] = {}  # each rank's beat, and since when

    def announce(self, job: Path) -> RankProcess:
        self._store.set(f"job/{self._jobs}", str(job.resolve()))
        self._heard.clear()
        return self._start(job)

    def check(self) -> None:
        """Raises what has gone wrong on another rank."""
        for failure in (UserError, RankFailure):
            if self._store.check([failure.__name__]):
                raise failure(self._store.get(failure.__name__).decode())
        now = time.monotonic()
        for rank in range(1, self._launched.ranks):
            beat = self._store.add(f"beat/{rank}", 0)
            last, since = self._heard.setdefault(rank, (beat, now))
            if beat != last:
                self._heard[rank] = beat, now
            elif now - since > (_TO_ANSWER if beat else _TO_ARRIVE):
                raise RankFailure(f"rank {rank} does not answer")

    def dismiss(self) -> None:
        """The store ends with this process, so the others must have read it by then."""
        self._store.set("end", "")
        deadline = time.monotonic() + _TO_ANSWER / 4
        while self._store.add("left", 0) < self._launched.ranks - 1 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def follow(self) -> None:
        """All that a process other than the first does."""
        process, stopped = None, False
        try:
            with _connected(self._launched):
                while not self._store.check(["end"]):
                    self._store.add(f"beat/{self._launched.rank}", 1)
                    if process and not process.ended:
                        stopped = stopped or self._has_stopped(process)
                    elif self._store.check([key := f"job/{self._jobs}"]):
                        process = self._start(Path(self._store.get(key).decode()))
                    time.sleep(POLL_SECONDS)
                self._store.add("left", 1)
        finally:
            if process:
                process.kill()

    def _has_stopped(self, process: RankProcess) -> bool:
        try:
            list(process.messages())
        except Paused:
            return True
        except (UserError, RankFailure) as error:
            self._store.set(type(error).__name__, str(error))
            return True
        return False

    def _start(self, job: Path) -> RankProcess:
        self._jobs += 1
        name = f"forkwise/{self._launched.attempt}/stage/{self._jobs}"
        return RankProcess(self._launched, job, Rendezvous(name, self._launched.address))


@contextmanager
def _connected(launched: LauncherEnv) -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        host, port = launched.address
        cause = str(error).splitlines()[0]
        raise RankFailure(f"no contact with rank 0 at {host}:{port}: {cause}") from None
