"""Rollouts that stay in their file until they are shown, since their tokens can fill the memory."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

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
    checksum: int

    def whole(self) -> Rollout:
        """Read the row again, with its text and its tokens."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            line = file.readline()
        if hash(line) != self.checksum:
            raise UserError(f"{self.path} changed while it was being read. Try again.")
        return Rollout.from_json(json.loads(line), self.rules)


def scan(path: Path, rules: Threads) -> Iterator[StoredRollout]:
    """Parse every row of a file, with only one row's tokens in memory at a time."""
    offset = 0
    with path.open("rb") as file:
        for line in file:
            rollout = Rollout.from_json(dict(json.loads(line)), rules)
            bare = replace(rollout.response, text="", conclusion="", trace=_NO_TRACE, tree=[])
            yield StoredRollout(replace(rollout, response=bare), path, rules, offset, hash(line))
            offset += len(line)


class RolloutsOnDisk(Sequence[Rollout]):
    """A sequence of whole rollouts, each of which is read when it is asked for."""

    def __init__(self, rows: Sequence[StoredRollout]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Rollout: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Rollout]: ...
    def __getitem__(self, index: int | slice) -> Rollout | Sequence[Rollout]:
        if isinstance(index, slice):
            return RolloutsOnDisk(self._rows[index])
        return self._rows[index].whole()
