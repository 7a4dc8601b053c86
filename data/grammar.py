"""The rules for writing a thread. The parser and the scheduler both build trees through them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from forkwise.data.trace import Fork, Ids, Span, Status, Tag, Thread
from forkwise.data.vocabulary import Vocabulary

MAX_DEPTH = 1


class Next(Enum):
    """What a thread needs after its latest token."""

    MORE = auto()
    FORK = auto()
    END = auto()


class Violation(Exception):
    """A token that breaks the grammar or a limit."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Draft:
    """A thread while it is being written."""

    def __init__(
        self, vocabulary: Vocabulary, max_width: int, depth: int = 0, header: Ids = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._max_width = max_width
        self._depth = depth
        self._parts: list[Span | Fork] = []
        self._tasks: list[list[int]] | None = None  # of the open spawn block
        self._result: list[int] | None = None  # since <return>
        self.children: list[Draft] = []  # between a fork and its join
        self.inserted = header  # what the model must read before it samples again

    def past_limits(self) -> list[Tag]:
        """The tags that would now take the thread past a limit of depth or width."""
        if self._tasks is None:
            return [Tag.SPAWN] if self._depth >= MAX_DEPTH else []
        return [Tag.TASK] if len(self._tasks) >= self._max_width else []

    def extend(self, ids: Ids, logprobs: Sequence[float] = ()) -> Next:
        """Add sampled tokens, of which only the last may be a tag or an end token.

        The tokens are kept even when they raise a `Violation`: RL learns from them.
        """
        if not ids:
            return Next.MORE
        self._keep(Span(ids, sampled=True, logprobs=tuple(logprobs)))
        tag = self._vocabulary.tags.get(ids[-1])
        ended = ids[-1] in self._vocabulary.ends
        self._read_text(ids[:-1] if tag or ended else ids)
        if ended:
            self._require(self._depth == 0, "the response ends inside a thread")
            self._require(self._tasks is None, "the response ends inside a spawn block")
            return Next.END
        return self._read_tag(tag) if tag else Next.MORE

    def join(self) -> None:
        """Close the fork, once every child has ended. A child that gave up returns nothing."""
        ids = self._vocabulary.ids
        results = [t for child in self.children for t in (ids[Tag.RESULT], *(child._result or ()))]
        self._parts.append(self._fork())
        self.children = []
        self.inserted = (ids[Tag.JOIN], *results, ids[Tag.END_JOIN])

    def thread(self) -> Thread:
        """All that has been written so far."""
        return Thread((*self._parts, self._fork()) if self.children else tuple(self._parts))

    def _fork(self) -> Fork:
        return Fork(tuple(child.thread() for child in self.children))

    def _keep(self, span: Span) -> None:
        if self.inserted:
            self._parts.append(Span(self.inserted, sampled=False))
            self.inserted = ()
        elif self._parts and isinstance(last := self._parts[-1], Span):
            self._parts.pop()
            span = Span(last.ids + span.ids, sampled=True, logprobs=last.logprobs + span.logprobs)
        self._parts.append(span)

    def _read_text(self, ids: Ids) -> None:
        if self._result is not None:
            self._result.extend(ids)
        elif self._tasks is not None and ids:
            self._require(bool(self._tasks), f"text stands between {Tag.SPAWN} and {Tag.TASK}")
            self._tasks[-1].extend(ids)

    def _read_tag(self, tag: Tag) -> Next:
        in_body = self._tasks is None and self._result is None
        if tag is Tag.SPAWN and in_body:
            if tag in self.past_limits():
                raise Violation(Status.TOO_DEEP, f"{tag} is nested too deep")
            self._tasks = []
        elif tag is Tag.TASK and self._tasks is not None:
            if tag in self.past_limits():
                raise Violation(Status.TOO_WIDE, f"a fork has over {self._max_width} tasks")
            self._tasks.append([])
        elif tag is Tag.END_SPAWN and self._tasks:
            self.children = [self._child(task) for task in self._tasks]
            self._tasks = None
            return Next.FORK
        elif tag is Tag.RETURN and in_body and self._depth > 0:
            self._result = []
        elif tag is Tag.END_THREAD and self._tasks is None and self._depth > 0:
            return Next.END
        else:
            raise Violation(Status.MALFORMED, f"{tag} is out of place")
        return Next.MORE

    def _child(self, task: Sequence[int]) -> Draft:
        ids = self._vocabulary.ids
        header = (ids[Tag.THREAD], *task, ids[Tag.END_TASK])
        return Draft(self._vocabulary, self._max_width, self._depth + 1, header)

    @staticmethod
    def _require(condition: bool, otherwise: str) -> None:
        if not condition:
            raise Violation(Status.MALFORMED, otherwise)
