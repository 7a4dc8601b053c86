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
    members = [weight, *earlier]
    scales = _scales(size, [float(matrix.norm()) for matrix in members])
    state = [scale * matrix for scale, matrix in zip(scales, members, strict=True) if scale]
    if not state:
        return delta, 0.0, 1.0

    unit = delta / size
    sides = [torch.cat(state), torch.cat([matrix.T for matrix in state])]  # inputs, and outputs
    del state
    overlap = (_overlap(unit, sides[0]) + _overlap(unit.T, sides[1])) / 2
    conflict = overlap / (1 + overlap)
    passed = _damped(_damped(unit, sides[0], conflict).T, sides[1], conflict).T
    gate = float((passed * unit).sum())
    return passed * (size / max(gate, 1.0)), conflict, min(gate, 1.0)


def protect_inputs(
    delta: Tensor, weight: Tensor, earlier: Sequence[Tensor]
) -> tuple[Tensor, float, float]:
    """`protect` on the input side alone, given `M'M` of each matrix `M`.

    What passes is the delta times the matrix that this returns.
    """
    members, size = [weight, *earlier], float(delta.trace())
    scales = _scales(math.sqrt(size), [math.sqrt(gram.trace()) for gram in members])
    passing = torch.eye(len(delta), device=delta.device)
    if not any(scales):
        return passing, 0.0, 1.0
    state = sum(len(delta) * scale**2 * gram for scale, gram in zip(scales, members, strict=True))
    overlap = float((delta * state).sum()) / size
    conflict = overlap / (1 + overlap)
    passing = torch.linalg.inv(passing + conflict * state)
    passing /= passing.diagonal().mean()
    gate = float((delta * passing).sum()) / size
    return passing / max(gate, 1.0), conflict, min(gate, 1.0)


def _scales(size: float, norms: Sequence[float]) -> list[float]:
    """The factors that bring the weight and the earlier deltas to a norm of 1 together.

    An update can disturb an earlier one only in proportion to its size. GRPO works in the very
    directions of the SFT before it, and must not be kept out of them.
    """
    if not (size and any(norms)):
        return [0.0] * len(norms)
    shares = [float(norms[0] > 0), *(min(size / norm, 1) if norm else 0 for norm in norms[1:])]
    pairs = zip(shares, norms, strict=True)
    return [math.sqrt(share / sum(shares)) / norm if norm else 0.0 for share, norm in pairs]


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
