"""Finding a row's cells by name, also inside nested columns."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_NESTED = re.compile(r"\s*(?:\[\s*\{|[\[{])\s*[\"']")


def column_name(title: str) -> str:
    return "_".join(title.lstrip("\ufeff").lower().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    return value in (None, []) or value != value or (isinstance(value, str) and not value.strip())


def find(row: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Those that the row has, in their order. A dot leads into a nested column."""
    found = {}
    for name in names:
        outer, _, inner = name.partition(".")
        if name in row:
            found[name] = row[name]
        elif inner and isinstance(nested := unpacked(row.get(outer), dict), dict):
            inside = {column_name(str(key)): value for key, value in nested.items()}
            if deeper := find(inside, [inner]):
                found[name] = deeper[inner]
    return found


def filled(row: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Sets that were joined have every column in every row, and most of them blank."""
    return {name: value for name, value in find(row, names).items() if not is_blank(value)}


def unpacked(value: Any, kind: type) -> Any:
    """A table holds a list or an object as text: as JSON, or from pandas as Python."""
    if isinstance(value, str) and _NESTED.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parsed if isinstance(parsed := parse(value), kind) else value
    return value
