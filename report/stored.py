"""Rollouts that stay in their file until they are shown, since their tokens can fill the memory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from zlib import crc32

from forkwise.configs.schema import Threads
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Thread, Trace
from forkwise.errors import UserError

_NO_TRACE = Trace((), Thread(()))


@dataclass(frozen=True, slots=True)
class StoredRollout:
    """One row of a file of rollouts."""

    outline: Rollout  # its problem, verdict, rewards and metrics, with no text or tokens
    path: Path
    rules: Threads
    offset: int
    checksum: int  # not `hash`, which differs in a process that unpickles this

    def whole(self) -> Rollout:
        """Read the row again, with its text and its tokens."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            line = file.readline()
        if crc32(line) != self.checksum:
            raise UserError(f"{self.path} has changed since the run was read")
        return Rollout.from_json(json.loads(line), self.rules)


def scan(path: Path, rules: Threads) -> Iterator[StoredRollout]:
    """Parse every row of a file, with only one row's tokens in memory at a time."""
    offset = 0
    with path.open("rb") as file:
        for line in file:
            rollout = Rollout.from_json(dict(json.loads(line)), rules)
            bare = replace(rollout.response, text="", conclusion="", trace=_NO_TRACE, tree=[])
            yield StoredRollout(replace(rollout, response=bare), path, rules, offset, crc32(line))
            offset += len(line)
