"""A model's finished response to one prompt, with its metrics and its JSON form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from forkwise.configs.schema import Latency, Threads
from forkwise.data.latency import latency
from forkwise.data.packing import pack
from forkwise.data.problems import Turn, history_fields, stored_turns
from forkwise.data.text import conclusion, render, render_span
from forkwise.data.trace import (
    End,
    Fork,
    Span,
    Status,
    Thread,
    Trace,
    critical_path,
    depth,
    total_tokens,
    widths,
)
from forkwise.data.vocabulary import Vocabulary

Row = dict[str, Any]
Prompt = str | Sequence[Turn]  # a question, or a conversation that ends in one


@dataclass(frozen=True)
class Response:
    question: str
    text: str  # the whole trace in its text form
    conclusion: str  # the plain text after the last join
    status: Status
    critical_path: int
    latency: float
    total_tokens: int
    peak_context: int  # the longest context of any thread, including the prompt
    widths: list[int]
    depth: int
    trace: Trace = field(repr=False)  # with every token's id
    tree: list[Row] = field(repr=False)  # the trace as JSON, with each span's text
    seconds: float = field(default=0.0, compare=False)
    history: tuple[Turn, ...] = ()  # the turns before the question

    def to_json(self) -> Row:
        """Return the response as JSON, less its timing, so the same samples give the same file."""
        values = {name: getattr(self, name) for name in _STORED}
        return history_fields(self.history) | values | {"ids": self.tree}

    @classmethod
    def from_json(cls, row: Row, rules: Threads) -> Self:
        """Read the stored form, whose trace has no prompt tokens and no logprobs."""
        status, tree = Status(row["status"]), row["ids"]
        values: Row = {name: row[name] for name in _STORED} | {"status": status}
        trace = Trace((), thread_of(tree, rules), status)
        return cls(**values, trace=trace, tree=tree, history=stored_turns(row)[:-1])


_NOT_COPIED = ("trace", "tree", "seconds", "history")
_STORED = [f.name for f in fields(Response) if f.name not in _NOT_COPIED]


def turns_of(prompt: Prompt) -> Sequence[Turn]:
    return [("user", prompt)] if isinstance(prompt, str) else prompt


def build_response(
    prompt: Prompt, trace: Trace, vocabulary: Vocabulary, hardware: Latency, seconds: float = 0.0
) -> Response:
    """Decode and measure a finished trace, to make the `Response` to its prompt."""
    *history, (_, question) = turns_of(prompt)
    return Response(
        question=question,
        history=tuple(history),
        text=render(trace.root, vocabulary),
        conclusion=conclusion(trace.root, vocabulary, trace.prompt),
        status=trace.status,
        critical_path=critical_path(trace.root),
        latency=latency(trace.root, hardware),
        total_tokens=total_tokens(trace.root),
        peak_context=pack(trace).extent(),
        widths=widths(trace.root),
        depth=depth(trace.root),
        trace=trace,
        tree=stored_tree(trace.root, vocabulary),
        seconds=seconds,
    )


def stored_tree(thread: Thread, vocabulary: Vocabulary) -> list[Row]:
    """A thread as JSON, with its sampled ids: text alone would not give the same ids back."""

    def stored(part: Span | Fork) -> Row:
        if isinstance(part, Fork):
            children = [stored_tree(child, vocabulary) for child in part.children]
            ends = [child.end for child in part.children]
            return {"race" if part.race else "spawn": children, "ends": ends}
        if part.sampled:
            return {"sampled": list(part.ids), "text": render_span(part, vocabulary)}
        return {"inserted": list(part.ids)}

    return list(map(stored, thread.parts))


def children_of(fork: Row) -> list[tuple[list[Row], End | None]]:
    """The stored tree of each child of a stored fork, with how that child ended."""
    ends = (End(end) if end else None for end in fork["ends"])
    return list(zip(fork.get("race") or fork["spawn"], ends, strict=True))


def thread_of(tree: list[Row], rules: Threads, end: End | None = None) -> Thread:
    """Rebuild a thread from the JSON that `stored_tree` made of it."""

    def part_of(stored: Row) -> Span | Fork:
        if "ends" not in stored:
            return Span(tuple(stored.get("sampled") or stored["inserted"]), "sampled" in stored)
        children = tuple(thread_of(child, rules, end) for child, end in children_of(stored))
        return Fork(children, "race" in stored, rules.context, rules.join)

    return Thread(tuple(map(part_of, tree)), end)
