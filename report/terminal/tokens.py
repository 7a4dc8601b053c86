"""A trace as training sees it: its tokens, which of them carry loss, and what each can see."""

from collections.abc import Iterator

from rich.table import Table

from forkwise.data.packing import pack
from forkwise.data.response import Row
from forkwise.data.trace import Fork, Span, Thread, Trace
from forkwise.data.vocabulary import Vocabulary
from forkwise.report.terminal.table import table


def token_spans(trace: Trace, vocabulary: Vocabulary) -> list[Row]:
    """List the prompt and every span in reading order. `sees` holds indices into this list."""
    segments = list(pack(trace).segments.values())
    numbers = {segment: number for number, segment in enumerate(segments)}
    spans = [("prompt", Span(trace.prompt, sampled=False)), *_by_thread(trace.root, ())]
    return [
        {
            "thread": thread,
            "position": segment.position,
            "ids": list(span.ids),
            "tokens": [vocabulary.decode([token]) for token in span.ids],
            "loss": span.sampled,
            "sees": sorted(numbers[seen] for seen in segment.sees),
        }
        for (thread, span), segment in zip(spans, segments, strict=True)
    ]


def token_table(spans: list[Row]) -> Table:
    rows = [
        [
            *map(str, (number, span["thread"], span["position"], "yes" if span["loss"] else "no")),
            " ".join(map(str, span["sees"])),
            "│".join(token.replace("\n", "\\n") for token in span["tokens"]),
        ]
        for number, span in enumerate(spans)
    ]
    return table(["span", "thread", "at", "loss", "sees", "tokens"], rows, "left")


def _by_thread(thread: Thread, path: tuple[int, ...]) -> Iterator[tuple[str, Span]]:
    children = 0
    for part in thread.parts:
        if isinstance(part, Fork):
            for child in part.children:
                yield from _by_thread(child, (*path, children := children + 1))
        else:
            yield ".".join(map(str, path)) or "main", part
