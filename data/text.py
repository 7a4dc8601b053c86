r"""The text form of a trace, for files and display.

    Two sums.<spawn><task>add A<task>add B</spawn><thread>3+4=7<return>7</thread>
    <thread>5+1=6<return>6</thread>7+6=13. \boxed{13}

Headers, joins and the end token are derived, so they are not written. White space before a
`<thread>` is ignored. A literal tag gains a backslash after its bracket: `<\spawn>`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from forkwise.configs.errors import UserError
from forkwise.data.grammar import Draft, Next, Violation
from forkwise.data.trace import Fork, Span, Tag, Thread
from forkwise.data.vocabulary import Vocabulary

MAX_CHARACTERS = 1_000_000
MAX_WIDTH = 256

_NAMES = "|".join(tag[1:] for tag in Tag)
_TAG = re.compile(f"<(?:{_NAMES})")
_TO_ESCAPE = re.compile(rf"<(?=\\*(?:{_NAMES}))")
_ESCAPED = re.compile(rf"<\\(?=\\*(?:{_NAMES}))")

_Pieces = Iterator[tuple[str, Tag | None]]


@dataclass(frozen=True)
class Branch:
    """One child of a spawn, in plain text. With no result, the child gives up."""

    task: str
    work: str
    result: str | None


def escape(text: str) -> str:
    """Plain text as it is written in a trace."""
    return _TO_ESCAPE.sub(r"<\\", text)


def spawn(branches: Sequence[Branch]) -> str:
    """The text form of a spawn block and its threads."""
    tasks = "".join(Tag.TASK + escape(branch.task) for branch in branches)
    threads = "".join(
        Tag.THREAD
        + escape(branch.work)
        + ("" if branch.result is None else Tag.RETURN + escape(branch.result))
        + Tag.END_THREAD
        for branch in branches
    )
    return Tag.SPAWN + tasks + Tag.END_SPAWN + threads


def parse(text: str, vocabulary: Vocabulary, max_width: int = MAX_WIDTH) -> Thread:
    """The tree of a complete response, as the scheduler would have built it."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"the trace is longer than {MAX_CHARACTERS:,} characters")
    root = Draft(vocabulary, max_width)
    try:
        _read_thread(root, _pieces(text), vocabulary)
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
            text += [piece if tag else escape(piece) for piece, tag in _decode(part, vocabulary)]
    return "".join(text)


def conclusion(thread: Thread, vocabulary: Vocabulary) -> str:
    """The plain text after a thread's last join. The answer is read from here alone."""
    if not thread.parts or isinstance(last := thread.parts[-1], Fork):
        return ""
    return "".join(piece for piece, tag in _decode(last, vocabulary) if not tag)


def _decode(span: Span, vocabulary: Vocabulary) -> _Pieces:
    ids = [token for token in span.ids if token not in vocabulary.ends]
    for tag, run in groupby(ids, vocabulary.tags.get):
        tokens = list(run)
        yield (tag * len(tokens) if tag else vocabulary.decode(tokens)), tag


def _pieces(text: str) -> _Pieces:
    """Each stretch of plain text with the tag after it. The last has none."""
    start = 0
    for match in _TAG.finditer(text):
        yield _ESCAPED.sub("<", text[start : match.start()]), Tag(match[0])
        start = match.end()
    yield _ESCAPED.sub("<", text[start:]), None


def _read_thread(draft: Draft, pieces: _Pieces, vocabulary: Vocabulary) -> None:
    for plain, tag in pieces:
        last = vocabulary.ids[tag] if tag else vocabulary.end
        needs = draft.extend((*vocabulary.encode(plain), last))
        if needs is Next.END:
            return
        if needs is Next.FORK:
            for child in draft.children:
                gap, opening = next(pieces)
                if gap.strip() or opening is not Tag.THREAD:
                    raise UserError(f"bad trace: each {Tag.TASK} needs a {Tag.THREAD} of its own")
                _read_thread(child, pieces, vocabulary)
            draft.join()
