"""Training, validation and test problems, kept apart."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from enum import StrEnum
from random import Random
from typing import TypeVar

from forkwise.configs.schema import TaskConfig
from forkwise.data.left_out import list_places
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.contamination import HeldOutIndex
from forkwise.tasks.task import ProceduralTask, Task, reader_of

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

# A split holds a tenth of all questions or more, so this many misses mean that it is empty.
_MAX_MISSES = 1000
# Rows with no gold give no accuracy, so fewer than these are not worth taking from training.
_FEWEST_WITHOUT_GOLD = 5
_FEWEST_GOLDS = 0.1  # the share of a training file's rows below which it gives no accuracy


class Split(StrEnum):
    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"


def split_of(problem: Problem) -> Split:
    """Assign a split by hashing the prompt, so that it is the same for every seed and run."""
    prompt = "\n".join(text for _, text in problem.turns())
    bucket = int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:8]) % 10
    return {0: Split.TEST, 1: Split.VALIDATION}.get(bucket, Split.TRAIN)


def choose_subset(items: Sequence[_Item], count: int, seed: int, subset: str) -> list[_Item]:
    """Choose up to `count` items, in their own order: the `first`, or a seeded `sample`.

    A larger sample of the same seed contains a smaller one.
    """
    order = list(range(len(items)))
    if subset == "sample":
        Random(f"subset/{seed}").shuffle(order)
    return [items[index] for index in sorted(order[:count])]


def sample_problems(
    task: ProceduralTask, split: Split, count: int, seed: int | str
) -> list[Problem]:
    """Sample `count` problems of one split, independently, so that a question may repeat."""
    rng = Random(f"{split}/{seed}")
    problems: list[Problem] = []
    misses = 0
    while len(problems) < count:
        problem = task.draw(rng)
        if misses < _MAX_MISSES and split_of(problem) is not split:
            misses += 1
            continue
        problems.append(problem)
        misses = misses if misses == _MAX_MISSES else 0
    if misses:
        _log.warning("The task has too few problems to keep its %s split apart.", split)
    return problems


class ProblemSource:
    """The problems of a task: read from its files where it names any, and otherwise generated.

    With no validation file, up to `validation` rows of a training file are kept out of training.
    """

    def __init__(
        self,
        task: Task,
        config: TaskConfig,
        validation: int = 0,
        *,
        seed: int = 0,
        subset: str = "sample",
    ) -> None:
        self._task = task if isinstance(task, ProceduralTask) else None
        if not config.train and self._task is None:
            raise UserError(f"the task '{config.name}' reads files: set task.train=FILE")
        self._origin, self._subset = config.train or "the generated problems", subset
        self._train, self.test_rows = (
            read_problems(source, reader_of(task), config.columns) if source else []
            for source in (config.train, config.test)
        )
        self._excluded: list[tuple[str, HeldOutIndex]] = []
        self._validation: list[Problem] = []
        if not config.test:
            self.test_rows = self._take_test_rows()
        self._scored = self._with_gold(self.test_rows)
        self.exclude("test problems", self.test_rows)
        if config.validation:
            self._read_validation_rows(task, config, validation, seed)
        elif config.train and validation:
            self._take_validation_rows(validation, seed)

    def train(self, count: int, seed: str) -> list[Problem]:
        """Sample `count` problems, or take all of the training file, less any that are held out."""
        if self._train:
            return self._train
        drawn = self._sample(Split.TRAIN, count, seed)
        for name, index in self._excluded:
            drawn = self._without(name, index, drawn)
        return drawn

    def test(self, count: int, seed: int) -> list[Problem]:
        if rows := self._test_pool():
            return choose_subset(rows, count, seed, self._subset)
        return self._sample(Split.TEST, count, seed)

    def available(self) -> int | None:
        """The number of rows that test problems are chosen from, or None if they are generated."""
        return len(self._test_pool()) or None

    def tests_on_training_rows(self) -> bool:
        """Whether the only file has no gold, and is too small to hold rows out."""
        return not self.test_rows and self._task is None

    def draws_training_problems(self) -> bool:
        return not self._train

    def validation(self, count: int, seed: int) -> list[Problem]:
        if self._train or self._validation or not count:
            return self._validation
        return self._sample(Split.VALIDATION, count, seed)

    def exclude(self, name: str, held_out: Iterable[Problem]) -> None:
        """Keep every copy of these problems out of training. `name` says what they are."""
        index = HeldOutIndex(held_out)
        if self._train:
            self._train = self._without(name, index, self._train)
        else:
            self._excluded.append((name, index))

    def _test_pool(self) -> list[Problem]:
        return self._train if self.tests_on_training_rows() else self._scored

    def _take_test_rows(self) -> list[Problem]:
        """Choose the share of the training file that is tested on when there is no test file."""
        share = [problem for problem in self._train if split_of(problem) is Split.TEST]
        # In free-form data, a few replies look like answers by chance.
        if sum(map(Problem.has_gold, self._train)) < _FEWEST_GOLDS * len(self._train):
            share = [problem for problem in share if not problem.has_gold()]
        scored = [problem for problem in share if problem.has_gold()]
        if scored or self._task is not None:
            return scored
        if all(problem.has_gold() for problem in self._train):
            raise UserError(f"{self._origin}: too few problems to hold any out; set task.test")
        return share if _FEWEST_WITHOUT_GOLD <= len(share) < len(self._train) else []

    def _with_gold(self, rows: list[Problem]) -> list[Problem]:
        """The rows that can be scored. If none can, all are answered and none is judged."""
        scored = [problem for problem in rows if problem.has_gold()]
        if places := [problem.source for problem in rows if not problem.has_gold()]:
            fate = "are left out of the test" if scored else "give no accuracy"
            _log.warning("%s: %d rows with no gold %s.", list_places(places), len(places), fate)
        return scored or rows

    def _read_validation_rows(self, task: Task, config: TaskConfig, count: int, seed: int) -> None:
        """Read a validation file. It stays out of training whether or not anything scores it."""
        assert config.validation
        rows = read_problems(config.validation, reader_of(task), config.columns, need_gold=True)
        self.exclude("validation problems", rows)
        rows, tested = HeldOutIndex(self.test_rows).partition(rows)
        if not rows:
            raise UserError(
                f"task.validation: all of {config.validation} are test problems, which may choose "
                "nothing"
            )
        if places := [problem.source for problem in tested]:
            message = "%s: %d test problems are left out of validation."
            _log.warning(message, list_places(places), len(places))
        self._validation = choose_subset(rows, count, seed, self._subset)

    def _take_validation_rows(self, count: int, seed: int) -> None:
        spare = [p for p in self._train if split_of(p) is Split.VALIDATION and p.has_gold()]
        self._validation = choose_subset(spare, count, seed, self._subset)
        self._train, left_out = HeldOutIndex(self._validation).partition(self._train)
        if not (self._validation and self._train):
            raise UserError(
                f"{self._origin}: too few problems to hold any out for validation; set "
                "task.validation, or give a number as the merge step"
            )
        message = "%s: %d problems are left out of training, for validation."
        _log.warning(message, self._origin, len(left_out))

    def _sample(self, split: Split, count: int, seed: int | str) -> list[Problem]:
        assert self._task is not None
        return sample_problems(self._task, split, count, seed)

    def _without(self, name: str, index: HeldOutIndex, problems: list[Problem]) -> list[Problem]:
        kept, left_out = index.partition(problems)
        if left_out and not kept:
            raise UserError(f"{self._origin}: all are {name}, which leaves none to train on")
        if left_out:
            places = [problem.source for problem in left_out if problem.source]
            where = list_places(places) if places else self._origin
            _log.warning("%s: %d %s are left out of training.", where, len(left_out), name)
        return kept
