"""Training, validation and test problems, kept apart."""

import hashlib
import logging
from enum import StrEnum
from random import Random

from forkwise.configs.errors import UserError
from forkwise.configs.schema import TaskConfig
from forkwise.data.problem_files import list_places, read_problems
from forkwise.data.problems import Problem
from forkwise.tasks.task import ProceduralTask, Task, reader_of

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
    """The problems of a task: from its files where it names any, and otherwise drawn.

    Up to `validation` rows of a training file are kept out of training.
    """

    def __init__(self, task: Task, config: TaskConfig, validation: int = 0) -> None:
        self._task = task if isinstance(task, ProceduralTask) else None
        if not config.train and self._task is None:
            raise UserError(f"the task '{config.name}' reads files: set task.train=FILE")
        self._train, self._test = (
            read_problems(source, reader_of(task), config.columns) if source else []
            for source in (config.train, config.test)
        )
        self._by_hash = not self._test
        if self._by_hash:
            self._test = [p for p in self._train if split_of(p.question) is Split.TEST]
            if not self._test and self._task is None:
                raise UserError(f"{config.train}: too few problems to hold any out; set task.test")
        self._validation: list[Problem] = []
        if config.train:
            self._train = self._without_test(self._train, config.train)
        if config.train and validation:
            self._hold_out(validation, config.train)

    def train(self, count: int, seed: str) -> list[Problem]:
        """`count` drawn problems, or all those of the training file."""
        if self._train:
            return self._train
        drawn = self._draw(Split.TRAIN, count, seed)
        return drawn if self._by_hash else self._without_test(drawn, "the drawn problems")

    def test(self, count: int, seed: int) -> list[Problem]:
        return self._test[:count] or self._draw(Split.TEST, count, seed)

    def validation(self, count: int, seed: int) -> list[Problem]:
        if self._train or not count:
            return self._validation
        drawn = self._draw(Split.VALIDATION, count, seed)
        return drawn if self._by_hash else self._without_test(drawn, "the drawn problems")

    def _hold_out(self, count: int, origin: str) -> None:
        spare = [p for p in self._train if split_of(p.question) is Split.VALIDATION]
        self._validation = spare[:count]
        held_out = {problem.question for problem in self._validation}
        self._train = [problem for problem in self._train if problem.question not in held_out]
        if not (self._validation and self._train):
            raise UserError(f"{origin}: too few problems to choose a merge step by; give a number")
        _log.warning(
            "%s: %d problems are left out of training, to choose merge steps by.",
            origin,
            len(held_out),
        )

    def _draw(self, split: Split, count: int, seed: int | str) -> list[Problem]:
        assert self._task is not None
        return draw_problems(self._task, split, count, seed)

    def _without_test(self, problems: list[Problem], origin: str) -> list[Problem]:
        tested = {_wording(problem) for problem in self._test}
        kept, left_out = list[Problem](), list[Problem]()
        for problem in problems:
            held = self._by_hash and split_of(problem.question) is Split.TEST
            (left_out if held or _wording(problem) in tested else kept).append(problem)
        if not kept:
            raise UserError(f"{origin}: all are test problems; set task.test to other problems")
        if left_out:
            places = [] if self._by_hash else [p.source for p in left_out if p.source]
            where = list_places(places) if places else origin
            _log.warning("%s: %d test problems are left out of training.", where, len(left_out))
        return kept


def _wording(problem: Problem) -> str:
    """Copies of one question often differ in white space or letter case."""
    return " ".join(problem.question.casefold().split())
