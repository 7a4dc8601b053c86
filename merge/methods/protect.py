"""`gcwm-protect`: steer one matrix's update away from the directions that the model relies on.

With no data to show what a matrix usually reads and writes, its own large singular directions stand
for that, and so do those of the earlier updates.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Gated = tuple[Tensor, float, float]  # a result, the delta's conflict, and the share that passes


def protect(delta: Tensor, weight: Tensor, earlier: Sequence[Tensor]) -> Gated:
    """Damp a delta along the directions that the running `weight` and earlier deltas rely on.

    Nothing depends on the scale of the matrices, so a small update fares no worse than a large one.
    """
    size = float(delta.norm())
    members = [weight, *earlier]
    scales = _scales(size, [float(matrix.norm()) for matrix in members])
    state = [scale * matrix for scale, matrix in zip(scales, members, strict=True) if scale]
    if not state:
        return delta, 0.0, 1.0

    unit = delta / size
    inputs, outputs = _RowSpace(state), _RowSpace([matrix.T for matrix in state])
    del state
    overlap = (inputs.overlap(unit) + outputs.overlap(unit.T)) / 2
    conflict = overlap / (1 + overlap)
    passed = outputs.damp(inputs.damp(unit, conflict).T, conflict).T
    gate = float((passed * unit).sum())
    return passed * (size / max(gate, 1.0)), conflict, min(gate, 1.0)


def protect_inputs(delta: Tensor, weight: Tensor, earlier: Sequence[Tensor]) -> Gated:
    """Apply `protect` on the input side alone, given the Gram matrix `M'M` of each matrix `M`.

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
    """Return the factors that bring the weight and the earlier deltas to a joint norm of 1.

    An update can disturb an earlier one only in proportion to its size. GRPO works in the very
    directions of the SFT before it, and must not be kept out of them.
    """
    if not (size and any(norms)):
        return [0.0] * len(norms)
    shares = [float(norms[0] > 0), *(min(size / norm, 1) if norm else 0 for norm in norms[1:])]
    pairs = zip(shares, norms, strict=True)
    return [math.sqrt(share / sum(shares)) / norm if norm else 0.0 for share, norm in pairs]


class _RowSpace:
    """The running state's inputs or outputs: the rows of `members`, which have norm 1 together."""

    def __init__(self, members: Sequence[Tensor]) -> None:
        self._state = state = torch.cat(list(members))
        self._width = state.shape[1]
        self._wide = len(state) < self._width
        self._gram = state @ state.T if self._wide else state.T @ state  # the smaller of the two

    def overlap(self, unit: Tensor) -> float:
        """Measure how much of a unit-norm delta lies along the rows. A random one gives 1."""
        if self._wide:
            return float((unit @ self._state.T).norm()) ** 2 * self._width
        return float((unit @ self._gram * unit).sum()) * self._width

    def damp(self, delta: Tensor, conflict: float) -> Tensor:
        """Return `delta (I + conflict C)^-1`; C is the rows' covariance at mean eigenvalue 1.

        It is scaled so that a random delta keeps its size along itself.
        """
        state, strength = self._state, conflict * self._width
        shifted = self._gram * strength
        shifted.diagonal().add_(1)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(shifted))
        passing = (float(inverse.trace()) + self._width - len(inverse)) / self._width
        if not self._wide:
            return delta @ inverse / passing
        return (delta - delta @ state.T @ inverse @ state * strength) / passing  # Woodbury
