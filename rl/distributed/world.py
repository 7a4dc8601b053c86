"""The ranks of a stage: data-parallel groups, each of `tensor` neighbours that split a model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from forkwise.data.trace import Ids, Trace, length

Value = TypeVar("Value")


@dataclass
class World:
    tensor: int = 1  # the tensor-parallel size
    rank: int = field(default_factory=lambda: dist.get_rank() if dist.is_initialized() else 0)
    size: int = field(default_factory=lambda: dist.get_world_size() if dist.is_initialized() else 1)
    idle: float = 0.0  # the seconds that this rank has waited in this step
    _imbalance: float = 0.0

    @property
    def groups(self) -> int:
        return self.size // self.tensor

    @property
    def group(self) -> int:
        return self.rank // self.tensor

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order. This is a collective."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        """Wait for the slowest rank, and count that time as idle. This is a collective."""
        if self.size > 1:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            start = time.perf_counter()
            self.gather(None)
            self.idle += time.perf_counter() - start

    def share(self, traces: Sequence[Trace]) -> list[int]:
        """Pick this data-parallel group's share of a step's traces, as indices."""
        shares, loads = balance(traces, self.groups)
        self._imbalance = 1 - sum(loads) / len(loads) / max(loads) if traces else 0.0
        return sorted(shares[self.group])

    def end_step(self) -> dict[str, float]:
        """Return the step's idle time and load imbalance as metrics. This is a collective."""
        idle, self.idle = sum(self.gather(self.idle)) / self.size, 0.0
        return {"idle_seconds": idle, "imbalance": self._imbalance} if self.size > 1 else {}


def balance(traces: Sequence[Trace], groups: int) -> tuple[list[list[int]], list[int]]:
    """Share traces among groups, and return each group's trace indices and token count.

    The longest goes first, to where it leaves the least load. A prompt counts once in a group.
    """
    shares: list[list[int]] = [[] for _ in range(groups)]
    loads = [0] * groups
    groups_by_prompt: dict[Ids, set[int]] = {}
    sizes = [length(trace.root) for trace in traces]
    for index in sorted(range(len(traces)), key=lambda i: -sizes[i] - len(traces[i].prompt)):
        prompt = traces[index].prompt
        has_prompt, all_started = groups_by_prompt.setdefault(prompt, set()), all(shares)
        load, group = min(
            (before + sizes[index] + len(prompt) * (group not in has_prompt), group)
            for group, before in enumerate(loads)
            if all_started or not shares[group]  # none may be left empty
        )
        loads[group] = load
        has_prompt.add(group)
        shares[group].append(index)
    return shares, loads
