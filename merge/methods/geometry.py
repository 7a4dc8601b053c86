"""The input-side geometry of some deltas: how far they conflict, and a metric that they share.

A delta is (d_out, d_in). Everything here is computed in float64, because the covariances span
too many orders of magnitude for a float32 eigensolver.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from forkwise.merge.methods.constants import GcwmSettings

# A singular value this far below the largest is the rounding of a float32 delta, not a direction.
_NOISE = 1e-5


@dataclass(frozen=True)
class Spectrum:
    values: Tensor  # (k,), descending
    vectors: Tensor  # (d_in, k)


@dataclass(frozen=True)
class Geometry:
    basis: Tensor  # (d_in, q), orthonormal columns
    covariances: tuple[Tensor, ...]  # (q, q) for each delta


def leading_spectrum(delta: Tensor, settings: GcwmSettings) -> Spectrum:
    """Compute the largest singular values of a delta, with their right singular vectors."""
    delta = delta.double()
    wide = delta.shape[0] < delta.shape[1]
    squares, vectors = torch.linalg.eigh(delta @ delta.T if wide else delta.T @ delta)
    squares, vectors = squares.flip(0).clamp_min(0), vectors.flip(1)

    covered = squares.cumsum(0) / (squares.sum() + 1e-12)
    needed = int((covered < settings.energy).sum()) + 1
    real = int((squares > _NOISE**2 * squares[0]).sum())
    rank = min(needed, settings.max_rank, real)

    values, vectors = squares[:rank].sqrt(), vectors[:, :rank]
    return Spectrum(values, delta.T @ vectors / values if wide else vectors)


def measure_geometry(deltas: Sequence[Tensor], settings: GcwmSettings) -> Geometry:
    """Compute each delta's covariance, in one basis that spans the leading directions of all."""
    if settings.metric == "dense_mean":
        factors = [delta.double().T for delta in deltas]
        basis = torch.eye(len(factors[0]), dtype=torch.float64, device=factors[0].device)
    else:
        spectra = [leading_spectrum(delta, settings) for delta in deltas]
        basis = _span(torch.cat([spectrum.vectors for spectrum in spectra], dim=1))
        factors = [basis.T @ spectrum.vectors * spectrum.values for spectrum in spectra]
    return Geometry(basis, tuple(_ridged(f @ f.T, settings.ridge) for f in factors))


def conflict(covariances: Sequence[Tensor], shares: Sequence[float], ridge: float) -> float:
    """Average the normalised Bures distance over weighted pairs. The result is between 0 and 1."""
    distances = [_distance(a, b, ridge) for a, b in combinations(covariances, 2)]
    if not distances:
        return 0.0
    weights = [p * q for p, q in combinations(shares, 2)]
    if not any(weights):
        return sum(distances) / len(distances)
    return sum(w * d for w, d in zip(weights, distances, strict=True)) / sum(weights)


def shared_metric(
    covariances: Sequence[Tensor], shares: Sequence[float], settings: GcwmSettings
) -> Tensor:
    """Compute the Wasserstein barycenter of the covariances, or their mean: (q, q)."""
    if settings.metric != "barycenter":
        return _mix(covariances, shares)

    # The authors' code adds the ridge again at each of these places, and its outputs depend on it.
    ridge = settings.ridge
    members = [_ridged(covariance, ridge) for covariance in covariances]
    centre = _ridged(_mix(members, shares), ridge)
    for _ in range(settings.barycenter_steps):
        root, inverse_root = power(centre, 0.5, ridge), power(centre, -0.5, ridge)
        pull = _mix([power(root @ member @ root, 0.5, ridge) for member in members], shares)
        target = _ridged(inverse_root @ pull @ pull @ inverse_root, ridge)
        moved = torch.lerp(centre, target, settings.barycenter_damping)
        change = float((moved - centre).norm() / (centre.norm() + ridge))
        centre = moved
        if change < settings.barycenter_tolerance:
            break
    return centre


def rescale(matrix: Tensor, basis: Tensor, metric: Tensor, exponent: float, ridge: float) -> Tensor:
    """Multiply on the right by a power of the metric: -1/2 whitens and +1/2 recolours.

    Outside the basis the metric is the ridge alone.
    """
    wide = matrix.double()
    inside = wide @ basis  # (d_out, q)
    outside = wide - inside @ basis.T
    scaled = inside @ power(metric, exponent, ridge) @ basis.T
    return scaled.add_(outside, alpha=ridge**exponent).to(matrix.dtype)


def power(matrix: Tensor, exponent: float, floor: float) -> Tensor:
    """Raise a symmetric matrix to a power, after clamping its eigenvalues at `floor`."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    result: Tensor = vectors * values.clamp_min(floor).pow(exponent) @ vectors.T
    return result


def _span(columns: Tensor) -> Tensor:
    # The authors use an unpivoted QR, which turns a repeated direction into an arbitrary new one.
    left, values, _ = torch.linalg.svd(columns, full_matrices=False)
    basis: Tensor = left[:, values > _NOISE]
    return basis


def _distance(a: Tensor, b: Tensor, ridge: float) -> float:
    root = power(a, 0.5, ridge)
    overlap = float(power(root @ b @ root, 0.5, ridge).trace())
    total = float(a.trace() + b.trace())
    return max(0.0, total - 2 * overlap) / (total + ridge)


def _ridged(matrix: Tensor, ridge: float) -> Tensor:
    result = (matrix + matrix.T) / 2
    result.diagonal().add_(ridge)
    return result


def _mix(matrices: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    return torch.stack([p * matrix for p, matrix in zip(shares, matrices, strict=True)]).sum(0)
