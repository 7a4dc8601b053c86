"""The state of one answer and its threads while the scheduler works on it."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field

from forkwise.data.grammar import ThreadBuilder
from forkwise.data.trace import Ids, Span, Status, Tag, Trace
from forkwise.errors import UserError

_MIN_TEMPERATURE = 1e-6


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
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token


def sampling_temperature(temperature: float | None, top_p: float, top_k: int) -> float:
    """Check the settings of sampling, and return the temperature to use.

    With none given, that is 0, or 1 if there is a filter, which greedy decoding would ignore.
    """
    if temperature and not _MIN_TEMPERATURE <= temperature < math.inf:
        wanted = f"0, or {_MIN_TEMPERATURE} or more"
        raise UserError(f"the temperature must be {wanted}, not {temperature}")
    if not (isinstance(top_p, int | float) and 0 < top_p <= 1):
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    if type(top_k) is not int or top_k < 0:
        raise UserError(f"top_k must be a whole number, and 0 to keep every token, not {top_k!r}")
    return float(top_p < 1 or top_k > 0) if temperature is None else temperature


@dataclass
class TokenBudget:
    """The tokens that a tree may still grow by. Each running thread takes one in each step."""

    left: int
    step: int = 0  # the episode's decoding steps, as far as they are paid for
    deadline: int = sys.maxsize  # the last step that the running threads can all pay for

    def spend(self, step: int, threads: int) -> None:
        self.left -= (step - self.step) * threads
        self.step = step

    def reserve(self, threads: int) -> bool:
        """Set the deadline for this many running threads, and say if they can take a step."""
        self.deadline = self.step + max(self.left // threads, 0)
        return self.deadline > self.step


@dataclass(eq=False)
class ThreadState:
    """A thread that is being generated: its tokens, its decoder context and its clock."""

    builder: ThreadBuilder
    seed: int
    budget: TokenBudget  # of its whole tree
    parent: ThreadState | None = None
    path: tuple[int, ...] = ()  # child indices from the root, which sort in reading order
    context: int | None = None  # none before it starts, and once it is freed
    length: int = 0  # the next position in its context
    clock: int = 0  # sampled tokens on the longest path to here
    children: list[ThreadState] = field(default_factory=list)
    submitted: int = 0  # the episode's step at which its latest request began

    def paid_for(self, span: Span) -> Span:
        """Cut a request's tokens at the deadline, which other threads may have brought nearer."""
        count = self.budget.deadline - self.submitted
        return (
            span if len(span.ids) <= count else Span(span.ids[:count], True, span.logprobs[:count])
        )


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
