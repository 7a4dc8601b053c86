"""`gcwm-protect`: steer one matrix's update away from the directions that the model relies on.

With no data to show what a matrix usually reads and writes, its own large singular directions stand
for that, and so do those of the earlier updates.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def protect(
    delta: Tensor, weight: Tensor, earlier: Sequence[Tensor]
) -> tuple[Tensor, float, float]:
    """What passes of a delta to the running `weight`, its conflict, and the share that passes.

    Nothing depends on the scale of the matrices, so a small update fares no worse than a large one.
    """
    size = float(delta.norm())
    # An update can disturb an earlier one only in proportion to its size. GRPO works in the very
    # directions of the SFT before it, and must not be kept out of them.
    shares = [(weight, 1.0), *((m, size / max(size, float(m.norm()))) for m in earlier if size)]
    shares = [(matrix, share) for matrix, share in shares if matrix.any()]
    if not (size and shares):
        return delta, 0.0, 1.0
    total = sum(share for _, share in shares)
    state = [matrix * (math.sqrt(share / total) / matrix.norm()) for matrix, share in shares]

    unit = delta / size
    sides = [torch.cat(state), torch.cat([matrix.T for matrix in state])]  # inputs, and outputs
    del state
    overlap = (_overlap(unit, sides[0]) + _overlap(unit.T, sides[1])) / 2
    conflict = overlap / (1 + overlap)
    passed = _damped(_damped(unit, sides[0], conflict).T, sides[1], conflict).T
    gate = float((passed * unit).sum())
    return passed * (size / max(gate, 1.0)), conflict, min(gate, 1.0)


def _overlap(unit: Tensor, state: Tensor) -> float:
    """How much of a delta lies along the state's rows: 1 if it is random. Both have norm 1."""
    rows, width = state.shape
    if rows * len(unit) < width**2:  # whichever product is the smaller
        return float((unit @ state.T).norm()) ** 2 * width
    return float((unit @ (state.T @ state) * unit).sum()) * width


def _damped(delta: Tensor, state: Tensor, conflict: float) -> Tensor:
    """`delta (I + conflict C)^-1`, with C the state's covariance at a mean eigenvalue of 1.

    It is scaled so that a random delta keeps its size along itself.
    """
    rows, width = state.shape
    gram = (state @ state.T if rows < width else state.T @ state).mul_(conflict * width)
    gram.diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    passing = (float(inverse.trace()) + width - len(inverse)) / width
    if rows >= width:
        return delta @ inverse / passing
    return (delta - delta @ state.T @ inverse @ state * (conflict * width)) / passing  # Woodbury
