"""What a problem keeps of its row, for a user's checker or reward to read."""

import json
import sys
from base64 import b64encode
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from typing import Any

from forkwise.configs.schema import Columns
from forkwise.data.loaders.cells import Row, column_name, filled, unpacked
from forkwise.data.loaders.prompts import CHAT, QUESTION
from forkwise.data.loaders.responses import REASONING, REASONING_AND_REPLY, RESPONSE
from forkwise.data.problems import Problem

_OF_TRACE = frozenset(
    {"text", *CHAT, *RESPONSE, *REASONING, *(name for pair in REASONING_AND_REPLY for name in pair)}
)


def with_columns(problem: Problem, row: Row, named: Columns) -> Problem:
    """Give a problem its row's cells, without holding any long text a second time."""
    of_trace: frozenset[str] = frozenset()
    if problem.text or problem.fault:
        of_trace = _OF_TRACE | {column_name(name) for name in (named.text, named.reasoning) if name}
    cells = {
        sys.intern(name): _shared(cell, problem) if isinstance(cell, str) else _as_json(cell)
        for name, cell in row.items()
        if name not in of_trace
    }
    return replace(problem, columns=problem.columns or cells, is_chat=_is_chat(row, named))


def _shared(cell: str, problem: Problem) -> str:
    """Return the problem's own solution in place of a cell that it was stripped from."""
    return problem.solution if problem.solution and cell.strip() == problem.solution else cell


def _is_chat(row: Row, named: Columns) -> bool:
    """Whether the prompt is a list of messages. As in TRL, a `prompt` column decides."""
    names = [column_name(named.question)] if named.question else ["prompt", *CHAT, *QUESTION]
    return isinstance(unpacked(next(iter(filled(row, names).values()), None), list), list)


def _as_json(cell: Any) -> Any:
    """Convert a cell to what it would be after the run's cache, so that all ranks see the same."""
    if isinstance(cell, int | float | None):
        return cell
    return json.loads(json.dumps(cell, default=_json_value, skipkeys=True))


def _json_value(value: object) -> Any:
    match value:
        case Decimal():
            return float(value)
        case date() | time():
            return value.isoformat()
        case bytes():
            return b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's arrays and numbers
