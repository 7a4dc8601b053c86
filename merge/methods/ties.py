"""TIES (Yadav et al., arXiv 2306.01708) on the deltas of one matrix: a baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

_DENSITY = 0.2  # the paper's share of entries to keep; it ranks them over the whole model


def ties(deltas: Sequence[Tensor]) -> Tensor:
    """Trim each delta, elect a sign for each entry, and average the values that have it."""
    trimmed = [_largest(delta) for delta in deltas]
    sign = sum(trimmed[1:], trimmed[0]).sign()
    total, votes = torch.zeros_like(sign), torch.zeros_like(sign)
    for delta in trimmed:
        agrees = delta * sign > 0
        total += delta * agrees
        votes += agrees
    return total / votes.clamp_min(1)


def _largest(delta: Tensor) -> Tensor:
    sizes = delta.abs()
    kept = max(round(_DENSITY * sizes.numel()), 1)
    return delta * (sizes >= sizes.flatten().kthvalue(sizes.numel() - kept + 1).values)
