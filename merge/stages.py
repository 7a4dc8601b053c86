"""Merging whole checkpoints that were trained one after another.

The paper measures every delta from one base. Here each is measured from the checkpoint that its
stage started from, because otherwise a later delta would count the earlier stages again.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from forkwise.configs.errors import UserError
from forkwise.merge.checkpoint import Checkpoint, check_related, open_checkpoint
from forkwise.merge.continual import merge_increment
from forkwise.merge.output import atomic_folder, check_vacant, copy_side_files, write_weights
from forkwise.merge.roles import Role
from forkwise.merge.tokens import match_rows, read_vocabulary, step_rows

Progress = Callable[[int, int], None]  # tensors done, tensors in all

_MATRICES = (Role.LINEAR, Role.TRANSPOSED)


@dataclass(frozen=True)
class Update:
    """One stage. Its delta is `end - start`."""

    start: Path
    end: Path


@dataclass(frozen=True)
class MergeReport:
    matrices: int  # merged by GCWM
    conflict: float  # mean over matrices
    gate: float  # mean over matrices
    correction: float  # |what GCWM added, after the cap| / |the plain update|, over all matrices


def merge_stage(
    history: Sequence[Update],
    out: Path,
    *,
    step: float,
    max_correction: float | None = None,
    whole_tokens: Collection[str] = (),
    progress: Progress | None = None,
) -> MergeReport:
    """Merge the last update into the model that it started from.

    The result is `history[-1].start + step * (GCWM(history) - GCWM(history[:-1]))`. In each matrix,
    what GCWM adds to the last delta is held to `max_correction` times that delta's norm. Rows of
    new tokens and of `whole_tokens` keep their whole update.
    """
    plan = _Plan(history, len(history) - 1, step, max_correction, frozenset(whole_tokens))
    return _merge(plan, out, progress)


def merge_sequence(
    base: Path,
    stages: Sequence[Path],
    out: Path,
    *,
    step: float,
    progress: Progress | None = None,
) -> MergeReport:
    """Write `base + step * GCWM(deltas)`, with each delta taken from the checkpoint before it."""
    history = [Update(start, end) for start, end in pairwise([base, *stages])]
    return _merge(_Plan(history, 0, step, None, frozenset()), out, progress)


@dataclass(frozen=True)
class _Plan:
    history: Sequence[Update]
    settled: int  # updates that the running model already holds; the rest form a chain from it
    step: float
    max_correction: float | None
    whole_tokens: frozenset[str]

    def __post_init__(self) -> None:
        if not self.history:
            raise UserError("There is no stage to merge.")
        for name, value in (("step", self.step), ("max_correction", self.max_correction)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise UserError(f"The merge's {name} must be finite and at least 0, not {value}.")


@dataclass(frozen=True)
class _Outcome:
    """What happened to one matrix."""

    conflict: float
    gate: float
    correction_norm: float
    update_norm: float


def _merge(plan: _Plan, out: Path, progress: Progress | None) -> MergeReport:
    check_vacant(out)
    merger = _Merger(plan)
    with atomic_folder(out) as folder:
        copy_side_files(merger.last.folder, folder)
        write_weights(merger.tensors(progress), folder)
    return _report(merger.outcomes)


def _report(outcomes: Sequence[_Outcome]) -> MergeReport:
    added = math.hypot(*(outcome.correction_norm for outcome in outcomes))
    plain = math.hypot(*(outcome.update_norm for outcome in outcomes))
    return MergeReport(
        matrices=len(outcomes),
        conflict=fmean(outcome.conflict for outcome in outcomes),
        gate=fmean(outcome.gate for outcome in outcomes),
        correction=added / plain if plain else 0.0,
    )


class _Merger:
    """Checks the inputs when it is made, so that a mismatch is found before the slow part."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        folders = dict.fromkeys(p for update in plan.history for p in (update.start, update.end))
        self.checkpoints = {folder: open_checkpoint(folder) for folder in folders}
        self.running = self.checkpoints[plan.history[plan.settled].start]
        self.last = self.checkpoints[plan.history[-1].end]
        for checkpoint in self.checkpoints.values():
            check_related(checkpoint, self.last)
        if not any(entry.role in _MATRICES for entry in self.last.entries.values()):
            raise UserError(f"{self.last.folder} holds no linear layers.")
        self.sources = _token_sources(self.running, self.last, plan.whole_tokens)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.outcomes: list[_Outcome] = []

    def tensors(self, progress: Progress | None) -> Iterator[tuple[str, Tensor]]:
        for done, (key, entry) in enumerate(self.last.entries.items(), start=1):
            yield entry.name, self._tensor(key, entry.role)
            if progress:
                progress(done, len(self.last.entries))

    def _tensor(self, key: str, role: Role) -> Tensor:
        if role is Role.EXTRA:
            stored = self.last.read(key)
            everywhere = all(checkpoint.find(key) for checkpoint in self.checkpoints.values())
            if not (everywhere and stored.is_floating_point()):
                return stored

        values = {folder: c.read_finite(key) for folder, c in self.checkpoints.items()}
        old, new = values[self.running.folder], values[self.last.folder]
        # The unsettled deltas sum to new - old, and lerp is exact at steps of 0 and 1.
        if role is Role.TOKENS:
            merged = step_rows(old.float(), new.float(), self.sources[key], self.plan.step)
        else:
            merged = torch.lerp(old.float(), new.float(), self.plan.step)
        if role in _MATRICES:
            merged += self.plan.step * self._correction(values, role is Role.TRANSPOSED)

        merged = merged.to(new.dtype)
        if not merged.isfinite().all():
            raise UserError(f"{key} overflows {new.dtype} at a step of {self.plan.step}.")
        return merged

    def _correction(self, values: dict[Path, Tensor], transposed: bool) -> Tensor:
        def delta(start: Path, end: Path) -> Tensor:
            change = values[end].float() - values[start].float()
            return (change.T if transposed else change).contiguous().to(self.device)

        deltas = [delta(update.start, update.end) for update in self.plan.history]
        result = merge_increment(deltas, self.plan.settled, self.plan.max_correction)
        added, plain = result.correction.norm(), delta(self.running.folder, self.last.folder).norm()
        self.outcomes.append(_Outcome(result.conflict, result.gate, float(added), float(plain)))
        return (result.correction.T if transposed else result.correction).cpu()


def _token_sources(
    running: Checkpoint, last: Checkpoint, whole: Collection[str]
) -> dict[str, Tensor]:
    """For each tensor with a row for each token, the running model's row behind each of them."""
    old, new = read_vocabulary(running.folder), read_vocabulary(last.folder)
    sources = {}
    for key, entry in last.entries.items():
        if entry.role is not Role.TOKENS:
            continue
        before = running.find(key)
        assert before is not None, key
        old_rows, new_rows = before.shape[0], entry.shape[0]
        if old_rows != new_rows and (old is None or new is None):
            bare = running if old is None else last
            raise UserError(
                f"{entry.name} goes from {old_rows} rows to {new_rows}, "
                f"and {bare.folder} has no tokenizer to match them by."
            )
        sources[key] = match_rows(old or new or {}, new or old or {}, old_rows, new_rows, whole)
    return sources
