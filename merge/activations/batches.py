"""Traces as micro-batches whose tokens carry weights, from which moments are measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forkwise.data.packing import Layout, Seen, pack_within
from forkwise.data.trace import Trace
from forkwise.models.logprobs import PackedBatch, collate

MICRO_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    packed: PackedBatch
    weights: Tensor  # [N], which sum to 1 over all batches of a side
    head_weights: Tensor  # [T], the same for the tokens that predict a sampled one


def weighted_batches(traces: Sequence[Trace], device: torch.device) -> list[Batch]:
    """Pack traces so that every token of every trace counts alike, and padding not at all."""
    found = []
    for indices, layout in pack_within(traces, MICRO_TOKENS):
        packed = collate(layout, device)
        counts = _occurrences(layout, [traces[index] for index in indices], len(packed.ids))
        found.append((packed, counts.to(device), torch.ones(len(packed.targets), device=device)))
    total = sum(float(every.sum()) for _, every, _ in found)
    head_total = sum(len(head) for _, _, head in found)
    return [Batch(packed, every / total, head / head_total) for packed, every, head in found]


def token_frequencies(batches: Sequence[Batch], rows: int) -> Tensor:
    """Return [2, rows]: how often each token is read, and how often it is predicted."""
    found = torch.zeros(2, rows)
    for batch in batches:
        found[0].index_add_(0, batch.packed.ids.cpu(), batch.weights.cpu())
        found[1].index_add_(0, batch.packed.targets.cpu(), batch.head_weights.cpu())
    return found


def _occurrences(layout: Layout, traces: Sequence[Trace], slots: int) -> Tensor:
    """Count the traces that each slot stands for. A shared prompt is packed only once."""
    counts = torch.zeros(slots)
    for trace in traces:
        seen: Seen = ()
        for piece in layout.pieces[trace.prompt]:
            seen += (layout.segments[None, seen, piece],)
            counts[list(seen[-1].slots)] += 1
    counts[: len(layout.ids)].clamp_(min=1)
    return counts
