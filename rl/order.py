"""The order of a stage's data. It is fixed beforehand, so no number of ranks can change it."""

from collections.abc import Sequence
from random import Random

_BATCHES_A_WINDOW = 16


def epochs(size: int, count: int, rng: Random) -> list[int]:
    """`count` indices below `size`: all of them, shuffled, as often as it takes."""
    order: list[int] = []
    while len(order) < count:
        order += rng.sample(range(size), size)
    return order[:count]


def by_length(
    order: Sequence[int], lengths: Sequence[int], batch_size: int, rng: Random
) -> list[int]:
    """Regroup neighbours into batches of similar length, which are easy to share out evenly."""
    regrouped: list[int] = []
    window = batch_size * _BATCHES_A_WINDOW
    for start in range(0, len(order), window):
        near = sorted(order[start : start + window], key=lengths.__getitem__)
        batches = [near[i : i + batch_size] for i in range(0, len(near), batch_size)]
        rng.shuffle(batches)
        regrouped += [index for batch in batches for index in batch]
    return regrouped
