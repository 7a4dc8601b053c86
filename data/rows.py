"""The rows of a JSON Lines or Parquet file, each with its place in the file."""

import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from forkwise.configs.errors import UserError

_Rows = Iterator[tuple[str, dict[str, Any]]]


def read_rows(path: Path) -> _Rows:
    """Column names come in lower case."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        rows = _json_lines(path)
    elif path.suffix.lower() == ".parquet":
        rows = _parquet(path)
    else:
        raise UserError(f"{path}: rows are read from JSON Lines (.jsonl) or Parquet files only")
    for source, row in rows:
        yield source, {name.strip().lower(): value for name, value in row.items()}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _json_lines(path: Path) -> _Rows:
    # Not splitlines(): JSON strings may hold U+2028 and its kin.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            source = f"{path}, line {number}"
            yield source, _json_object(line, source)


def _json_object(line: str, source: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_float=Decimal)
        json.dumps(row, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise UserError(f"{source}: an escape stands for half of a Unicode character") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        reason = getattr(error, "msg", "too large or too deeply nested")
        raise UserError(f"{source}: not one JSON object on one line ({reason})") from None
    if not isinstance(row, dict):
        raise UserError(f"{source}: expected a JSON object with a question and an answer")
    return row


def _parquet(path: Path) -> _Rows:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            rows = file.read().to_pylist()
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path}: not a readable Parquet file ({reason})") from None
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row
