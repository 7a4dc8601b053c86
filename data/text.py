r"""The text form of a trace, for files and display.

    Two sums.<spawn><task>add A<task>add B</spawn><thread>3+4=7<return>7</thread>
    <thread>5+1=6<return>6</thread>7+6=13. \boxed{13}

Headers, joins and the end token are derived, so they are not written. White space before a
`<thread>` is ignored. The text names the winner of a race: its siblings give up or are cancelled.
Length does not, since that would depend on the tokenizer and on the number of workers.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from forkwise.configs.schema import MAX_DEPTH, MAX_WIDTH, Threads
from forkwise.data.grammar import Next, ThreadBuilder, Violation
from forkwise.data.markup import CANCELLED, MARK, escape, unescape
from forkwise.data.trace import End, Fork, Ids, Span, Tag, Thread
from forkwise.data.vocabulary import Vocabulary
from forkwise.errors import UserError

MAX_CHARACTERS = 1_000_000
MAX_THREADS = 1024
_OPENING_TOKENS = 16  # enough to spell a think tag and the white space after it

ANY_SHAPE = Threads(max_width=MAX_WIDTH, max_depth=MAX_DEPTH)

# A streamed text may end in half of a character, or in the start of a tag to escape.
_UNSETTLED = re.compile(r"(?:<\\*/?[a-z]{0,9}|\ufffd{1,4})\Z")

_Pieces = Iterator[tuple[str, str | None]]


def parse(text: str, vocabulary: Vocabulary, rules: Threads = ANY_SHAPE) -> Thread:
    """Parse the text of a complete response into the tree that the scheduler would have built."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the trace is longer than {MAX_CHARACTERS:,} characters")
    if text.count(Tag.TASK) > MAX_THREADS:
        raise UserError(f"the trace has more than {MAX_THREADS:,} threads")
    root = ThreadBuilder(vocabulary, rules)
    try:
        _read_thread(root, _pieces(text), vocabulary)
        if root.end is End.CANCELLED:
            raise Violation(f"{CANCELLED} stands outside any thread")
    except Violation as violation:
        raise UserError(f"bad trace: {violation}") from None
    return root.thread()


def render(thread: Thread, vocabulary: Vocabulary) -> str:
    """The text form of a thread, complete or not."""
    text = []
    for part in thread.parts:
        if isinstance(part, Fork):
            text += [Tag.THREAD + render(child, vocabulary) for child in part.children]
        elif part.sampled:
            text += _spelled(part, vocabulary)
    if thread.end is End.CANCELLED:
        if text[-1:] == [Tag.END_THREAD]:  # it finished in the winner's step, and lost the tie
            text.pop()
        text.append(CANCELLED)
    return "".join(text)


def render_span(span: Span, vocabulary: Vocabulary) -> str:
    return "".join(_spelled(span, vocabulary))


def render_settled(thread: Thread, vocabulary: Vocabulary) -> str:
    """The prefix of an unfinished thread's text form that later tokens can no longer change."""
    return _UNSETTLED.sub("", render(_up_to_first_open(thread), vocabulary))


def _up_to_first_open(thread: Thread) -> Thread:
    if thread.end or not thread.parts or not isinstance(fork := thread.parts[-1], Fork):
        return thread
    ended = tuple(takewhile(lambda child: child.end, fork.children))
    children = (*ended, *map(_up_to_first_open, fork.children[len(ended) :][:1]))
    return Thread((*thread.parts[:-1], replace(fork, children=children)))


def conclusion(thread: Thread, vocabulary: Vocabulary, prompt: Ids = ()) -> str:
    """The plain text after a thread's last join and its thinking. Answers are read from here alone.

    It is empty if the thinking never ends, whether the thread or the `prompt` opened it. Where the
    response ends at a join, it is the results of that join, one on each line.
    """
    if not thread.parts or isinstance(thread.parts[-1], Fork):
        return ""
    texts = [
        "".join(piece for piece, tag in _decode(part, vocabulary) if not tag)
        for part in thread.parts
        if isinstance(part, Span) and part.sampled
    ]
    opening, closing = vocabulary.thinking_marks
    opened = opens_thinking(prompt, vocabulary, opening)
    if opening in "".join([opening * opened, *texts]).rpartition(closing)[2]:
        return ""
    last = texts[-1] if thread.parts[-1].sampled else ""
    if not last.strip() and (results := _final_results(thread, vocabulary)):
        return "\n".join(results)
    return last.rpartition(closing)[2].lstrip() if closing in last else last


def _final_results(thread: Thread, vocabulary: Vocabulary) -> list[str]:
    """The results of a finished response's last join, or none if a joined child gave up."""
    match thread.parts:
        case (*_, Fork() as fork, Span(), Span(ids=(*_, end))) if end in vocabulary.ends:
            joined = [fork.children[index] for index in fork.joined()]
            if all(child.end is End.RETURNED for child in joined):
                return [_result(child, vocabulary) for child in joined]
    return []


def _result(child: Thread, vocabulary: Vocabulary) -> str:
    last = child.parts[-1]
    assert isinstance(last, Span)
    return vocabulary.decode(last.ids[last.ids.index(vocabulary.ids[Tag.RETURN]) + 1 : -1])


def opens_thinking(prompt: Ids, vocabulary: Vocabulary, opening: str) -> bool:
    """Whether a prompt ends in this opening of a think block, as some chat templates have it."""
    return vocabulary.decode(prompt[-_OPENING_TOKENS:]).rstrip().endswith(opening)


def _spelled(span: Span, vocabulary: Vocabulary) -> list[str]:
    return [piece if tag else escape(piece) for piece, tag in _decode(span, vocabulary)]


def _decode(span: Span, vocabulary: Vocabulary) -> _Pieces:
    ids = [token for token in span.ids if token not in vocabulary.ends]
    for tag, run in groupby(ids, vocabulary.tags.get):
        tokens = list(run)
        yield (tag * len(tokens) if tag else vocabulary.decode(tokens)), tag


def _pieces(text: str) -> _Pieces:
    """Split a trace into stretches of plain text, each with the tag after it, or None if last."""
    start = 0
    for match in MARK.finditer(text):
        yield unescape(text[start : match.start()]), match[0]
        start = match.end()
    yield unescape(text[start:]), None


def _read_thread(builder: ThreadBuilder, pieces: _Pieces, vocabulary: Vocabulary) -> None:
    for plain, mark in pieces:
        if builder.children:
            if mark == CANCELLED and not plain:  # cancelled while it waited for its children
                builder.cancel()
                return
            if not builder.winner() and any(
                child.end is End.CANCELLED for child in builder.children
            ):
                raise Violation("a thread is cancelled, but no race above it has been won")
            builder.join()
        if mark == CANCELLED:
            builder.extend(vocabulary.encode(plain))
            builder.cancel()
            return
        last = vocabulary.ids[Tag(mark)] if mark else vocabulary.end
        needs = builder.extend((*vocabulary.encode(plain), last))
        if needs is Next.END:
            return
        if needs is Next.FORK:
            _read_children(builder, pieces, vocabulary)


def _read_children(parent: ThreadBuilder, pieces: _Pieces, vocabulary: Vocabulary) -> None:
    for child in parent.children:
        gap, opening = next(pieces)
        if gap.strip() or opening != Tag.THREAD:
            raise Violation(f"each {Tag.TASK} needs a {Tag.THREAD} of its own")
        _read_thread(child, pieces, vocabulary)
    if parent.winner() and sum(child.end is End.RETURNED for child in parent.children) > 1:
        raise Violation(f"a race has one winner: end the other threads in {CANCELLED}")
