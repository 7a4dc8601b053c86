"""Second moments of a matrix's inputs, and the Bures conflict between two of them.

A moment is a list of square blocks along the diagonal of the (d_in, d_in) matrix. An input of up to
`MAX_WIDTH` features has one block, and so is exact.
"""

from collections.abc import Sequence
from functools import reduce
from math import ceil
from operator import add, mul
from statistics import fmean

import torch
from torch import Tensor

from forkwise.models.cpu.linear import fast_linear

Moment = list[Tensor]

MAX_WIDTH = 4096  # of a block

_FEWEST_TOKENS, _TOKENS_PER_FEATURE = 6144, 4
_HALF_OPEN = 0.1  # the conflict at which the gate is 0.5. Two samples of one source lie below it
_COMPARED = 512  # features of a block, evenly spaced: a distance costs the cube of their number
_JITTER = 1e-4  # on a diagonal of about 1, which makes a singular moment positive definite


def default_tokens(widest_input: int) -> int:
    """Choose how many tokens each side's moments are measured on."""
    return max(_FEWEST_TOKENS, _TOKENS_PER_FEATURE * widest_input)


def block_widths(width: int) -> list[int]:
    """Divide an input's features evenly among as few blocks as `MAX_WIDTH` allows."""
    count = ceil(width / MAX_WIDTH)
    return [width // count + (index < width % count) for index in range(count)]


def column_blocks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split_with_sizes(block_widths(matrix.shape[1]), dim=1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` with the fastest kernel for the device."""
    return fast_linear(left.contiguous(), right.T.contiguous(), None)


def accumulate(total: Moment, left: Tensor, right: Tensor, weights: Tensor) -> None:
    """Add the weighted sum over tokens of `left' right` to a moment, which may still be empty."""
    pairs = zip(column_blocks(left), column_blocks(right), strict=True)
    for index, (a, b) in enumerate(pairs):
        block = product(a.T, b * weights[:, None])
        if index == len(total):
            total.append(block)
        else:
            total[index] += block


def conflict(first: Moment, second: Moment) -> float:
    """Measure the normalised Bures distance: 0 for equal moments, and 1 for orthogonal ones."""
    return fmean(map(_bures_distance, first, second))


def gate(level: float) -> float:
    """Return the share of the protection that a matrix gets at this level of conflict.

    Where both sides have the same inputs, protecting one could only shrink the update for both.
    """
    return level**2 / (level**2 + _HALF_OPEN**2)


def gated_sum(own: Moment, sources: Sequence[Moment]) -> tuple[float, list[float], Moment]:
    """Weigh each protected source by its own gate, relative to the most open one, and add them.

    Returns the highest conflict, the weights and the sum. With one gate for all, general text
    would open it for an earlier stage whose inputs are this stage's too.
    """
    levels = [conflict(own, source) for source in sources]
    widest = gate(max(levels))
    weights = [gate(level) / widest if widest else 1.0 for level in levels]
    if len(sources) == 1:
        return levels[0], weights, sources[0]
    total = [reduce(add, map(mul, blocks, weights)) for blocks in zip(*sources, strict=True)]
    return max(levels), weights, total


def _bures_distance(first: Tensor, second: Tensor) -> float:
    stride = ceil(len(first) / _COMPARED)
    first, second = first[::stride, ::stride], second[::stride, ::stride]
    # Every feature counts alike. Otherwise the few that are huge at an attention sink would decide.
    size = (first.diagonal() + second.diagonal()).double()
    scale = torch.where(size > 0, size.rsqrt(), 0)
    a, b = (each.double().mul_(scale).mul_(scale[:, None]) for each in (first, second))
    for each in (a, b):
        each.diagonal().add_(_JITTER)
    root = torch.linalg.cholesky(a)
    overlap = torch.linalg.eigvalsh(root.T @ b @ root).clamp_min(0).sqrt().sum()
    return max(0.0, float(1 - 2 * overlap / (a.trace() + b.trace())))
