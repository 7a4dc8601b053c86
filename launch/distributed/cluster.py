"""Coordinating the processes that a launcher started, one for each rank.

Rank 0 runs the pipeline. To train a stage or to sample on vLLM, it announces a pickled spec, and
every process starts a worker on it. Only rank 0 reports, and only it exits with an error.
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
_TO_ARRIVE, _TO_ANSWER = 600, 40  # timeouts in seconds: for a rank's first heartbeat, and its next


class Cluster:
    def __init__(self, env: LauncherEnv) -> None:
        self._env = env
        is_master = env.rank == 0 and not env.has_store
        with _connected(env):
            timeout = timedelta(seconds=_TO_ARRIVE)
            store = dist.TCPStore(*env.address, is_master=is_master, timeout=timeout)
        self._store = dist.PrefixStore(f"forkwise/{env.attempt}", store)
        self._jobs = 0
        self._heartbeats: dict[int, tuple[int, float]] = {}  # by rank: the count, and its time

    def announce(self, spec_file: Path) -> RankProcess:
        """Tell every rank to work on the spec in this file, and start rank 0's worker."""
        self._store.set(f"job/{self._jobs}", str(spec_file.resolve()))
        self._heartbeats.clear()
        return self._start(spec_file)

    def check(self) -> None:
        """Raise the error of any other rank that has failed or gone silent."""
        for failure in (UserError, RankFailure):
            if self._store.check([failure.__name__]):
                raise failure(self._store.get(failure.__name__).decode())
        now = time.monotonic()
        for rank in range(1, self._env.ranks):
            beat = self._store.add(f"beat/{rank}", 0)
            last, since = self._heartbeats.setdefault(rank, (beat, now))
            if beat != last:
                self._heartbeats[rank] = beat, now
            elif now - since > (_TO_ANSWER if beat else _TO_ARRIVE):
                raise RankFailure(f"rank {rank} does not answer")

    def dismiss(self) -> None:
        """Tell the other ranks to exit, and wait for them, since the store ends with this one."""
        self._store.set("end", "")
        deadline = time.monotonic() + _TO_ANSWER / 4
        while self._store.add("left", 0) < self._env.ranks - 1 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def follow(self) -> None:
        """Run a worker for each announced job until dismissed. Every rank but 0 does this."""
        process, stopped = None, False
        try:
            with _connected(self._env):
                while not self._store.check(["end"]):
                    self._store.add(f"beat/{self._env.rank}", 1)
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

    def _start(self, spec_file: Path) -> RankProcess:
        self._jobs += 1
        name = f"forkwise/{self._env.attempt}/worker/{self._jobs}"
        return RankProcess(self._env, spec_file, Rendezvous(name, self._env.address))


@contextmanager
def _connected(env: LauncherEnv) -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        host, port = env.address
        cause = str(error).splitlines()[0]
        raise RankFailure(f"no contact with rank 0 at {host}:{port}: {cause}") from None
