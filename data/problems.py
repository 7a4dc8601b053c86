"""A problem, which tasks draw and files hold."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    solution: str = ""  # worked steps in plain text, if known
    text: str = ""  # a complete response in the text form of a trace, if known
    _: KW_ONLY
    difficulty: str = field(default="", compare=False)  # a label that evaluations group by
    source: str = field(default="", compare=False)  # the file and line, if any
    fault: str = ""  # why the row's trace could not be imported, if it could not

    def place(self) -> str:
        """For messages."""
        return self.source or f"the problem {self.question[:60]!r}"


# A task's own way to read a row. It returns None where the standard columns apply.
Reader = Callable[[Mapping[str, Any]], Problem | None]
