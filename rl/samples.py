"""A stage's `samples/`: its rollouts, a file for each step, within a bound on disk."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forkwise.data.rollout import Rollout
from forkwise.storage.files import versioned_json
from forkwise.storage.ownership import NotOwned, Output

Split = Literal["train", "validation"]

_RECORD = re.compile(r"\.(train|validation)-([0-9]+)\.jsonl\.forkwise")
# A file may take this share of the bound, so that there is room for many steps. Its first group
# may take more: the first and the last step of both splits then just fit.
_FILE_SHARE, _FIRST_GROUP_SHARE = 1 / 32, 1 / 4


@dataclass
class SampleStore:
    """Adds each step's rollouts, and makes room by thinning out the steps before it evenly."""

    folder: Path
    max_bytes: float

    def __post_init__(self) -> None:
        self._sizes: dict[str, dict[int, int]] = {"train": {}, "validation": {}}  # by step

    def rewind(self, steps_done: int) -> None:
        """Take stock of the files, and remove those of the steps that will run again."""
        for record in self.folder.glob(".*"):
            if found := _RECORD.fullmatch(record.name):
                output = self._output(split := found[1], step := int(found[2]))
                if steps_done and step <= steps_done and output.path.is_file():
                    self._sizes[split][step] = output.path.stat().st_size
                else:
                    output.remove()

    def add(self, split: Split, step: int, groups: Iterable[Sequence[Rollout]]) -> None:
        """Store as many of a step's first groups as fit, each of them whole."""
        text = ""
        for group in groups:
            rows = "".join(versioned_json(rollout.to_sample(step)) + "\n" for rollout in group)
            if len(text) + len(rows) > self.max_bytes * (
                _FILE_SHARE if text else _FIRST_GROUP_SHARE
            ):
                break
            text += rows
        if not text:
            return
        self._sizes[split][step] = len(text)
        self._thin()
        with suppress(NotOwned):  # the user's file stays, and is no reason to stop training
            self._output(split, step).write_text(text)

    def _thin(self) -> None:
        while sum(sum(sizes.values()) for sizes in self._sizes.values()) > self.max_bytes:
            thinnable = [split for split, sizes in self._sizes.items() if len(sizes) > 2]
            if not thinnable:  # the bound has been lowered since these were written
                return
            split = max(thinnable, key=lambda name: sum(self._sizes[name].values()))
            steps = sorted(self._sizes[split])
            _, step = min((c - a, b) for a, b, c in zip(steps, steps[1:], steps[2:], strict=False))
            self._output(split, step).remove()
            del self._sizes[split][step]

    def _output(self, split: str, step: int) -> Output:
        return Output(self.folder / f"{split}-{step}.jsonl")
