"""Helpers of the built-in tasks: dividing parts among threads, and checking options."""

from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import TypeVar

from forkwise.errors import UserError

Part = TypeVar("Part")


def random_cuts(count: int, widest: int, rng: Random) -> list[int]:
    """Sample cuts that divide `count` parts into 2 to `widest` groups; none if `widest` is 1."""
    width = rng.randint(2, widest) if widest > 1 else 1
    return sorted(rng.sample(range(1, count), width - 1))


def split_at(parts: Sequence[Part], cuts: Sequence[int]) -> list[Sequence[Part]]:
    return [parts[start:end] for start, end in pairwise([0, *cuts, len(parts)])]


def check_range(name: str, value: object, low: int, high: int) -> None:
    """Raise unless an option is a pair of whole numbers, in order, within `low` to `high`."""
    match value:
        case [int(first), int(last)] if low <= first <= last <= high:
            return
    raise UserError(f"task.options.{name} must be [low, high], within {low} to {high}")


def check_share(name: str, value: float) -> None:
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise UserError(f"task.options.{name} must be a number from 0 to 1")
