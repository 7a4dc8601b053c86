"""`countdown`: make a target from some numbers with + - * /, using each exactly once.

The answer of a problem is its target. Any expression that reaches it is correct.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random
from typing import Any, Literal

from forkwise.configs.schema import Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards.countdown import outcome, reaches
from forkwise.tasks.builtin.common import check_range
from forkwise.tasks.builtin.countdown.meeting import NUMBERS, meeting_trace
from forkwise.tasks.builtin.countdown.races import explore
from forkwise.tasks.builtin.countdown.search import search

_MAX_COUNT = 8
_MAX_VALUE = 999_999
_MAX_STEPS = 1000  # any step may become a thread, and the parser takes few more than these

_MAX_STATES = 300
_MAX_TRIES = 200

# Column names in order of preference.
_NUMBERS = ("nums", "numbers", "input")
_TARGET = ("target", "output")

_WHOLE = re.compile(r"([0-9]{1,6})(?:\.0*)?")
_LIST = re.compile(r"\b\d++(?:(?:,? and |, ?| )\d++)+")


@dataclass(frozen=True)
class Countdown:
    count: Sequence[int] = (4, 4)  # an inclusive range, as are `numbers` and `target`
    numbers: Sequence[int] = (1, 99)
    target: Sequence[int] = (10, 100)
    beam: int = 3  # how many next steps are tried, at every step but the first
    max_steps: int = 60  # the lines of search in a trace, over all its threads
    search: Literal["beam", "meet"] = "beam"  # `meet`, for a small model, has a shorter question
    max_product: int = 200  # the largest that `meet` tries
    excluded_targets: Sequence[int] = ()  # never drawn

    def __post_init__(self) -> None:
        check_range("count", self.count, 2, _MAX_COUNT)
        check_range("numbers", self.numbers, 1, _MAX_VALUE)
        check_range("target", self.target, 1, _MAX_VALUE)
        for name in ("beam", "max_steps"):
            if type(value := getattr(self, name)) is not int or not 1 <= value <= _MAX_STEPS:
                raise UserError(f"task.options.{name} must be a whole number, 1 to {_MAX_STEPS}")
        if self.search not in ("beam", "meet"):
            raise UserError(f"task.options.search must be beam or meet, not {self.search!r}")
        if self.search == "meet":
            check_range("count", self.count, NUMBERS, NUMBERS)
        if type(self.max_product) is not int or self.max_product < 0:
            raise UserError("task.options.max_product must be a whole number")
        excluded = self.excluded_targets
        if not isinstance(excluded, list | tuple) or any(type(n) is not int for n in excluded):
            raise UserError("task.options.excluded_targets must be a list of whole numbers")

    def draw(self, rng: Random) -> Problem:
        count = rng.randint(*self.count)
        low, high = self.target
        for _ in range(_MAX_TRIES):
            numbers = [rng.randint(*self.numbers) for _ in range(count)]
            # Sample targets uniformly: the end of one random route mostly needs no search.
            within = (end for end in _reachable(numbers, rng) if low <= end <= high)
            if targets := [end for end in within if end not in self.excluded_targets]:
                return self._problem(numbers, rng.choice(targets))
        raise UserError("task.options.target is seldom or never within reach of such numbers")

    def read(self, columns: Mapping[str, Any]) -> Problem | None:
        """Read a row of numbers and a target. Returns None where the standard columns apply."""
        numbers = next((name for name in _NUMBERS if name in columns), None)
        target = next((name for name in _TARGET if name in columns), None)
        if numbers == "input" and target == "output" and "=" in str(columns[target]):
            return self._problem(*_solved(columns[numbers], str(columns[target])))
        if numbers and target:
            return self._problem(
                _numbers(columns[numbers], f"the column '{numbers}'"),
                _whole(columns[target], f"the column '{target}'"),
            )
        if not (numbers or target) or "answer" in columns:
            return None
        missing = " or ".join(_TARGET if numbers else _NUMBERS)
        raise UserError(f"the column '{numbers or target}' needs one named {missing} beside it")

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        """Write the search, or return None if it finds nothing within its limits."""
        numbers, target = _puzzle(problem)
        if self.search == "meet":
            fits = len(numbers) == NUMBERS
            return (
                meeting_trace(numbers, target, self.max_product, limits.max_width) if fits else None
            )
        walk = explore(search(numbers, target, self.beam, self.max_steps), rng, limits)
        return f"{walk.text(walk.time())}\\boxed{{{walk.solution}}}" if walk.solution else None

    def is_correct(self, response: str, problem: Problem) -> bool:
        return reaches(reply_of(response), *_puzzle(problem))

    def final_answer(self, response: str) -> str:
        return outcome(reply_of(response))

    def _problem(self, numbers: Sequence[int], target: int) -> Problem:
        question = f"Make {target} from {' '.join(map(str, numbers))}"
        if self.search == "beam":
            question = (
                f"Make {target} from {', '.join(map(str, numbers))} with + - * /, using each "
                "number exactly once. Put the expression in \\boxed{}."
            )
        return Problem(question, str(target), difficulty=f"{len(numbers)} numbers")


def _reachable(numbers: Sequence[int], rng: Random) -> list[int]:
    """The targets reachable through whole numbers: all for up to four numbers, else a sample."""
    states = [tuple(sorted(numbers))]
    for size in range(len(numbers), 1, -1):
        following = set()
        for state in rng.sample(states, min(len(states), _MAX_STATES)):
            for i, j in combinations(range(size), 2):
                b, a, rest = state[i], state[j], state[:i] + state[i + 1 : j] + state[j + 1 :]
                for value in (a + b, a - b, a * b, *([a // b] if b and a % b == 0 else [])):
                    following.add(tuple(sorted((value, *rest))))
        states = sorted(following)
    return [value for (value,) in states]


def _puzzle(problem: Problem) -> tuple[list[int], int]:
    """Read a problem's numbers and target. Any wording will do that lists the numbers once."""
    listed, place = _LIST.findall(problem.question), problem.place()
    if len(set(listed)) > 1:
        raise UserError(
            f"{place}: the numbers could be {listed[0]} or {listed[-1]}; list them once"
        )
    numbers = re.findall(r"\d+", listed[0]) if listed else []
    given = _numbers(numbers, f"{place}: the question")
    return given, _whole(problem.answer, f"{place}: the answer")


def _solved(listed: Any, solution: str) -> tuple[list[int], int]:
    """Read a row as Ye et al. write it: the numbers and then the target, beside a solution."""
    *numbers, target = _numbers(listed, "the column 'input'", extra=1)
    if solution.rpartition("=")[2].strip() != str(target):
        raise UserError("the column 'output' must be the target, or end in the last of 'input'")
    return numbers, target


def _numbers(value: Any, where: str, extra: int = 0) -> list[int]:
    if isinstance(value, str):
        value = value.strip("[] ").replace(",", " ").split()
    if not isinstance(value, list | tuple) or not 2 <= len(value) - extra <= _MAX_COUNT:
        raise UserError(f"{where} must list 2 to {_MAX_COUNT} numbers, such as 30, 100, 93")
    return [_whole(number, where) for number in value]


def _whole(value: Any, where: str) -> int:
    if match := _WHOLE.fullmatch(str(value).strip()):
        return int(match[1])
    raise UserError(f"{where}: {str(value)[:40]!r} is not a whole number from 0 to {_MAX_VALUE}")
