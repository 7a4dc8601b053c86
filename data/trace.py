"""The nouns of the project.

A *trace* is a prompt and one root *thread*. A thread is a sequence of *spans* and *forks*, and a
fork holds child threads, which run at the same time. The model samples a spawn block that lists
one *task* for each child. The runtime starts each child with a *header* that repeats its task,
and resumes the parent with a *join* that holds what the children returned.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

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


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens that the model sampled, which carry loss, or that the runtime inserted."""

    ids: Ids
    sampled: bool
    logprobs: tuple[float, ...] = ()  # the sampler's, where a sampler wrote the span


@dataclass(frozen=True, slots=True)
class Fork:
    children: tuple[Thread, ...]


@dataclass(frozen=True, slots=True)
class Thread:
    parts: tuple[Span | Fork, ...]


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


def total_tokens(thread: Thread) -> int:
    """The work done: every sampled token."""
    return sum(len(span.ids) for span in sampled_spans(thread))


def critical_path(thread: Thread) -> int:
    """The time taken: a thread's own sampled tokens, plus the slowest child of each fork."""
    length = 0
    for part in thread.parts:
        if isinstance(part, Fork):
            length += max(critical_path(child) for child in part.children)
        elif part.sampled:
            length += len(part.ids)
    return length


def widths(thread: Thread) -> list[int]:
    """The number of children of each fork, in reading order."""
    return [len(part.children) for part in walk(thread) if isinstance(part, Fork)]
