"""The search behind Countdown's traces: depth first, with the most promising step first.

A step joins two numbers into one. It is the more promising the nearer the sum of what it leaves
lies to the target. The tree does not depend on who walks it, so a sequential trace and one with
races solve the same problems.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

_SUM, _PRODUCT, _ATOM = range(3)


@dataclass(frozen=True, slots=True)
class Term:
    """A number, and how it was made from the given ones."""

    value: int
    expression: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.expression if self.precedence >= precedence else f"({self.expression})"


@dataclass(frozen=True, slots=True)
class Step:
    calculation: str  # "100-93"
    left: tuple[Term, ...]  # its result, then the numbers that it did not touch

    def __str__(self) -> str:
        return f"{self.calculation}={self.left[0].value}"


@dataclass(frozen=True, slots=True)
class Node:
    """One line of a trace: a step, and what is tried after it."""

    step: Step
    children: tuple[Node, ...] = ()
    last: Step | None = None  # with two numbers left, the step that comes nearest to the target
    solution: str | None = None


def search(numbers: Sequence[int], target: int, beam: int, max_steps: int) -> tuple[Node, ...]:
    """Build the search tree's first `max_steps` nodes. The beam limits all steps but the first."""
    budget = iter(range(max_steps))

    def ranked(terms: Sequence[Term]) -> list[Step]:
        return sorted(_steps(terms), key=lambda s: abs(sum(term.value for term in s.left) - target))

    def grow(candidates: Sequence[Step]) -> tuple[Node, ...]:
        return tuple(node(step) for step, _ in zip(candidates, budget, strict=False))

    def node(step: Step) -> Node:
        if len(step.left) > 2:
            return Node(step, grow(ranked(step.left)[:beam]))
        last = ranked(step.left)[0] if len(step.left) == 2 else None
        final = (last or step).left[0]
        return Node(step, last=last, solution=final.expression if final.value == target else None)

    return grow(ranked([Term(number, str(number)) for number in numbers]))


def _steps(terms: Sequence[Term]) -> list[Step]:
    """The steps that give a whole number, not negative. No two leave the same numbers."""
    distinct: dict[tuple[int, ...], Step] = {}
    for pair in combinations(range(len(terms)), 2):
        small, large = sorted((terms[index] for index in pair), key=lambda term: term.value)
        rest = [term for index, term in enumerate(terms) if index not in pair]
        for sign, result in _results(large, small):
            step = Step(f"{large.value}{sign}{small.value}", (result, *rest))
            distinct.setdefault(tuple(sorted(term.value for term in step.left)), step)
    return list(distinct.values())


def _results(a: Term, b: Term) -> Iterator[tuple[str, Term]]:
    yield "+", Term(a.value + b.value, f"{a.expression}+{b.expression}", _SUM)
    yield "-", Term(a.value - b.value, f"{a.expression}-{b.within(_PRODUCT)}", _SUM)
    yield "*", Term(a.value * b.value, f"{a.within(_PRODUCT)}*{b.within(_PRODUCT)}", _PRODUCT)
    if b.value and a.value % b.value == 0:
        yield "/", Term(a.value // b.value, f"{a.within(_PRODUCT)}/{b.within(_ATOM)}", _PRODUCT)
