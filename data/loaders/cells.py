"""Finding a row's cells by name, also inside nested columns."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from forkwise.errors import UserError

_NESTED = re.compile(r"\s*(?:\[\s*\{|[\[{])\s*[\"']")
_ITEM_END = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}\d])(\s++(?=[-\d'"\[{]))?""", re.DOTALL
)
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3000-\u9fff\uff00-\uff65]{8}")  # Thai, Chinese, Japanese

Row = Mapping[str, Any]
Cells = Iterable[tuple[str, Any]] | UserError  # under their titles, or why they cannot be read
Note = Callable[[str], None]  # takes what the user should know of a row


def column_name(title: str) -> str:
    return "_".join(title.lstrip("\ufeff").lower().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    return value in (None, []) or value != value or (isinstance(value, str) and not value.strip())


def is_prose(text: str) -> bool:
    """Whether it runs to several words, and so is neither a name nor a bare answer."""
    return len(text.split(maxsplit=3)) > 3 or bool(_UNSPACED.search(text))


def is_empty(value: Any) -> bool:
    """Whether a cell that may hold a list or an object has nothing, also as a table writes that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null", "None", "nan", "NaN", "NA", "N/A")
    if isinstance(value, Mapping | list):
        return all(map(is_blank, value.values() if isinstance(value, Mapping) else value))
    return is_blank(value)


def find(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """Those that the row has, in their order. A dot leads into a nested column."""
    found = {}
    for name in names:
        if name in row:
            found[name] = row[name]
        elif "." in name:
            outer, _, inner = name.partition(".")
            if outer in row and isinstance(nested := unpacked(row[outer], dict), dict):
                inside = {column_name(str(key)): value for key, value in nested.items()}
                if deeper := find(inside, [inner]):
                    found[name] = deeper[inner]
    return found


def filled(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """Sets that were joined have every column in every row, and most of them blank."""
    return {name: value for name, value in find(row, names).items() if not is_blank(value)}


def present(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """Those of some optional columns that hold something."""
    found = find(row, names)
    return found and {name: value for name, value in found.items() if not is_empty(value)}


def unpacked(value: Any, kind: type) -> Any:
    """A table holds a list or an object as text: as JSON, or from pandas as Python."""
    nested = isinstance(value, str) and _NESTED.match(value)
    return found if nested and isinstance(found := structure(value), kind) else value


def structure(value: Any) -> Any:
    """The list or object that a cell spells, or else the cell as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _python_literal(text: str) -> Any:
    """NumPy prints an array with no commas, and Python would read `['a' 'b']` as `['ab']`."""
    with_commas = _ITEM_END.sub(lambda end: f"{end[1]}," if end[2] else end[0], text.strip())
    return ast.literal_eval(with_commas)


def missing_column(row: Row, part: str) -> UserError:
    return UserError(
        f"no column for the {part} (found: {list_columns(row)}); name it with "
        f"task.columns.{part}, or choose a task that reads this file with --task"
    )


def list_columns(row: Row) -> str:
    return ", ".join(name[:40] for name in list(row)[:30]) or "none"
