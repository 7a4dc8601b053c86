"""The state of one answer and its threads while the scheduler works on it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from forkwise.data.grammar import ThreadBuilder
from forkwise.data.trace import Ids, Status, Tag, Trace


@dataclass(frozen=True)
class FixedFork:
    """A baseline: the response opens with a fork of this kind, and no fork is narrower."""

    tag: Tag
    width: int


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float | None = None  # in place of the decoder's own
    max_tokens: int = sys.maxsize  # on the critical path, within the scheduler's own limit
    fixed: FixedFork | None = None


@dataclass(eq=False)
class ThreadState:
    """A thread that is being generated: its tokens, its decoder context and its clock."""

    builder: ThreadBuilder
    seed: int
    parent: ThreadState | None = None
    path: tuple[int, ...] = ()  # child indices from the root, which sort in reading order
    context: int | None = None  # none before it starts, and once it is freed
    length: int = 0  # the next position in its context
    clock: int = 0  # sampled tokens on the longest path to here
    children: list[ThreadState] = field(default_factory=list)


@dataclass(eq=False)
class Episode:
    number: int
    prompt: Ids
    sampling: Sampling
    root: ThreadState
    running: set[ThreadState] = field(default_factory=set)  # each holds a worker
    waiting: set[ThreadState] = field(default_factory=set)  # for a worker
    status: Status | None = None  # until it ends
    start_time: float = 0.0
    seconds: float = 0.0  # from its start to its end

    def trace(self) -> Trace:
        assert self.status
        return Trace(self.prompt, self.root.builder.thread(), self.status)
