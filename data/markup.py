r"""Writing the text form of a trace, for tasks and importers. `text.py` reads it.

A literal tag gains a backslash after its bracket: `<\spawn>`.
"""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from forkwise.data.trace import Tag

# Ends the text of a cancelled child. No model reads or writes it, so it is no token.
CANCELLED = "<cancelled>"

_NAMES = "|".join(mark[1:] for mark in [*Tag, CANCELLED])
MARK = re.compile(f"<(?:{_NAMES})")
_TO_ESCAPE = re.compile(rf"<(?=\\*(?:{_NAMES}))")
_ESCAPED = re.compile(rf"<\\(?=\\*(?:{_NAMES}))")


@dataclass(frozen=True)
class Branch:
    """One child of a fork, in plain text. With no result, the child gives up."""

    task: str
    work: str
    result: str | None
    _: KW_ONLY
    nested: bool = False  # `work` is in the text form already, and so may hold forks
    cancelled: bool = False  # it lost a race, and stopped where its text does


def escape(text: str) -> str:
    """Escape any literal tags in plain text, so that it can be written into a trace."""
    return _TO_ESCAPE.sub(r"<\\", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub("<", text)


def spawn(branches: Sequence[Branch]) -> str:
    """The text form of a fork that waits for all its threads."""
    return _fork(Tag.SPAWN, branches, Tag.END_SPAWN)


def race(branches: Sequence[Branch]) -> str:
    """The text form of a race. At most one branch returns a result without being cancelled."""
    return _fork(Tag.RACE, branches, Tag.END_RACE)


def _fork(opening: Tag, branches: Sequence[Branch], closing: Tag) -> str:
    tasks = "".join(Tag.TASK + escape(branch.task) for branch in branches)
    threads = "".join(
        Tag.THREAD
        + (branch.work if branch.nested else escape(branch.work))
        + ("" if branch.result is None else Tag.RETURN + escape(branch.result))
        + (CANCELLED if branch.cancelled else Tag.END_THREAD)
        for branch in branches
    )
    return opening + tasks + closing + threads
