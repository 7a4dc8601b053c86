"""Problems, and the JSON Lines files that hold them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from forkwise.configs.errors import UserError
from forkwise.data.trace import Status

FORMAT_VERSION = 1

# Column names in order of preference, in any letter case.
_QUESTION = ("question", "problem", "prompt")
_ANSWER = ("answer", "solution")


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    solution: str = ""  # worked steps in plain text, if known
    text: str = ""  # a complete response in the text form of a trace, if known
    source: str = field(default="", compare=False)  # the file and line, if any

    def place(self) -> str:
        """For messages."""
        return self.source or f"the problem {self.question[:60]!r}"


def read_problems(path: Path) -> list[Problem]:
    """Every row of a problem, trace or rollout file. A bad row stops the reading."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        raise UserError(f"{path}: problems are read from JSON Lines files (.jsonl) only")
    try:
        # Not splitlines(): JSON strings may hold U+2028 and its kin.
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    problems = [
        _problem(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not problems:
        raise UserError(f"{path}: the file holds no problems")
    return problems


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps({"format_version": FORMAT_VERSION, **row}), file=file)


def _problem(line: str, source: str) -> Problem:
    try:
        row = json.loads(line, parse_float=Decimal)
        json.dumps(row, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise UserError(f"{source}: an escape stands for half of a Unicode character") from None
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too large or too deeply nested")
        raise UserError(f"{source}: not one JSON object on one line ({reason})") from None
    if not isinstance(row, dict):
        raise UserError(f"{source}: expected a JSON object with a question and an answer")
    columns = {name.strip().lower(): value for name, value in row.items()}
    question = _column(columns, _QUESTION, source)
    if not isinstance(question, str) or not question.strip():
        raise UserError(f"{source}: the question must be text, and not empty")
    # GSM8K keeps the worked solution and the answer in one column.
    steps, mark, answer = _gold(_column(columns, _ANSWER, source), source).rpartition("####")
    if not answer.strip():
        raise UserError(f"{source}: the answer is empty")
    if "answer" not in columns and not mark and len(answer.split()) > 1:
        raise UserError(f"{source}: the solution needs an answer column, or a last line '#### 42'")
    if "answer" in columns and isinstance(solution := columns.get("solution"), str):
        steps = solution.partition("\n####")[0]
    text = columns.get("text") or ""
    if not isinstance(text, str):
        raise UserError(f"{source}: the column 'text' must hold a trace as text")
    # A rollout that was cut short is still a problem, but no trace.
    complete = columns.get("status") not in [s for s in Status if s is not Status.COMPLETE]
    return Problem(question, answer.strip(), steps.strip(), text if complete else "", source)


def _column(columns: Mapping[str, Any], names: Sequence[str], source: str) -> Any:
    for name in names:
        if name in columns:
            return columns[name]
    found = ", ".join(columns) or "none"
    raise UserError(f"{source}: no column named {' or '.join(names)} (found: {found})")


def _gold(value: Any, source: str) -> str:
    match value:
        case None | []:
            return ""
        case [only]:
            return _gold(only, source)
        case Decimal() if abs(value.adjusted()) < 100:
            return f"{value:f}".removesuffix(".0")
        case str() | int() if not isinstance(value, bool):
            return str(value)
    raise UserError(f"{source}: the answer must be text or a number, not {str(value)[:40]}")
