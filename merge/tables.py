"""A tensor with a row for each token, in chunks of rows, since it is among a model's largest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forkwise.configs.schema import Memory
from forkwise.merge.checkpoint import Checkpoint
from forkwise.merge.continual import running_state
from forkwise.merge.protect import protect_inputs
from forkwise.merge.sources import Update

_CHUNK = 2**22  # entries that are held in float32 at once


@dataclass(frozen=True)
class Table:
    """One tensor in several checkpoints, with its rows in the order of the template's."""

    values: Mapping[Checkpoint, Tensor]
    sources: Mapping[Checkpoint, Tensor]  # the row behind each of the template's, or -1
    template: Checkpoint

    def chunks(self) -> Iterator[slice]:
        table = self.values[self.template]
        height = max(_CHUNK // table[0].numel(), 1)
        return (slice(at, at + height) for at in range(0, len(table), height))

    def last(self, rows: slice) -> Tensor:
        return self.values[self.template][rows].to(torch.float32, copy=True)

    def read(self, checkpoint: Checkpoint, rows: slice) -> Tensor:
        """The template's rows stand in for those that the checkpoint lacks."""
        found, sources = self.last(rows), self.sources[checkpoint][rows]
        found[sources >= 0] = self.values[checkpoint][sources[sources >= 0]].float()
        return found

    def delta(self, start: Checkpoint, end: Checkpoint, rows: slice) -> Tensor:
        """Zero in the rows that either lacks."""
        change = self.read(end, rows) - self.read(start, rows)
        change[(self.sources[start][rows] < 0) | (self.sources[end][rows] < 0)] = 0
        return change


@dataclass(frozen=True)
class HeadGate:
    """`gcwm-protect` adds `delta @ change` to a stage's delta in the head."""

    update: Update
    change: Tensor  # (d_in, d_in)
    conflict: float
    gate: float


def head_gates(
    table: Table, updates: Sequence[Update], settled: int, memory: Memory, device: str
) -> Iterator[HeadGate]:
    for count, update in enumerate(updates[settled:], start=settled):
        total: Tensor | int = 0
        for rows in table.chunks():
            base = table.read(updates[0].start, rows)
            deltas = [table.delta(each.start, each.end, rows) for each in updates[: count + 1]]
            weight, earlier = running_state(base, deltas[:count], memory)
            members = torch.stack([deltas[count], weight, *earlier]).to(device)
            total = total + members.mT @ members
        assert isinstance(total, Tensor)
        passing, conflict, gate = protect_inputs(total[0], total[1], list(total[2:]))
        passing.diagonal().sub_(1)
        yield HeadGate(update, passing.cpu(), conflict, gate)
