"""A run's file of rollouts as a sequence. Long traces would fill the memory, so none is kept."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import overload

from forkwise.configs.schema import Threads
from forkwise.data.rollout import Rollout
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import reading
from forkwise.report.stored import StoredRollout, scan

_ADVICE = "Without that file, the `run` command samples and judges its answers again."


class StoredRollouts(Sequence[Rollout]):
    """The `count` rollouts that a file holds now, each of which is read when it is asked for."""

    def __init__(self, path: Path, count: int, rules: Threads) -> None:
        self._path, self._count, self._rules = path, count, rules
        self._stamp = self._current_stamp()

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Rollout: ...
    @overload
    def __getitem__(self, index: slice) -> list[Rollout]: ...
    def __getitem__(self, index: int | slice) -> Rollout | list[Rollout]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        row = self._rows[index]
        with reading(self._path, _ADVICE):
            return row.whole()

    def __repr__(self) -> str:
        return f"<{self._count} rollouts in {self._path}>"

    def outlines(self) -> list[Rollout]:
        """Return every rollout with its verdict and metrics, but with no text or tokens."""
        return [row.outline for row in self._rows]

    @cached_property
    def _rows(self) -> list[StoredRollout]:
        if self._current_stamp() != self._stamp:
            raise UserError(f"{self._path} has changed since the run was read")
        with reading(self._path, _ADVICE):
            rows = list(scan(self._path, self._rules))
        if len(rows) != self._count:
            cause = "rows are missing" if len(rows) < self._count else "it has too many rows"
            raise UserError(f"{self._path} is damaged: {cause}. {_ADVICE}")
        return rows

    def _current_stamp(self) -> tuple[int, int]:
        with reading(self._path, _ADVICE):
            status = self._path.stat()
        return status.st_size, status.st_mtime_ns
