"""The rows of a JSON Lines file, or of one JSON document."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, TextIO

from forkwise.data.loaders.cells import Cells
from forkwise.errors import UserError

_HOLD_ROWS = ("data", "rows", "items", "records", "problems")
_START = re.compile(r"\S")
_NEXT_ROW = re.compile(r"[^\s}\]]")  # how a line begins that does not go on with the row above
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class _Broken(Exception):
    """A value cannot be read. The arguments are its location and the reason."""


class _Unfinished(_Broken):
    """The text ends inside a value."""


class _Object(dict[str, Any]):
    """A JSON object that refuses a repeated key, where a plain reader keeps the last value."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        for key, value in pairs if len(self) < len(pairs) else ():
            if value != self[key]:
                raise UserError(f"the key {key[:40]!r} comes twice, with different values")


_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_Object)


def json_rows(
    file: TextIO, name: str, known: Collection[str], *, by_line: bool
) -> Iterator[tuple[str, Cells]]:
    """Yield each row with its location. With `by_line`, a broken line spoils no other."""
    is_list = by_line and next(filter(None, map(str.strip, file)), "").startswith("[")
    file.seek(0)
    try:
        read = _values_by_line if by_line and not is_list else _all_values
        values = read(file, name)
    except _Broken as broken:
        raise UserError(": ".join(broken.args)) from None
    if len(values) == 1 and (rows := _rows_inside(values[0][1], name, known)) is not None:
        values = [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]
    for source, row in values:
        if not isinstance(row, dict | UserError):
            row = UserError("expected a JSON object with a question and an answer")
        yield source, row.items() if isinstance(row, dict) else row


def _all_values(file: TextIO, name: str) -> list[tuple[str, Any]]:
    return list(_values(file.read(), name))


def _values_by_line(file: TextIO, name: str) -> list[tuple[str, Any]]:
    """Read the rows one at a time, so that a large file's text is never held beside them."""
    values: list[tuple[str, Any]] = []
    unfinished = False
    for line, piece in _pieces(file):
        try:
            values.extend(_values(piece.rstrip(), name, line))
        except _Broken as broken:
            place, reason = broken.args
            values.append((place, UserError(reason)))
            unfinished |= isinstance(broken, _Unfinished)
    if unfinished:  # the rows may span lines that are not indented
        file.seek(0)
        with suppress(_Broken):
            return _all_values(file, name)
    return values


def _pieces(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Join each line with those that go on with it, and yield them with the first one's number."""
    first, piece = 1, list[str]()
    for number, line in enumerate(lines, 1):
        if _NEXT_ROW.match(line):
            yield first, "".join(piece)
            first, piece = number, []
        piece.append(line)
    yield first, "".join(piece)


def _values(text: str, name: str, first_line: int = 1) -> Iterator[tuple[str, Any]]:
    line, counted, end = first_line, 0, 0
    while found := _START.search(text, end):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        source = f"{name}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
            if _SURROGATE.search(text, start, end):
                json.dumps(value, ensure_ascii=False, default=str).encode()
        except UserError as error:
            raise _Broken(source, str(error)) from None
        except UnicodeEncodeError:
            raise _Broken(source, "an escape stands for half of a Unicode character") from None
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            kind = _Unfinished if error.pos >= len(text) else _Broken
            raise kind(source, f"not valid JSON ({error.msg}: {place})") from None
        except (ValueError, ArithmeticError, RecursionError):
            raise _Broken(source, "too large or too deeply nested") from None
        yield source, value


def _rows_inside(document: Any, name: str, known: Collection[str]) -> list[Any] | None:
    """The rows that a single JSON document holds, or None if it is itself one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    values = list(document.values())
    lists = [key for key, v in document.items() if isinstance(v, list) and _are(v[:1], dict)]
    match document:
        case {"columns": [*titles], "data": [list(), *_] as data} if _are(data, list):  # pandas
            return [dict(zip(map(str, titles), cells, strict=False)) for cells in data]
    if any(key.strip().lower() in known for key in document):
        lists = [key for key in lists if key.lower() in _HOLD_ROWS]
        if not lists:
            return _by_column(document)
    if len(lists) > 1:
        raise UserError(f"{name}: the rows could be {' or '.join(lists)}; give each its own file")
    if lists:
        return list(document[lists[0]])
    return values if _are(values, dict) else None


def _by_column(table: dict[str, Any]) -> list[Any] | None:
    """The rows of a table stored column by column, as pandas and `datasets` write it, or None."""
    columns = list(table.values()) if len(table) > 1 else []
    if _are(columns, dict) and all(column.keys() == columns[0].keys() for column in columns):
        return [{key: column[index] for key, column in table.items()} for index in columns[0]]
    even = _are(columns, list) and len({len(column) for column in columns}) == 1
    is_chat = even and any(_are(c, dict) and {"role", "from"} & {*c[0]} for c in columns)
    if even and not is_chat:
        return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _are(values: list[Any], kind: type) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)
