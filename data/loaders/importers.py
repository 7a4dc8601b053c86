"""The traces of ThreadWeaver, Multiverse, Parallel-R1 and NPR, rewritten in our text form.

Only their tags, their number labels and the white space around both are left out. None of them
marks a result, so no thread returns one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forkwise.configs.schema import MAX_DEPTH, MAX_WIDTH
from forkwise.data.markup import MARK, Branch, escape, spawn
from forkwise.data.text import MAX_CHARACTERS, MAX_THREADS, parse
from forkwise.data.vocabulary import Stretches
from forkwise.errors import UserError


class TraceImportError(Exception):
    """Why a trace cannot be imported. The message completes "dropped 3 ..." and quotes no text."""


@dataclass(frozen=True)
class _Format:
    # A lone <Path>, <Thread> or <step> is no sign: ordinary responses and code hold those.
    signs: tuple[str, ...]
    block: str | None  # encloses a fork; with none, the outlines open it
    outlines: str
    outline: str
    thread: str
    summaries: tuple[str, ...]

    def tags(self) -> re.Pattern[str]:
        names = (self.block, self.outlines, self.outline, self.thread, *self.summaries)
        return re.compile(f"<(/?(?:{'|'.join(filter(None, names))}))>")


_THREADWEAVER = _Format(
    ("<Outlines>", "</Thread>"), "Parallel", "Outlines", "Outline", "Thread", ("Conclusion",)
)
# Parallel-R1 writes the same with no outlines, and calls its conclusion a summary.
_MULTIVERSE = _Format(
    ("<Parallel>", "</Path>"), "Parallel", "Goal", "Outline", "Path", ("Conclusion", "Summary")
)
_NPR = _Format(("<guideline>", "</guideline>"), None, "guideline", "plan", "step", ("takeaway",))

_OUR_FORK = re.compile(r"<(?:spawn|race)>\s*<task>")
_LABEL = re.compile(r"(?:\d+\.)*(\d+)(?::(?!\d)|\.(?=\s))\s*")


def import_trace(response: str, *, plain: bool = True) -> str:
    """Convert a response in any known format to our text form, or raise `TraceImportError`.

    A response in no such format is `plain` text, or else is taken to be in the text form.
    """
    formats = (_THREADWEAVER, _MULTIVERSE, _NPR)
    found = next((f for f in formats if any(sign in response for sign in f.signs)), None)
    # A fork of ours that does not parse must be refused as such, and not pass for plain text.
    if (not found and (not plain or _OUR_FORK.search(response))) or _is_ours(response):
        return response
    _check_length(response)
    text = _Importer(response, found).thread(depth=0) if found else escape(response)
    _check_length(text)
    return text


def without_instruction(prompt: str) -> str:
    """Strip Parallel-R1's request for its own tags from a prompt, since our traces use others."""
    instruction, _, problem = prompt.partition("\nProblem:")
    return problem.strip() if "<Parallel>" in instruction and problem.strip() else prompt


class _Importer:
    """Converts a trace in one pass over its tags, recursing once per level of threads."""

    def __init__(self, response: str, form: _Format) -> None:
        self._form = form
        pieces = form.tags().split(response)
        self._texts = (piece.strip() for piece in pieces[::2])
        self._tags = iter(pieces[1::2])
        self._threads = 0
        self._text = self._tag = ""
        self._advance()

    def thread(self, depth: int) -> str:
        """Read up to the tag that closes this thread, or for the root up to the end."""
        form, written = self._form, []
        opened = [form.thread] if depth else []
        lines = [self._text]
        while tag := self._tag:
            if tag == (form.block or form.outlines):
                if form.block:
                    opened.append(tag)
                    lines.append(self._advance())
                preamble, tasks = self._outlines()
                written += [escape(_lines(*lines, *preamble)), self._fork(tasks, depth + 1)]
                lines = [self._text]
                continue
            if tag in form.summaries:
                opened.append(tag)
            elif not opened:
                raise TraceImportError(f"with a stray <{tag}>")
            elif tag != f"/{opened[-1]}" or opened.pop() == form.thread:
                break
            lines.append(self._advance())
        if opened:
            raise self._unexpected(opened)
        return "".join(written) + escape(_lines(*lines))

    def _outlines(self) -> tuple[list[str], list[str]]:
        """Read a fork's outlines, and return the text before the first one and their tasks."""
        form = self._form
        if self._tag != form.outlines:
            self._text = ""  # the parent has it
            return [], []
        preamble = self._advance()
        tasks = []
        while self._tag == form.outline:
            task = self._advance()
            # ThreadWeaver's own examples leave outlines unclosed.
            tasks.append(_lines(task, self._advance()) if self._tag == f"/{form.outline}" else task)
        if self._tag != f"/{form.outlines}":
            raise self._unexpected([form.outlines])
        self._advance()
        return [preamble], tasks

    def _fork(self, tasks: Sequence[str], depth: int) -> str:
        if depth > MAX_DEPTH:
            raise TraceImportError(f"with forks nested over {MAX_DEPTH} deep")
        leads = []  # text before a thread's tag, such as "Second,"
        works: list[str] = []
        while self._tag == self._form.thread:
            self._threads += 1
            if self._threads > MAX_THREADS:
                raise TraceImportError(f"with over {MAX_THREADS:,} threads")
            if len(works) == MAX_WIDTH:
                raise TraceImportError(f"with a fork of over {MAX_WIDTH} threads")
            leads.append(escape(self._text))
            self._advance()
            works.append(self.thread(depth))
            self._advance()
        if not works:
            raise TraceImportError("with a fork of no threads")
        if tasks and len(tasks) != len(works):
            raise TraceImportError("with unequal numbers of outlines and threads")
        parts = zip(_unlabelled(tasks) or [""] * len(works), leads, _unlabelled(works), strict=True)
        return spawn([Branch(t, _lines(lead, work), None, nested=True) for t, lead, work in parts])

    def _advance(self) -> str:
        """Move past the current tag, to the text before the next. At the end the tag is empty."""
        self._text = next(self._texts)
        self._tag = next(self._tags, "")
        return self._text

    def _unexpected(self, opened: Sequence[str]) -> TraceImportError:
        if self._tag.startswith("/") and self._tag[1:] not in (*opened, self._form.block):
            return TraceImportError(f"with a stray <{self._tag}>")
        return TraceImportError(f"with an unclosed <{opened[-1]}>")


def _is_ours(response: str) -> bool:
    if not MARK.search(response):
        return False
    try:
        parse(response, Stretches())
    except UserError:
        return False
    return True


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise TraceImportError(f"with over {MAX_CHARACTERS:,} characters")


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _unlabelled(siblings: Sequence[str]) -> Sequence[str]:
    """Strip number labels, if all siblings count up from 1. Otherwise a number may be content."""
    texts = []
    for number, text in enumerate(siblings, 1):
        label = _LABEL.match(text)
        if not label or label[1] != str(number):
            return siblings
        texts.append(text[label.end() :])
    return texts
