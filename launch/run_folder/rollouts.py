"""A run's file of rollouts as a sequence, which is read when it is first used."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from forkwise.configs.schema import Threads
from forkwise.data.rollout import Rollout
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import read_rows, reading

_ADVICE = "Without that file, the `run` command samples its answers again."


class StoredRollouts(Sequence[Rollout]):
    """The `count` rollouts that a file holds now. Long traces take gigabytes once they are read."""

    def __init__(self, path: Path, count: int, rules: Threads) -> None:
        self._path, self._count, self._rules = path, count, rules
        self._stamp = self._current_stamp()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._rollouts[index]

    def __repr__(self) -> str:
        return f"<{self._count} rollouts in {self._path}>"

    @cached_property
    def _rollouts(self) -> list[Rollout]:
        if self._current_stamp() != self._stamp:
            raise UserError(f"{self._path} has changed since this result was made")
        if len(rows := read_rows(self._path, _ADVICE)) != self._count:
            found = f"it has {len(rows)} of {self._count} rows"
            raise UserError(f"{self._path} is damaged: {found}. {_ADVICE}")
        with reading(self._path, _ADVICE):
            return [Rollout.from_json(row, self._rules) for row in rows]

    def _current_stamp(self) -> tuple[int, int]:
        with reading(self._path, _ADVICE):
            status = self._path.stat()
        return status.st_size, status.st_mtime_ns
