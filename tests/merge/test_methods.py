"""`gcwm-protect`, and merging stage by stage, on single matrices."""

import pytest
import torch
from torch.testing import assert_close

from forkwise.merge.methods.continual import Method, merge_increment
from forkwise.merge.methods.protect import protect

SHAPES = [(48, 48), (16, 96), (96, 16)]


def matrix(seed, shape, rank=None):
    generator = torch.Generator().manual_seed(seed)
    if rank is None:
        return torch.randn(shape, generator=generator)
    left, right = (torch.randn(size, rank, generator=generator) for size in shape)
    return left @ right.T / rank**0.5


def as_documented(delta, weight, earlier, inputs_only=False):
    """In float64, with whole covariances and plain inverses."""
    delta, members = delta.double(), [m.double() for m in (weight, *earlier)]
    shares = [1, *(min(1, delta.norm() / m.norm()) for m in members[1:])]

    def covariance(turn):
        total = sum(
            s * turn(m).T @ turn(m) / m.norm() ** 2 for s, m in zip(shares, members, strict=True)
        )
        return total / total.diag().mean()

    inputs, outputs = covariance(lambda m: m), covariance(lambda m: m.T)
    overlap = ((delta @ inputs + outputs @ delta) * delta).sum() / delta.norm() ** 2 / 2
    if inputs_only:
        overlap, outputs = (delta @ inputs * delta).sum() / delta.norm() ** 2, 0 * outputs
    conflict = overlap / (1 + overlap)
    right, left = ((torch.eye(len(c)) + conflict * c).inverse() for c in (inputs, outputs))
    passed = left @ delta @ right / left.diag().mean() / right.diag().mean()
    gate = float((passed * delta).sum() / delta.norm() ** 2)
    return (passed / max(gate, 1)).float(), float(conflict), min(gate, 1.0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("stages", [0, 1, 3])
def test_protection_is_the_documented_formula(shape, stages):
    earlier = [matrix(seed, shape, 3) * (seed + 0.5) for seed in range(stages)]
    arguments = matrix(10, shape, 4), matrix(11, shape), earlier
    assert_close(protect(*arguments), as_documented(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gate_narrows_as_an_update_turns_against_an_earlier_one(shape):
    weight, earlier, unrelated = matrix(0, shape), matrix(1, shape, 2), matrix(2, shape)
    found = [
        protect(torch.lerp(unrelated, -earlier, share), weight, [earlier])[1:]
        for share in (0, 0.3, 0.6, 1)
    ]
    conflicts, gates = map(list, zip(*found, strict=True))
    assert (conflicts, gates) == (sorted(conflicts), sorted(gates, reverse=True))
    assert conflicts[0] == pytest.approx(0.5, abs=0.05)
    assert gates[0] > 0.95
    assert gates[-1] < 0.2


@pytest.mark.parametrize("scale", [1e-3, 1e-6, 1e-12])
def test_a_small_update_in_the_directions_of_a_large_one_survives(scale):
    weight, sft = matrix(0, (48, 48)), 0.01 * matrix(1, (48, 48), 2)
    rl = scale * sft
    passed = rl + merge_increment(weight, [sft, rl], 1, Method("gcwm-protect")).correction
    assert (passed - rl).norm() < 0.4 * rl.norm()
    assert (passed * rl).sum() > 0.85 * rl.norm() ** 2


def test_zeros_are_neither_protected_nor_damped():
    delta, zero = matrix(0, (8, 8)), torch.zeros(8, 8)
    assert_close(protect(zero, delta, [delta]), (zero, 0.0, 1.0))
    assert_close(protect(delta, zero, [zero]), (delta, 0.0, 1.0))
    assert_close(protect(delta, delta.T, [zero]), protect(delta, delta.T, []))


@pytest.mark.parametrize("name", ["gcwm-protect", "gcwm", "sum"])
@pytest.mark.parametrize("memory", ["all_history", "current_anchor"])
def test_merging_stage_by_stage_adds_up_to_merging_at_once(name, memory):
    base, deltas = matrix(0, (16, 24)), [0.02 * matrix(seed, (16, 24), 3) for seed in (1, 2, 3)]
    method = Method(name, memory)
    parts = [merge_increment(base, deltas[: n + 1], n, method) for n in range(3)]
    whole = merge_increment(base, deltas, 0, method)
    assert_close(sum(part.correction for part in parts), whole.correction, atol=1e-7, rtol=0)
    assert [gate for part in parts for gate in part.gates] == whole.gates
    assert bool(whole.correction.any()) == (name != "sum")
