"""Held-out sets. Test data is only reported, and validation data chooses."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from forkwise.configs.sampling import EvalSampling
from forkwise.configs.schema import Benchmark, Retention, Reward
from forkwise.data.loaders.passages import read_passages
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.contamination import HeldOutIndex
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Split, choose_subset, sample_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ProblemSet:
    task: Task
    test: list[Problem]
    validation: list[Problem]
    available: int | None = None  # rows that `test` was chosen from; None if generated
    rows: Sequence[Problem] = ()  # all that its file holds out, scored or not
    trained_on: bool = False  # only of a small file with no gold

    def __post_init__(self) -> None:
        if self.test[0].has_gold():  # a checker that cannot run should say so now
            self.task.is_correct("", self.test[0])

    def digest(self) -> str:
        return digest_of(self.test)

    def tested(self) -> Sequence[Problem]:
        """The test problems that no stage may train on, whichever of them a seed chooses."""
        return () if self.trained_on else self.rows or self.test


@dataclass(frozen=True)
class TextSet:
    test: list[str]
    validation: list[str]
    available: int  # passages that `test` was chosen from

    def digest(self) -> str:
        return _digest(self.test)


HeldOut = ProblemSet | TextSet


@dataclass(frozen=True)
class BenchmarkSet:
    """Problems that are only ever scored, and how their answers are sampled."""

    problems: ProblemSet
    sampling: EvalSampling


def retention_set(
    config: Retention,
    test: int,
    validation: int,
    seed: int,
    subset: str = "sample",
    limits: Reward | None = None,
) -> HeldOut:
    """Load a retention set, with at most `test` and `validation` problems or passages."""
    if config.text:
        passages = list(dict.fromkeys(read_passages(config.text)))
        return TextSet(*_divide(passages, test, validation, seed, subset), len(passages))
    task = load_task(config.task, config.options, limits)
    if config.problems:
        rows = read_problems(config.problems, reader_of(task), config.columns, need_gold=True)
        distinct = list({problem.turns(): problem for problem in rows}.values())
        tested, validated = _divide(distinct, test, validation, seed, subset)
        if not tested:
            raise UserError(f"{config.problems}: two or more problems are needed")
        return ProblemSet(task, tested, validated, len(distinct), distinct)
    if not isinstance(task, ProceduralTask):
        raise UserError("name a text, a file of problems, or a task that generates its own")
    tested = sample_problems(task, Split.TEST, test, seed)
    return ProblemSet(task, tested, sample_problems(task, Split.VALIDATION, validation, seed))


def benchmark_problems(config: Benchmark, generated: int, seed: int, limits: Reward) -> ProblemSet:
    """Load all rows of a benchmark's file, or else `generated` test problems of its task."""
    task = load_task(config.task, config.options, limits)
    if config.problems:
        rows = read_problems(config.problems, reader_of(task), config.columns, need_gold=True)
        return ProblemSet(task, rows, [], len(rows))
    if not isinstance(task, ProceduralTask):
        raise UserError("name a file of problems, or a task that generates its own")
    return ProblemSet(task, sample_problems(task, Split.TEST, generated, seed), [])


def coverage(sets: Sequence[ProblemSet]) -> dict[str, int]:
    """The fields stored beside a score on these sets: `available` rows, and `trained_on`."""
    if all(each.available is None for each in sets):
        return {}
    available = {"available": sum(each.available or len(each.test) for each in sets)}
    return available | ({"trained_on": True} if any(each.trained_on for each in sets) else {})


def decontaminate_validation(
    sets: Mapping[str, HeldOut], benchmarks: Collection[ProblemSet] = ()
) -> None:
    """Remove from each set's validation data whatever any set or benchmark is tested on."""
    for label, held_out in sets.items():
        if not held_out.validation:
            continue
        for other in (*sets.values(), *benchmarks):
            if isinstance(held_out, TextSet) and isinstance(other, TextSet):
                tested = set(other.test)
                held_out.validation[:] = [p for p in held_out.validation if p not in tested]
            elif isinstance(held_out, ProblemSet) and isinstance(other, ProblemSet):
                if other is held_out and other.available is None:
                    continue  # generated problems are already split as well as the task allows
                held_out.validation[:], _ = HeldOutIndex(other.test).partition(held_out.validation)
        if not held_out.validation:
            raise UserError(f"{label}: other sets are tested on all of its validation data")


def digest_of(problems: Iterable[Problem]) -> str:
    """Hash the problems, so that a run notices when a file has changed under it."""
    return _digest((p.question, p.answer, p.text, *p.history) for p in problems)


def _digest(rows: Iterable[object]) -> str:
    """Hash the JSON list of the rows, without ever holding it whole."""
    running = hashlib.sha256(b"[")
    for number, row in enumerate(rows):
        running.update(b", " * (number > 0) + json.dumps(row).encode())
    running.update(b"]")
    return running.hexdigest()[:16]


def _divide(
    items: Sequence[_Item], test: int, validation: int, seed: int, subset: str
) -> tuple[list[_Item], list[_Item]]:
    """Split distinct items into test and validation data. Validation takes half at most."""
    if subset == "first" or 2 * validation >= len(items):
        # Every other one, so that both halves span a file that is sorted.
        tested = choose_subset(items[1::2], test, seed, subset)
        return tested, choose_subset(items[::2], validation, seed, subset)
    indices = range(len(items))
    # Validation takes what the seed samples last, so that `auto` leaves a long file's test alone.
    for_test = set(choose_subset(indices, len(items) - validation, seed, subset))
    tested = choose_subset(items, min(test, len(for_test)), seed, subset)
    return tested, [items[index] for index in indices if index not in for_test]
