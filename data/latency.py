"""How long a trace takes on given hardware. The engine follows the same schedule.

An episode's threads share `workers` slots. A thread holds one until it ends or forks, and a free
slot goes to the waiting thread that comes first in reading order.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from forkwise.configs.schema import Latency
from forkwise.data.trace import Fork, Span, Thread


@dataclass(order=True)
class _Cursor:
    """A thread's progress in the simulated schedule."""

    path: tuple[int, ...]  # child indices from the root, which sort in reading order
    parts: Iterator[Span | Fork] = field(compare=False)
    parent: _Cursor | None = field(compare=False)
    fork: Fork | None = field(default=None, compare=False)  # where its current stretch ends
    awaited: set[int] = field(default_factory=set, compare=False)

    def is_below(self, other: _Cursor) -> bool:
        return len(self.path) > len(other.path) and self.path[: len(other.path)] == other.path


def latency(root: Thread, hardware: Latency) -> float:
    """A trace's time in decoding steps: with unlimited workers and no costs, its critical path."""
    now = 0.0
    waiting = [_Cursor((), iter(root.parts), None)]
    running: list[tuple[float, _Cursor]] = []
    while True:
        while waiting and (hardware.workers is None or len(running) < hardware.workers):
            thread = heapq.heappop(waiting)
            heapq.heappush(running, (now + _run_to_fork(thread, hardware), thread))
        now = running[0][0]
        while running and running[0][0] == now:
            thread = heapq.heappop(running)[1]
            if thread.fork:
                thread.awaited = set(thread.fork.awaited())
                for index, child in enumerate(thread.fork.children):
                    path = (*thread.path, index)
                    heapq.heappush(waiting, _Cursor(path, iter(child.parts), thread))
            elif (parent := thread.parent) is None:
                return now
            else:
                parent.awaited.discard(thread.path[-1])
                if not parent.awaited:  # resume it, and cancel the rest; a sorted list is a heap
                    waiting = sorted([parent, *(t for t in waiting if not t.is_below(parent))])
                    running = sorted(entry for entry in running if not entry[1].is_below(parent))


def _run_to_fork(thread: _Cursor, hardware: Latency) -> float:
    time, thread.fork = 0.0, None
    for part in thread.parts:
        if isinstance(part, Fork):
            thread.fork = part
            return time + hardware.spawn_cost * len(part.children)
        time += len(part.ids) * (1 if part.sampled else hardware.prefill_cost)
    return time
