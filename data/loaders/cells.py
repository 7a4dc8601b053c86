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
Cells = Iterable[tuple[str, Any]] | UserError  # (title, value) pairs, or why a row is unreadable
Note = Callable[[str], None]  # records a warning about the current row


def column_name(title: str) -> str:
    return "_".join(title.lstrip("\ufeff").lower().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    return value in (None, []) or value != value or (isinstance(value, str) and not value.strip())


def is_prose(text: str) -> bool:
    """Whether a text runs to several words, and so is neither a name nor a bare answer."""
    return len(text.split(maxsplit=3)) > 3 or bool(_UNSPACED.search(text))


def is_empty(value: Any) -> bool:
    """Whether a cell is blank, an empty list or object, or a table's spelling of one, as `[]`."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null", "None", "nan", "NaN", "NA", "N/A")
    if isinstance(value, Mapping | list):
        return all(map(is_blank, value.values() if isinstance(value, Mapping) else value))
    return is_blank(value)


def find(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """The row's cells under these names, in their order. A dot leads into a nested column."""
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
    """The named cells that are not blank. Concatenated datasets leave most columns blank."""
    return {name: value for name, value in find(row, names).items() if not is_blank(value)}


def present(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """The named cells that hold something: not blank, and no empty list or object."""
    found = find(row, names)
    return found and {name: value for name, value in found.items() if not is_empty(value)}


def unpacked(value: Any, kind: type) -> Any:
    """Parse a `kind` of container that a table stores as JSON or Python text, or keep the cell."""
    nested = isinstance(value, str) and _NESTED.match(value)
    return found if nested and isinstance(found := parse_nested(value), kind) else value


def parse_nested(value: Any) -> Any:
    """Parse the list or object that a cell spells out, or else return the cell as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _python_literal(text: str) -> Any:
    """Parse a literal, adding the commas that NumPy omits: `['a' 'b']` would read as `['ab']`."""
    with_commas = _ITEM_END.sub(lambda end: f"{end[1]}," if end[2] else end[0], text.strip())
    return ast.literal_eval(with_commas)


def missing_column(row: Row, part: str) -> UserError:
    return UserError(
        f"no column for the {part} (found: {list_columns(row)}); name it with "
        f"task.columns.{part}, or choose a task that reads these rows (--task or task.name)"
    )


def list_columns(row: Row) -> str:
    return ", ".join(name[:40] for name in list(row)[:30]) or "none"
