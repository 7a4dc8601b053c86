"""Comparing runs: telling them apart, and pairing their models on the same problems."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from string import ascii_uppercase

from forkwise.data.problems import Turn
from forkwise.data.response import Row
from forkwise.evals.bootstrap import differences
from forkwise.report.record import RunRecord, StageRecord
from forkwise.report.rendering import with_interval


@dataclass(frozen=True)
class ComparedRun:
    tag: str  # A, B, C and so on
    name: str  # its folder, below the one that all the runs share
    record: RunRecord

    def models(self) -> dict[str, StageRecord]:
        """Return the evaluated models by name, less each merge that scored as its stage did."""
        stages = self.record.stages
        repeats = {
            merge.name
            for stage, merge in pairwise(stages)
            if merge.summary["kind"] == "merge" and merge.outlines == stage.outlines
        }
        return {stage.name: stage for stage in stages if stage.name not in repeats}

    def model(self, name: str) -> StageRecord | None:
        return next((stage for stage in self.record.stages if stage.name == name), None)


@dataclass(frozen=True)
class Pair:
    """Two models of different runs. The differences are the first one's less the second's."""

    ours: str
    theirs: str
    problems: tuple[int, int]
    shared: int  # how many problems both answered
    differences: dict[str, Row] | None  # None unless the problems are the same
    caveats: list[str]

    def cells(self) -> dict[str, str]:
        """Format each difference with its interval. That of accuracy is in points."""
        return {
            key: with_interval(estimate, "+,.1f", 100 if key == "accuracy" else 1)
            for key, estimate in (self.differences or {}).items()
        }


def label_runs(records: Mapping[Path, RunRecord]) -> list[ComparedRun]:
    """Give each run a letter, and as much of its absolute path as tells it from the others."""
    shared = os.path.commonpath([path.parent for path in records])
    return [
        ComparedRun(_tag(number), str(path.relative_to(shared)), record)
        for number, (path, record) in enumerate(records.items())
    ]


def pair_runs(runs: Sequence[ComparedRun]) -> list[Pair]:
    """Pair each run with the first one before it that was tested on the same problems.

    If there is none, the first evaluated run takes its place, and the pair has no differences.
    Each benchmark is paired in the same way.
    """
    evaluated, pairs = [run for run in runs if run.record.stages], []
    for at, run in enumerate(evaluated[1:], 1):
        latest = [(each, each.record.stages[-1]) for each in evaluated[:at]]
        other = _partner(run.record.stages[-1], latest)
        pairs += [_pair(run, ours, other, theirs) for ours, theirs in _counterparts(run, other)]
        for label, ours in run.record.benchmarks.items():
            if scored := [each for each in evaluated[:at] if label in each.record.benchmarks]:
                other = _partner(ours, [(each, each.record.benchmarks[label]) for each in scored])
                pairs.append(_pair(run, ours, other, other.record.benchmarks[label]))
    return pairs


def _partner(ours: StageRecord, others: Sequence[tuple[ComparedRun, StageRecord]]) -> ComparedRun:
    problems = _problems(ours)
    return next((run for run, theirs in others if _problems(theirs) == problems), others[0][0])


def _counterparts(run: ComparedRun, other: ComparedRun) -> Iterator[tuple[StageRecord, ...]]:
    """Yield the last models of two runs, and then their earlier ones that have the same name."""
    last = [[*each.models().values()][-1] for each in (run, other)]
    yield tuple(last)
    for name in reversed({**run.models(), **other.models()}):
        ours, theirs = run.model(name), other.model(name)
        if (
            ours
            and theirs
            and not (_covers(last[0], ours, run) and _covers(last[1], theirs, other))
        ):
            yield ours, theirs


def _covers(last: StageRecord, stage: StageRecord, run: ComparedRun) -> bool:
    """Whether `stage` is a run's last distinct model, or the merge that repeats it."""
    names = [each.name for each in run.record.stages]
    return names.index(stage.name) >= names.index(last.name)


def _pair(run: ComparedRun, ours: StageRecord, other: ComparedRun, theirs: StageRecord) -> Pair:
    mine, others = _problems(ours), _problems(theirs)
    return Pair(
        f"{run.tag} {ours.name}",
        f"{other.tag} {theirs.name}",
        (mine.total(), others.total()),
        (mine & others).total(),
        differences(ours.outlines, theirs.outlines) if mine == others else None,
        _caveats(run.record, ours, other.record, theirs),
    )


def _caveats(run: RunRecord, ours: StageRecord, other: RunRecord, theirs: StageRecord) -> list[str]:
    """Name what else than training may account for a difference."""

    def conditions(record: RunRecord, stage: StageRecord) -> dict[str, object]:
        config, metrics = record.config, stage.summary["eval"]
        return {
            "token limit": metrics.get("max_tokens", config.threads.max_tokens),
            "sampling": metrics.get("sampling"),
            "base model (and so perhaps in their tokenizer)": config.model.name,
        }

    mine, others = conditions(run, ours), conditions(other, theirs)
    return [name for name in mine if mine[name] != others[name]]


def _problems(stage: StageRecord) -> Counter[tuple[tuple[Turn, ...], str, bool]]:
    """Count a model's test problems, with their golds, whatever their order and samples."""
    return Counter(
        (rollout.problem.turns(), rollout.problem.answer, rollout.correct is None)
        for rollout in stage.outlines
        if rollout.sample == 0
    )


def _tag(number: int) -> str:
    rounds, letter = divmod(number, len(ascii_uppercase))
    return f"{ascii_uppercase[letter]}{rounds or ''}"
