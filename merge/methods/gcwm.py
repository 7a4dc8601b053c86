"""Geometry-Conflict Wasserstein Merging (arXiv 2605.09608) of the deltas of one matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forkwise.merge.methods.constants import REFERENCE, GcwmSettings
from forkwise.merge.methods.geometry import conflict, measure_geometry, rescale, shared_metric
from forkwise.merge.methods.wudi import wudi_offset


@dataclass(frozen=True)
class MatrixMerge:
    """The merged delta is the plain sum of the deltas plus `correction`."""

    correction: Tensor  # (d_out, d_in)
    conflict: float
    gate: float


def merge_matrix(
    deltas: Sequence[Tensor],
    weights: Sequence[float] | None = None,
    settings: GcwmSettings = REFERENCE,
) -> MatrixMerge:
    """Merge float32 deltas of shape (d_out, d_in). Weights default to 1."""
    if not deltas:
        raise ValueError("There are no deltas to merge.")
    if not all(delta.isfinite().all() for delta in deltas):
        raise ValueError("A delta holds NaN or infinity.")
    correction = torch.zeros_like(deltas[0])

    # A zero delta has no directions. The authors' code gives it arbitrary ones.
    pairs = zip(deltas, [1.0] * len(deltas) if weights is None else weights, strict=True)
    active = [(delta, max(weight, 0.0)) for delta, weight in pairs if delta.any()]
    if len(active) < 2:
        return MatrixMerge(correction, 0.0, gate(0.0, settings))
    deltas, weights = zip(*active, strict=True)
    if not any(weights):
        weights = [1.0] * len(deltas)
    shares = [weight / sum(weights) for weight in weights]

    geometry = measure_geometry(deltas, settings)
    level = conflict(geometry.covariances, shares, settings.ridge)
    opening = gate(level, settings)
    geometric = _without_minor_branch(opening, settings.skip_margin)

    if geometric < 1:
        correction += (1 - geometric) * wudi_offset(deltas, weights, settings)
    if geometric > 0:
        basis, metric = geometry.basis, shared_metric(geometry.covariances, shares, settings)
        whitened = [rescale(delta, basis, metric, -0.5, settings.ridge) for delta in deltas]
        # Recolouring is linear and gives the sum back, so only the offset needs it.
        offset = wudi_offset(whitened, weights, settings)
        correction += geometric * rescale(offset, basis, metric, 0.5, settings.ridge)
    return MatrixMerge(correction, level, opening)


def measure_conflict(deltas: Sequence[Tensor]) -> tuple[float, float]:
    """Measure the conflict and the gate as `merge_matrix` does at its defaults."""
    active, level = [delta for delta in deltas if delta.any()], 0.0
    if len(active) > 1:
        covariances = measure_geometry(active, REFERENCE).covariances
        level = conflict(covariances, [1 / len(active)] * len(active), REFERENCE.ridge)
    return level, gate(level, REFERENCE)


def gate(level: float, settings: GcwmSettings) -> float:
    """Return the share of the whitened branch, which rises with the level of conflict."""
    if settings.gate == "none":
        return 1.0
    sigmoid = (1 + math.tanh(settings.gate_steepness * (level - settings.gate_midpoint) / 2)) / 2
    return settings.gate_min + (settings.gate_max - settings.gate_min) * sigmoid


def _without_minor_branch(share: float, margin: float) -> float:
    if share <= margin:
        return 0.0
    return 1.0 if share >= 1 - margin else share
