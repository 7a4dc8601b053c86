"""What models are scored on. Test data is only reported; validation data chooses merge steps."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Retention
from forkwise.data.passages import read_passages
from forkwise.data.problem_files import read_problems
from forkwise.data.problems import Problem
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Split, draw_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ProblemSet:
    task: Task
    test: list[Problem]
    validation: list[Problem]

    def __post_init__(self) -> None:
        self.task.is_correct("", self.test[0])  # a checker that cannot run should say so now

    def digest(self) -> str:
        return digest_of(self.test)


@dataclass(frozen=True)
class TextSet:
    test: list[str]
    validation: list[str]

    def digest(self) -> str:
        return _digest(self.test)


HeldOut = ProblemSet | TextSet


def retention_set(config: Retention, test: int, validation: int, seed: int) -> HeldOut:
    """With at most `test` and `validation` problems or passages."""
    if config.text:
        for_test, for_validation = _halves(read_passages(config.text), str)
        return TextSet(for_test[:test], for_validation[:validation])
    task = load_task(config.task, config.options)
    if config.problems:
        problems = read_problems(config.problems, reader_of(task), config.columns)
        tested, validated = _halves(problems, lambda problem: problem.question)
        if not tested:
            raise UserError(f"{config.problems}: two or more problems are needed")
        return ProblemSet(task, tested[:test], validated[:validation])
    if not isinstance(task, ProceduralTask):
        raise UserError("name a text, a file of problems, or a task that draws its own")
    return ProblemSet(
        task,
        draw_problems(task, Split.TEST, test, seed),
        draw_problems(task, Split.VALIDATION, validation, seed),
    )


def keep_apart(sets: Mapping[str, HeldOut]) -> None:
    """Take out of each set's validation data whatever another set is tested on."""

    def text(item: Problem | str) -> str:
        return item if isinstance(item, str) else item.question

    for label, held_out in sets.items():
        others = (other for other in sets.values() if other is not held_out)
        tested = {text(item) for other in others for item in other.test}
        validation: list[Any] = held_out.validation
        validation[:] = [item for item in validation if text(item) not in tested]
        if not validation:
            raise UserError(f"{label}: other sets are tested on all that could choose a merge step")


def digest_of(problems: Sequence[Problem]) -> str:
    """To notice a file that changed under a run."""
    return _digest([(p.question, p.answer, p.text, *p.history) for p in problems])


def _digest(rows: object) -> str:
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def _halves(items: Sequence[_Item], key: Callable[[_Item], str]) -> tuple[list[_Item], list[_Item]]:
    """Every other one, with repeats left out so that none is in both."""
    distinct = list({key(item): item for item in items}.values())
    return distinct[1::2], distinct[::2]
