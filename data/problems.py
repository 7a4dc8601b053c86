"""The `Problem` record, which tasks generate and files hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

Turn = tuple[str, str]  # a role (system, user or assistant), and what it says


@dataclass(frozen=True)
class Problem:
    """A conversation that ends in a question, with what is known of the right response."""

    question: str  # the last user turn, with any choices spelled out in it
    answer: str  # the gold; empty in a row that only SFT can use
    solution: str = ""  # worked steps in plain text, if known
    text: str = ""  # a complete response in the text form of a trace, if known
    _: KW_ONLY
    history: tuple[Turn, ...] = ()  # the system prompt and the turns before the question
    choices: tuple[str, ...] = ()  # the texts of choices A, B, ...; the gold is then a letter
    difficulty: str = field(default="", compare=False)  # a label that evaluations group by
    source: str = field(default="", compare=False)  # the file and line, if any
    bare_reply: str = field(default="", compare=False)  # the row's reply, if only an answer
    fault: str = ""  # why the row's trace could not be imported, if it could not
    # The row's cells as JSON values, by lower-case name, but for those that `text` was made of.
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    is_chat: bool = field(default=False, compare=False, repr=False)  # its row held messages

    def turns(self) -> tuple[Turn, ...]:
        """The whole conversation that the model is to continue."""
        return (*self.history, ("user", self.question))

    def has_gold(self) -> bool:
        """Whether a response can be judged. A task's own problems may need no answer text."""
        return bool(self.answer) or not (self.source and (self.text or self.fault))

    def place(self) -> str:
        """Name the problem in a message: by its file and line, or else by its question."""
        return self.source or f"the problem {self.question[:60]!r}"


def history_fields(history: Iterable[Turn]) -> dict[str, Any]:
    """The `history` field of a stored row. A row with no earlier turns has no such field."""
    messages = [{"role": role, "content": text} for role, text in history]
    return {"history": messages} if messages else {}


def stored_turns(row: Mapping[str, Any]) -> tuple[Turn, ...]:
    """The conversation of a row that forkwise stored, up to and including its question."""
    history = ((message["role"], message["content"]) for message in row.get("history", ()))
    return (*history, ("user", row["question"]))


def trace_row(problem: Problem) -> dict[str, Any]:
    """A problem and its trace as one row of a trace file."""
    row = {"question": problem.question, "answer": problem.answer, "text": problem.text}
    return history_fields(problem.history) | row


def texts_of(problems: Iterable[Problem]) -> Iterator[str]:
    """Every turn and trace of the problems, for a new tokenizer to learn from."""
    for problem in problems:
        yield from (text for _, text in problem.turns())
        yield problem.text


# A task's own way to read a row. It returns None where the standard columns apply.
RowReader = Callable[[Mapping[str, Any]], Problem | None]
