"""The rules for writing a thread. The parser and the scheduler both build trees through them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from forkwise.configs.schema import Threads
from forkwise.data.trace import End, Fork, Ids, Span, Status, Tag, Thread
from forkwise.data.vocabulary import Vocabulary

_CLOSING = {Tag.SPAWN: Tag.END_SPAWN, Tag.RACE: Tag.END_RACE}


class Next(Enum):
    """What a thread needs after its latest token."""

    MORE = auto()
    FORK = auto()
    END = auto()


class Violation(Exception):
    """A token that breaks the grammar or a limit."""

    def __init__(self, message: str, status: Status = Status.MALFORMED) -> None:
        super().__init__(message)
        self.status = status


class ThreadBuilder:
    """Builds one thread from sampled tokens, and enforces the grammar and the limits on forks."""

    def __init__(
        self, vocabulary: Vocabulary, rules: Threads, depth: int = 0, header: Ids = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
        self._depth = depth
        self._parts: list[Span | Fork] = []
        self._opening = Tag.SPAWN  # of the latest block
        self._tasks: list[list[int]] | None = None  # of the open block
        self._result: list[int] | None = None  # the tokens since <return>
        self.children: list[ThreadBuilder] = []  # between a fork and its join
        self.inserted = header  # tokens to prefill before the model samples again
        self.end: End | None = None

    def past_limits(self) -> list[Tag]:
        """The tags that would now take the thread past a limit of depth or width."""
        if self._tasks is None:
            return list(_CLOSING) if self._depth >= self._rules.max_depth else []
        return [Tag.TASK] if len(self._tasks) >= self._rules.max_width else []

    def open_tasks(self) -> int | None:
        """The number of tasks in the block that is being written, or None outside a block."""
        return None if self._tasks is None else len(self._tasks)

    def extend(self, ids: Ids, logprobs: Sequence[float] = ()) -> Next:
        """Add sampled tokens, of which only the last may be a tag or an end token.

        The tokens are kept even when they raise a `Violation`: RL learns from them.
        """
        if not ids:
            return Next.MORE
        self._append_span(Span(ids, sampled=True, logprobs=tuple(logprobs)))
        tag = self._vocabulary.tags.get(ids[-1])
        ended = ids[-1] in self._vocabulary.ends
        self._read_text(ids[:-1] if tag or ended else ids)
        if ended:
            if self._depth > 0:
                raise Violation("the response ends inside a thread")
            if self._tasks is not None:
                raise Violation(f"the response ends inside a {self._opening} block")
            return Next.END
        return self._read_tag(tag) if tag else Next.MORE

    def races(self) -> bool:
        """Whether the thread's latest fork is a race."""
        return self._opening is Tag.RACE

    def winner(self) -> ThreadBuilder | None:
        """The child that won the open race, if any. Of several that return at once, the first."""
        returned = (child for child in self.children if child.end is End.RETURNED)
        return next(returned, None) if self.races() else None

    def join(self) -> list[int]:
        """Close the fork, cancelling the losers of a race. Returns the children that are joined."""
        if winner := self.winner():
            for child in self.children:
                if child is not winner and child.end is not End.GAVE_UP:
                    child.cancel()
        ids, fork = self._vocabulary.ids, self._fork()
        body = [token for index in fork.joined() for token in self.children[index]._join_tokens()]
        self._parts.append(fork)
        self.children = []
        self.inserted = (ids[Tag.JOIN], *body, ids[Tag.END_JOIN])
        return fork.joined()

    def cancel(self) -> None:
        """Stop this thread, and those of its descendants that have not ended."""
        self.end = End.CANCELLED
        winner = self.winner()  # an inner race may have been won in this very step
        for child in self.children:
            if child.end is None or (winner and child is not winner and child.end is End.RETURNED):
                child.cancel()

    def thread(self) -> Thread:
        """A snapshot of all that has been written so far, as an immutable tree."""
        parts = (*self._parts, self._fork()) if self.children else tuple(self._parts)
        return Thread(parts, self.end)

    def _fork(self) -> Fork:
        children = tuple(child.thread() for child in self.children)
        return Fork(children, self.races(), self._rules.context, self._rules.join)

    def _join_tokens(self) -> Sequence[int]:
        """The tokens of this thread that its parent reads in the join."""
        if self._rules.join == "results":
            return (self._vocabulary.ids[Tag.RESULT], *(self._result or ()))
        if self._rules.join == "full":
            return [token for part in self._parts if isinstance(part, Span) for token in part.ids]
        return ()

    def _append_span(self, span: Span) -> None:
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
            if not self._tasks:
                raise Violation(f"text stands between {self._opening} and {Tag.TASK}")
            self._tasks[-1].extend(ids)

    def _read_tag(self, tag: Tag) -> Next:
        in_body = self._tasks is None and self._result is None
        if tag in _CLOSING and in_body:
            if tag in self.past_limits():
                raise Violation(f"forks nest over {self._rules.max_depth} deep", Status.TOO_DEEP)
            self._opening, self._tasks = tag, []
        elif tag is Tag.TASK and self._tasks is not None:
            if tag in self.past_limits():
                raise Violation(f"a fork has over {self._rules.max_width} tasks", Status.TOO_WIDE)
            self._tasks.append([])
        elif tag is _CLOSING[self._opening] and self._tasks:
            self.children = [self._child(*entry) for entry in enumerate(self._tasks, 1)]
            self._tasks = None
            return Next.FORK
        elif tag is Tag.RETURN and in_body and self._depth > 0:
            self._result = []
        elif tag is Tag.END_THREAD and self._tasks is None and self._depth > 0:
            self.end = End.GAVE_UP if self._result is None else End.RETURNED
            return Next.END
        else:
            raise Violation(f"{tag} is out of place")
        return Next.MORE

    def _child(self, number: int, task: Sequence[int]) -> ThreadBuilder:
        ids = self._vocabulary.ids
        # An empty task becomes the child's number, or greedy siblings would all write the same.
        task = task or self._vocabulary.encode(str(number))
        header = (ids[Tag.THREAD], *task, ids[Tag.END_TASK])
        return ThreadBuilder(self._vocabulary, self._rules, self._depth + 1, header)
