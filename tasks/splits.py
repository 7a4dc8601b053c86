"""Training, validation and test problems, kept apart."""

import hashlib
import logging
from enum import StrEnum
from pathlib import Path
from random import Random

from forkwise.configs.errors import UserError
from forkwise.configs.schema import TaskConfig
from forkwise.data.problems import Problem, read_problems
from forkwise.tasks.task import ProceduralTask, Task

_log = logging.getLogger(__name__)

# A split holds a tenth of all questions or more, so this many misses mean that it is empty.
_MAX_DRAWS = 1000


class Split(StrEnum):
    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"


def split_of(question: str) -> Split:
    """By the question alone, so that no seed or run ever trains on another's test problems."""
    bucket = int.from_bytes(hashlib.sha256(question.encode()).digest()[:8]) % 10
    return {0: Split.TEST, 1: Split.VALIDATION}.get(bucket, Split.TRAIN)


def draw_problems(task: ProceduralTask, split: Split, count: int, seed: int | str) -> list[Problem]:
    """Independent draws, so a question that the task often asks may come more than once."""
    rng = Random(f"{split}/{seed}")
    problems: list[Problem] = []
    misses = 0
    while len(problems) < count:
        problem = task.draw(rng)
        if misses < _MAX_DRAWS and split_of(problem.question) is not split:
            misses += 1
            continue
        problems.append(problem)
        misses = misses if misses == _MAX_DRAWS else 0
    if misses:
        _log.warning("The task has too few problems to keep its %s split apart.", split)
    return problems


class Problems:
    """The problems of a run: from its files where it names any, and otherwise drawn."""

    def __init__(self, task: Task, config: TaskConfig) -> None:
        self._task = task
        self._train = read_problems(Path(config.train)) if config.train else None
        self._test = read_problems(Path(config.test)) if config.test else None
        if self._train is None:
            if not isinstance(task, ProceduralTask):
                raise UserError(f"the task '{config.name}' reads files: set task.train=FILE")
            return
        if self._test is None:
            self._test = [p for p in self._train if split_of(p.question) is Split.TEST]
        held_out = {problem.question for problem in self._test}
        kept = [problem for problem in self._train if problem.question not in held_out]
        if not kept or not self._test:
            raise UserError(
                f"{config.train}: too few problems to keep test problems apart; "
                "set task.test to a file of other problems"
            )
        if left_out := len(self._train) - len(kept):
            _log.warning("%s: %d test problems are left out of training.", config.train, left_out)
        self._train = kept

    def train(self, count: int, seed: str) -> list[Problem]:
        """`count` drawn problems, or all those of the training file."""
        return self._train or self._draw(Split.TRAIN, count, seed)

    def test(self, count: int, seed: int) -> list[Problem]:
        return self._test[:count] if self._test else self._draw(Split.TEST, count, seed)

    def _draw(self, split: Split, count: int, seed: int | str) -> list[Problem]:
        assert isinstance(self._task, ProceduralTask)
        problems = draw_problems(self._task, split, count, seed)
        held_out = {problem.question for problem in self._test or ()}
        return [problem for problem in problems if problem.question not in held_out]
