"""The rows of a file or of a Hub dataset, each with its place."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from textwrap import shorten
from typing import Any

from forkwise.configs.errors import UserError
from forkwise.data.cells import column_name, is_blank
from forkwise.data.json_rows import json_rows
from forkwise.data.table_rows import table_rows

_JSON, _TABLE, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt"), ".parquet"
SUFFIXES = (*_JSON, *_TABLE, _PARQUET)
_DATASET = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))??(?::([\w.]+(?:\[[-\d%:]*\])?))?")

_Pairs = Iterable[tuple[str, Any]]


def is_dataset(source: str | Path) -> bool:
    """Whether it is `owner/name[:config][:split]`, and not a mistyped file or a task's class."""
    if not isinstance(source, str) or not (found := _DATASET.fullmatch(source)):
        return False
    path = Path(found[1])
    return not path.parent.exists() and path.suffix.lower() not in (*SUFFIXES, ".py")


def names_rows(source: str) -> bool:
    """Whether a command's argument is a file, a folder, a glob or a Hub dataset, and no task."""
    return Path(source).exists() or is_dataset(source) or any(mark in source for mark in "*?[")


def read_rows(source: str | Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Column names come in lower case, with `_` for a space. `known` are those that matter."""
    run_together = {name.replace("_", ""): name for name in known}  # as in GroundTruth
    for place, pairs in _pairs(source, known):
        row: dict[str, Any] = {}
        for title, value in pairs:
            name = column_name(title)
            first = row.setdefault(name := run_together.get(name, name), value)
            if first is not value and first != value and name in known:
                raise UserError(f"{place}: two columns are named {name}, and they differ")
        if not all(map(is_blank, row.values())):
            yield place, row


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _pairs(source: str | Path, known: Collection[str]) -> Iterator[tuple[str, _Pairs]]:
    path, name = Path(source), str(source)
    if is_dataset(source):
        return _numbered(name, _dataset(name))
    if not path.is_file():
        raise UserError(
            f"{path}: {'a folder; name a file in it' if path.is_dir() else 'no such file'}"
        )
    if (kind := path.suffix.lower()) in _JSON:
        return ((place, row.items()) for place, row in json_rows(read_text(path), name, known))
    if kind in _TABLE:
        return table_rows(read_text(path), name, known)
    if kind == _PARQUET:
        return _numbered(name, _parquet(path))
    raise UserError(f"{path}: save the rows as .jsonl, .json, .csv, .tsv or .parquet")


def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[tuple[str, _Pairs]]:
    return ((f"{name}, row {number}", row.items()) for number, row in enumerate(rows, 1))


def _parquet(path: Path) -> list[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            return _as_rows(file.read())
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path}: not a readable Parquet file ({reason})") from None


def _dataset(source: str) -> list[dict[str, Any]]:
    import datasets

    found = _DATASET.fullmatch(source)
    assert found
    name, config, split = found.groups()
    try:
        loaded = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # it fails in many ways, with no common base class
        raise UserError(
            f"{source} is no file, and the Hub does not give it as a dataset "
            f"(owner/name:split, or owner/name:config:split): {shorten(str(error), 300)}"
        ) from error
    if split is None:
        if len(loaded) > 1:
            choices = " or ".join(f"{source}:{each}" for each in loaded)
            raise UserError(f"{source} has several splits: name {choices}")
        (loaded,) = loaded.values()
    return _as_rows(loaded.with_format("arrow")[:])


def _as_rows(table: Any) -> list[dict[str, Any]]:
    """A float32 of 2.7 would widen to 2.700000047683716. Its text is the shortest that fits."""
    for index, column in enumerate(table.columns):
        if column.type == "float":
            wide = column.cast("string").cast("double")
            table = table.set_column(index, table.column_names[index], wide)
    return list(table.to_pylist())
