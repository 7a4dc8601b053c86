"""The nouns of the project.

A *trace* is a prompt and one root *thread*. A thread is a sequence of *spans* and *forks*, and a
fork holds child threads, which run at the same time and may fork in turn. The model samples a
*block* that lists one *task* for each child. The runtime starts each child with a *header* that
repeats its task, and resumes the parent with a *join*. A *spawn* waits for all its children. A
*race* ends when its first child, the *winner*, returns a result, and cancels the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from forkwise.configs.schema import ContextMode, Join

Ids = tuple[int, ...]


class Tag(StrEnum):
    """The control tags. Each is a single token."""

    SPAWN = "<spawn>"
    TASK = "<task>"
    END_SPAWN = "</spawn>"
    RETURN = "<return>"
    END_THREAD = "</thread>"
    THREAD = "<thread>"
    END_TASK = "</task>"
    JOIN = "<join>"
    RESULT = "<result>"
    END_JOIN = "</join>"
    RACE = "<race>"
    END_RACE = "</race>"


# Only the runtime writes these, in headers and joins. They are never sampled.
RUNTIME_TAGS = (Tag.THREAD, Tag.END_TASK, Tag.JOIN, Tag.RESULT, Tag.END_JOIN)


class Status(StrEnum):
    """How an episode ended. Only a complete one can be correct."""

    COMPLETE = "complete"
    MALFORMED = "malformed"
    TOO_WIDE = "too_wide"
    TOO_DEEP = "too_deep"
    TRUNCATED = "truncated"
    CONTEXT_FULL = "context_full"

    def is_cut_off(self) -> bool:
        return self in (Status.TRUNCATED, Status.CONTEXT_FULL)


class End(StrEnum):
    """How a child ended."""

    RETURNED = "returned"
    GAVE_UP = "gave_up"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens that the model sampled, which carry loss, or that the runtime inserted."""

    ids: Ids
    sampled: bool
    logprobs: tuple[float, ...] = ()  # from the sampler; empty for a span parsed from text


@dataclass(frozen=True, slots=True)
class Fork:
    children: tuple[Thread, ...]
    race: bool = False
    context: ContextMode = "inherit"
    join: Join = "results"

    def joined(self) -> list[int]:
        """The indices of the children that the parent sees afterwards: in a race, the winner."""
        return [i for i, c in enumerate(self.children) if not self.race or c.end is End.RETURNED]

    def awaited(self) -> list[int]:
        """The indices of the children that the parent waits for: all, if a race has no winner."""
        return self.joined() or list(range(len(self.children)))


@dataclass(frozen=True, slots=True)
class Thread:
    parts: tuple[Span | Fork, ...]
    end: End | None = None  # none for the root, and for a child whose episode ended first


@dataclass(frozen=True, slots=True)
class Trace:
    prompt: Ids
    root: Thread
    status: Status = Status.COMPLETE


def walk(thread: Thread) -> Iterator[Span | Fork]:
    """Every part of a thread and of its descendants, in reading order."""
    for part in thread.parts:
        yield part
        if isinstance(part, Fork):
            for child in part.children:
                yield from walk(child)


def sampled_spans(thread: Thread) -> list[Span]:
    return [part for part in walk(thread) if isinstance(part, Span) and part.sampled]


def forks(thread: Thread) -> list[Fork]:
    return [part for part in walk(thread) if isinstance(part, Fork)]


def total_tokens(thread: Thread) -> int:
    """The number of tokens sampled in a tree, including those of cancelled threads."""
    return sum(len(span.ids) for span in sampled_spans(thread))


def length(thread: Thread) -> int:
    """The number of tokens in a tree, both sampled and inserted."""
    return sum(len(part.ids) for part in walk(thread) if isinstance(part, Span))


def critical_path(thread: Thread) -> int:
    """The tokens on the longest path: a thread's own, plus each fork's slowest awaited child."""
    length = 0
    for part in thread.parts:
        if isinstance(part, Fork):
            length += max(critical_path(part.children[index]) for index in part.awaited())
        elif part.sampled:
            length += len(part.ids)
    return length


def widths(thread: Thread) -> list[int]:
    """The number of children of each fork, in reading order."""
    return [len(fork.children) for fork in forks(thread)]


def depth(thread: Thread) -> int:
    """How deeply forks nest: 0 with no fork, 1 when no child forks, and so on."""
    own = [part for part in thread.parts if isinstance(part, Fork)]
    return max((1 + depth(child) for fork in own for child in fork.children), default=0)
