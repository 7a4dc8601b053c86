"""Reading a trace as a chat reply: its thinking, its content, and where a stop string ends it.

Only the root thread's own text can close the thinking or hold a stop string. A fork, from its
block to the end of its last thread, is passed on whole as a part of whichever it stands in.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forkwise.data.answers.reply import THINK_MARKS
from forkwise.data.markup import MARK, unescape
from forkwise.data.text import opens_thinking, render, render_settled, render_span
from forkwise.data.trace import Ids, Span, Thread
from forkwise.data.vocabulary import ModelVocabulary


@dataclass(frozen=True)
class Stop:
    root: Thread  # up to the token that completed the stop string
    dropped: str  # the plain text of those tokens from the stop string on


@dataclass(frozen=True)
class Reply:
    reasoning: str = ""
    content: str = ""
    stop: Stop | None = None


class _Stretch(NamedTuple):
    """Where the root thread's own text in one of its parts lies in the trace's text."""

    part: int
    start: int
    end: int


class ReplyReader:
    """Reads the replies to one prompt. Each text of an unfinished one is a prefix of the last."""

    def __init__(self, vocabulary: ModelVocabulary, prompt: Ids, stops: Sequence[str]) -> None:
        self._vocabulary, self._stops = vocabulary, stops
        self._marks = [vocabulary.thinking_marks, *THINK_MARKS]
        opened = (marks for marks in self._marks if opens_thinking(prompt, vocabulary, marks[0]))
        self._opened = next(opened, None)
        # gpt-oss ends its message of thinking, and begins another, before the closing mark.
        lead, found, _ = vocabulary.reply_format().after_thinking.partition(self._marks[0][1])
        self._lead = lead.lstrip() if found else ""

    def read(self, root: Thread, *, finished: bool) -> Reply:
        """Read a trace. Of an unfinished one, leave out what later tokens could still change."""
        text, own = self._render(root, finished)
        reasoning, start = self._thinking(text, own, finished)
        if start is None:
            return Reply(reasoning)
        own = [stretch for stretch in own if stretch.end > start]
        for stretch in own:
            if match := self._first_stop(text, max(stretch.start, start), stretch.end):
                stop = self._cut(root, stretch, text, *match)
                return Reply(reasoning, text[start : match[0]], stop)
        in_own_text = not finished and own and own[-1].end == len(text)
        held = _partial(text[max(own[-1].start, start) :], self._stops) if in_own_text else 0
        return Reply(reasoning, text[start : len(text) - held])

    def _render(self, root: Thread, finished: bool) -> tuple[str, list[_Stretch]]:
        text, own = "", []
        for index, part in enumerate(root.parts):
            is_open = not finished and index == len(root.parts) - 1
            piece = (render_settled if is_open else render)(Thread((part,)), self._vocabulary)
            if isinstance(part, Span) and part.sampled:
                length = block.start() if (block := MARK.search(piece)) else len(piece)
                own.append(_Stretch(index, len(text), len(text) + length))
            text += piece
        return text, own

    def _thinking(self, text: str, own: list[_Stretch], finished: bool) -> tuple[str, int | None]:
        """Return the thinking that opens a text, and where the content starts, if it has."""
        begun = text.lstrip()
        marks = self._opened or next((m for m in self._marks if begun.startswith(m)), None)
        possible = marks or [mark for pair in self._marks for mark in pair]
        if not finished and any(mark.startswith(begun) for mark in possible):
            return "", None
        if not marks:
            return "", 0
        opening, closing = marks
        start = len(text) - len(begun.removeprefix(opening))
        for stretch in own:
            if (end := text.find(closing, max(stretch.start, start), stretch.end)) >= 0:
                content = text[end + len(closing) :].lstrip()
                return text[start:end].removesuffix(self._lead).strip(), len(text) - len(content)
        held = 0 if finished else _partial(text[start:], [self._lead + closing, closing])
        return text[start : len(text) - held].strip(), None

    def _first_stop(self, text: str, start: int, end: int) -> tuple[int, int] | None:
        """Find the stop string that ends first, past the white space that may follow a join."""
        words = end - len(text[start:end].lstrip())
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(start, words + 1 - len(stop)), end)) >= 0
        ]
        return (min(found)[1], min(found)[0]) if found else None

    def _cut(self, root: Thread, stretch: _Stretch, text: str, start: int, end: int) -> Stop:
        """Drop the tokens after a stop string, so that it does not matter when it was noticed."""
        span = root.parts[stretch.part]
        assert isinstance(span, Span)

        def spelled(count: int) -> str:
            return render_span(Span(span.ids[:count], sampled=True), self._vocabulary)

        wanted = text[stretch.start : end]
        count = bisect_left(range(len(span.ids)), True, key=lambda n: spelled(n).startswith(wanted))
        kept = Span(span.ids[:count], sampled=True, logprobs=span.logprobs[:count])
        dropped = unescape(spelled(count)[start - stretch.start :])
        return Stop(Thread((*root.parts[: stretch.part], kept)), dropped)


def _partial(text: str, marks: Iterable[str]) -> int:
    """Measure the longest end of a text that is the beginning of one of the marks."""
    lengths = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
    return max(lengths, default=0)
