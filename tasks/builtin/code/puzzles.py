"""The problems that `code` generates: a function `solve` that chains small helpers on a list."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from random import Random

from forkwise.tasks.builtin.code.blocks import REQUEST, fenced

Value = list[int] | int

# Name, what it returns, the right expression, and wrong ones. K stands for each of `_CONSTANTS`.
_CONSTANTS = range(2, 7)
_LIST_STEPS = (
    ("shift", "each item plus K", "[x + K for x in xs]", "[x - K for x in xs]", "xs + [K]"),
    ("scale", "each item times K", "[x * K for x in xs]", "[x ** K for x in xs]", "xs * K"),
    ("wrap", "each item modulo K", "[x % K for x in xs]", "[x // K for x in xs]"),
    ("cap", "each item, lowered to K if greater", "[min(x, K) for x in xs]",
     "[max(x, K) for x in xs]", "[x for x in xs if x <= K]"),
    ("square", "the square of each item", "[x * x for x in xs]", "[x * 2 for x in xs]"),
    ("distances", "the distance of each item from K", "[abs(x - K) for x in xs]",
     "[abs(x) - K for x in xs]", "[abs(x + K) for x in xs]"),
    ("above", "the items greater than K", "[x for x in xs if x > K]",
     "[x for x in xs if x >= K]", "[x for x in xs if x < K]"),
    ("sieve", "the items that are not multiples of K", "[x for x in xs if x % K != 0]",
     "[x for x in xs if x % K == 0]", "[x for x in xs if x != K]"),
    ("head", "the first K items, or all if there are fewer", "xs[:K]", "xs[:K - 1]", "xs[K:]"),
    ("tail", "the last K items, or all if there are fewer", "xs[-K:]", "xs[:-K]", "xs[-K + 1:]"),
    ("flip", "the items in reverse order", "xs[::-1]", "xs[:-1]", "sorted(xs, reverse=True)"),
    ("order", "the items from largest to smallest", "sorted(xs, reverse=True)", "sorted(xs)",
     "xs[::-1]"),
    ("unique", "the first occurrence of each item, in order", "list(dict.fromkeys(xs))",
     "sorted(set(xs))", "[x for x in xs if xs.count(x) == 1]"),
    ("gaps", "each item after the first, minus the one before it",
     "[b - a for a, b in zip(xs, xs[1:])]", "[a - b for a, b in zip(xs, xs[1:])]"),
    ("totals", "the running totals", "[sum(xs[:i + 1]) for i in range(len(xs))]",
     "[sum(xs[:i]) for i in range(len(xs))]", "[sum(xs[i:]) for i in range(len(xs))]"),
    ("weigh", "each item times its position, counted from 1",
     "[i * x for i, x in enumerate(xs, 1)]", "[i * x for i, x in enumerate(xs)]"),
)  # fmt: skip
_LAST_STEPS = (
    ("total", "the sum of the items, plus K", "sum(xs) + K", "sum(x + K for x in xs)"),
    ("largest", "the largest item, or 0 if there is none", "max(xs, default=0)",
     "min(xs, default=0)", "max(xs, key=abs, default=0)"),
    ("spread", "the largest item minus the smallest, or 0 if there is none",
     "max(xs) - min(xs) if xs else 0", "xs[-1] - xs[0] if xs else 0"),
    ("count", "how many items are less than K", "sum(x < K for x in xs)",
     "sum(x <= K for x in xs)", "sum(x for x in xs if x < K)"),
    ("alternate", "the first item minus the second plus the third and so on, or 0 if there is none",
     "sum(xs[::2]) - sum(xs[1::2])", "sum(xs[1::2]) - sum(xs[::2])"),
)  # fmt: skip

_EXAMPLE = re.compile(r"solve\((\[-?[0-9](?:, -?[0-9]){0,9}\])\) should return")
_TRIES = 40
_SOLVE_TESTS = 5


@dataclass(frozen=True)
class Helper:
    name: str
    meaning: str
    expression: str
    bugs: tuple[str, ...] = ()

    def __call__(self, xs: Value) -> Value:
        return _function(self.expression)(xs)

    def brief(self) -> str:
        return f"- {self.name}(xs) returns {self.meaning}."

    def source(self) -> str:
        return f"def {self.name}(xs):\n    return {self.expression}"

    def broken(self) -> list["Helper"]:
        return [replace(self, expression=bug, bugs=()) for bug in self.bugs]


@dataclass(frozen=True)
class Puzzle:
    helpers: tuple[Helper, ...]
    example: list[int]
    bug: Helper | None = None  # in a repair, the wrong version of one helper

    def given(self) -> list[Helper]:
        """The helpers as the question of a repair shows them."""
        return [self.bug if self.bug and self.bug.name == h.name else h for h in self.helpers]

    def question(self) -> str:
        order = ", then ".join(helper.name for helper in self.helpers)
        lines = [helper.brief() for helper in self.helpers]
        lines.append(f"- solve(xs) applies {order}.")
        example = f"solve({self.example}) should return {solve(self.helpers, self.example)}"
        if self.bug:
            opening = "One of the helpers of solve has a bug. Repair it."
            wrong = solve(self.given(), self.example)
            lines += [fenced(program(self.given())), f"{example}, but returns {wrong}."]
        else:
            opening = "Write these Python functions."
            lines.append(f"{example}.")
        return "\n".join([f"{opening} xs is a list of integers.", *lines, REQUEST])


def solve(helpers: Sequence[Helper], xs: Value) -> Value:
    for helper in helpers:
        xs = helper(xs)
    return xs


def program(helpers: Sequence[Helper]) -> str:
    call = "xs"
    for helper in helpers:
        call = f"{helper.name}({call})"
    return "\n\n".join([*(h.source() for h in helpers), f"def solve(xs):\n    return {call}"])


def sample_puzzle(rng: Random, size: int, repair: bool) -> Puzzle:
    while True:
        steps = rng.sample(_LIST_STEPS, size)
        if rng.random() < 0.5:
            steps[-1] = rng.choice(_LAST_STEPS)
        helpers = tuple(_helper(step, rng.choice(_CONSTANTS)) for step in steps)
        culprit = rng.choice(helpers)
        bug = rng.choice(culprit.broken())
        # Later helpers may hide a bug, or leave nothing of any list. Such a chain is resampled.
        for _ in range(_TRIES):
            puzzle = Puzzle(helpers, xs := _sample_list(rng), bug)
            right = solve(helpers, xs)
            if right and right != solve(puzzle.given(), xs) and culprit(xs) != bug(xs):
                return puzzle if repair else replace(puzzle, bug=None)


def sample_tests(puzzle: Puzzle, rng: Random) -> str:
    """Sample unit tests for a puzzle, so that every known bug of every helper fails one."""
    lines = []
    for helper in puzzle.helpers:
        for bug in helper.broken():
            xs = _sample_list(rng)
            while helper(xs) == bug(xs):
                xs = _sample_list(rng)
            lines.append(f"assert {helper.name}({xs}) == {helper(xs)}")
    lists = [puzzle.example, [], *(_sample_list(rng) for _ in range(_SOLVE_TESTS))]
    return "\n".join([*lines, *(f"assert solve({x}) == {solve(puzzle.helpers, x)}" for x in lists)])


def recognise(question: str) -> Puzzle | None:
    """The puzzle that asks exactly this question. Its text only selects from the tables above."""
    helpers = tuple(_briefs()[line] for line in question.split("\n") if line in _briefs())
    example = _EXAMPLE.search(question)
    names = [helper.name for helper in helpers]
    if not example or len(set(names)) != len(names) or len(names) < 2:
        return None
    if any(step[0] in names[:-1] for step in _LAST_STEPS):
        return None
    bugs = [bug for helper in helpers for bug in helper.broken() if bug.source() + "\n" in question]
    puzzle = Puzzle(helpers, json.loads(example[1]), bugs[0] if bugs else None)
    return puzzle if puzzle.question() == question else None


def _helper(step: Sequence[str], constant: int) -> Helper:
    name, meaning, expression, *bugs = (text.replace("K", str(constant)) for text in step)
    return Helper(name, meaning, expression, tuple(bugs))


@cache
def _briefs() -> dict[str, Helper]:
    helpers = (_helper(step, k) for step in _LIST_STEPS + _LAST_STEPS for k in _CONSTANTS)
    return {helper.brief(): helper for helper in helpers}


@cache
def _function(expression: str) -> Callable[[Value], Value]:
    # Only this file's own tables reach here, never the text of a question or of a response.
    function: Callable[[Value], Value] = eval(f"lambda xs: {expression}", {})
    return function


def _sample_list(rng: Random) -> list[int]:
    return [rng.randint(-9, 9) for _ in range(rng.randint(4, 8))]
