"""GCWM over one block's matrices and two stages, against the method written down plainly."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, check_same, clock, result, run_in_turn
from forkwise.merge.methods.constants import REFERENCE
from forkwise.merge.methods.gcwm import merge_matrix

_RANK, _SIGNAL, _NOISE = 24, 2e-3, 5e-4  # a delta is low rank plus noise; each size is an RMS
# The plain form adds steps of 1e-5 to whitened entries near 1, and so rounds them by about 0.3%.
_TOLERANCE = 1e-2


def measure(subject: Subject) -> Result:
    """Time both on the CPU and in float32, which is how a run merges."""
    generator = torch.Generator().manual_seed(0)

    def delta(rows: int, columns: int) -> Tensor:
        left, right, noise = (
            torch.randn(shape, generator=generator)
            for shape in [(rows, _RANK), (_RANK, columns), (rows, columns)]
        )
        return torch.addmm(noise, left, right, beta=_NOISE, alpha=_SIGNAL / math.sqrt(_RANK))

    block = [p for name, p in subject.weights.named_parameters() if ".0." in name and p.ndim == 2]
    pairs = [[delta(*matrix.shape), delta(*matrix.shape)] for matrix in block]

    def side(correction: Callable[[list[Tensor]], Tensor]) -> tuple[float, Tensor]:
        start = clock()
        corrections = [correction(pair) for pair in pairs]
        return clock() - start, torch.cat([matrix.flatten() for matrix in corrections])

    ours = partial(side, lambda pair: merge_matrix(pair).correction)
    baseline = partial(side, lambda pair: plain_gcwm(pair) - sum(pair))
    seconds, computed = run_in_turn(subject, {"ours": ours, "baseline": baseline})
    # Compare the corrections: the plain sum alone would come close to the merged deltas.
    check_same(computed["ours"], computed["baseline"], torch.float32, _TOLERANCE)
    return result(seconds["ours"], seconds["baseline"], "seconds", costs=True)


def plain_gcwm(deltas: list[Tensor]) -> Tensor:
    """Merge two deltas of equal weight naively, with full SVDs and autograd in the inner merge."""
    ridge, factors = REFERENCE.ridge, []
    for delta in deltas:
        _, values, vectors = torch.linalg.svd(delta, full_matrices=False)
        needed = int((values.square().cumsum(0) < REFERENCE.energy * values.square().sum()).sum())
        factors.append((vectors.T * values)[:, : min(needed + 1, REFERENCE.max_rank)])
    basis = torch.linalg.qr(torch.cat(factors, 1)).Q
    floor = ridge * torch.eye(basis.shape[1], dtype=torch.float64)
    a, b = ((basis.T @ f @ f.T @ basis).double() + floor for f in factors)

    def root(matrix: Tensor, exponent: float = 0.5) -> Tensor:
        values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
        return torch.matmul(vectors * values.clamp_min(ridge) ** exponent, vectors.T)

    distance = (a + b - 2 * root(root(a) @ b @ root(a))).trace().clamp(min=0)
    conflict = distance / ((a + b).trace() + ridge)
    opening = 1 / (1 + math.exp(-REFERENCE.gate_steepness * (conflict - REFERENCE.gate_midpoint)))
    gate = REFERENCE.gate_min + (REFERENCE.gate_max - REFERENCE.gate_min) * opening

    centre = (a + b) / 2 + 2 * floor
    for _ in range(REFERENCE.barycenter_steps):
        first, second = (root(root(centre) @ (c + floor) @ root(centre)) for c in (a, b))
        pull = root(centre, -0.5) @ (first + second) / 2
        before, centre = centre, pull @ pull.T + floor
        if (centre - before).norm() < REFERENCE.barycenter_tolerance * (before.norm() + ridge):
            break

    def rescaled(matrix: Tensor, exponent: float) -> Tensor:
        inside = matrix @ basis
        outside: Tensor = (matrix - inside @ basis.T) * ridge**exponent
        return torch.addmm(outside, inside @ root(centre, exponent).float(), basis.T)

    geometric = rescaled(_wudi([rescaled(delta, -0.5) for delta in deltas]), 0.5)
    return torch.lerp(_wudi(deltas), geometric, gate)


def _wudi(deltas: list[Tensor]) -> Tensor:
    merged = torch.stack(deltas).sum(0).requires_grad_()
    norms = [delta.square().sum() for delta in deltas]
    optimizer = torch.optim.Adam([merged], lr=REFERENCE.adam_lr)
    for _ in range(REFERENCE.adam_steps):
        optimizer.zero_grad()
        pairs = zip(deltas, norms, strict=True)
        terms = [((merged - z) @ z.T).square().sum() / norm for z, norm in pairs]
        torch.stack(terms).sum().backward()
        optimizer.step()
    return merged.detach()
