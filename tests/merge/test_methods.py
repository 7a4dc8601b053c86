"""Merging one matrix stage by stage."""

import pytest
import torch
from torch.testing import assert_close

from forkwise.merge.methods.continual import Method, merge_increment


def matrix(seed, shape, rank=None):
    generator = torch.Generator().manual_seed(seed)
    if rank is None:
        return torch.randn(shape, generator=generator)
    left, right = (torch.randn(size, rank, generator=generator) for size in shape)
    return left @ right.T / rank**0.5


@pytest.mark.parametrize("name", ["gcwm", "sum"])
@pytest.mark.parametrize("memory", ["all_history", "current_anchor"])
def test_merging_stage_by_stage_adds_up_to_merging_at_once(name, memory):
    base, deltas = matrix(0, (16, 24)), [0.02 * matrix(seed, (16, 24), 3) for seed in (1, 2, 3)]
    method = Method(name, memory)
    parts = [merge_increment(base, deltas[: n + 1], n, method) for n in range(3)]
    whole = merge_increment(base, deltas, 0, method)
    assert_close(sum(part.correction for part in parts), whole.correction, atol=1e-7, rtol=0)
    assert [gate for part in parts for gate in part.gates] == whole.gates
    assert bool(whole.correction.any()) == (name != "sum")
