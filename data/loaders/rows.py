"""Reading the rows of a file, folder, glob or Hub dataset, each with its file and line."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import IO, Any, TextIO

from forkwise.configs.hub_ids import parse_dataset_id
from forkwise.data.loaders import shards
from forkwise.data.loaders.cells import Cells, column_name, is_blank
from forkwise.data.loaders.formats.arrow import hub_files, hub_rows, parquet_rows, saved_rows
from forkwise.data.loaders.formats.csv import table_rows
from forkwise.data.loaders.formats.json import json_rows
from forkwise.data.loaders.formats.xlsx import sheet_rows
from forkwise.data.loaders.shards import COMPRESSED, SUFFIXES
from forkwise.errors import UserError

_LocatedRows = Iterator[tuple[str, Cells]]


@dataclass(frozen=True)
class GivenRows:
    """Rows that a program holds, such as a `datasets.Dataset`, with their name in messages."""

    name: str
    rows: Iterable[dict[str, Any]]

    def __str__(self) -> str:
        return self.name


Source = str | Path | GivenRows


def is_dataset(source: Source) -> bool:
    """Whether a source is the id of a Hub dataset, and no mistyped file or task."""
    if not isinstance(source, str) or not (found := parse_dataset_id(source)):
        return False
    path = Path(found.repo)
    return not path.parent.exists() and path.suffix.lower() not in (*SUFFIXES, *COMPRESSED, ".py")


def names_rows(source: str) -> bool:
    """Whether a command's argument is a file, a folder, a glob or a Hub dataset, and no task."""
    return shards.path_and_part(source)[0].exists() or is_dataset(source) or shards.is_glob(source)


def read_rows(
    source: Source, known: Collection[str]
) -> Iterator[tuple[str, dict[str, Any] | UserError]]:
    """Yield each row's location with its cells or its error. `known` lists the columns in use.

    Column names come in lower case, with `_` for a space.
    """
    run_together = {name.replace("_", ""): name for name in sorted(known)}  # as in GroundTruth
    for place, cells in _cells(source, known):
        row = cells if isinstance(cells, UserError) else _by_name(cells, known, run_together)
        if isinstance(row, UserError) or not all(map(is_blank, row.values())):
            yield place, row


def read_text(path: Path) -> str:
    with _open_text(path) as file:
        return file.read()


def files_behind(source: str) -> list[Path]:
    """List the local files that hold a source's rows. A Hub dataset is downloaded if need be."""
    if is_dataset(source) and (found := parse_dataset_id(source)):
        return hub_files(source, found)
    files = shards.find_files(source)
    return [file for path in files for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with TextIOWrapper(_content(path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _by_name(
    cells: Iterable[tuple[str, Any]], known: Collection[str], run_together: dict[str, str]
) -> dict[str, Any] | UserError:
    row: dict[str, Any] = {}
    for title, value in cells:
        name = column_name(title)
        name = name if name in known else run_together.get(name, name)
        first = row.setdefault(name, value)
        if first is not value and first != value and name in known:
            return UserError(f"two columns are named {name}, and they differ")
    return row


def _cells(source: Source, known: Collection[str]) -> _LocatedRows:
    name = str(source)
    if isinstance(source, GivenRows):
        yield from _numbered(name, source.rows)
        return
    if is_dataset(source) and (found := parse_dataset_id(name)):
        yield from _numbered(name, hub_rows(name, found))
        return
    path, part = shards.path_and_part(name)
    if not (files := shards.find_files(name)):
        nothing = "no file of rows in it" if path.is_dir() else "no such file"
        raise UserError(f"{source}: {nothing}")
    for file in files:
        yield from _of_file(file, part if file == path else "", known)


def _of_file(path: Path, sheet: str, known: Collection[str]) -> _LocatedRows:
    name, kind = str(path), shards.format_of(path)
    if path.is_dir() or kind == ".arrow":
        yield from _numbered(name, saved_rows(path))
    elif kind in shards.JSON:
        with _open_text(path) as file:
            yield from json_rows(file, name, known, by_line=kind != ".json")
    elif kind in shards.TABLE:
        yield from table_rows(read_text(path), name, known)
    elif kind == ".parquet":
        with _content(path) as content:
            yield from _numbered(name, parquet_rows(content, name))
    elif shards.is_workbook(path):
        with _content(path) as content:
            yield from sheet_rows(content, name, sheet, known)
    else:
        raise UserError(f"{path}: save the rows as .jsonl, .json, .csv, .tsv, .xlsx or .parquet")


def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> _LocatedRows:
    return ((f"{name}, row {number}", row.items()) for number, row in enumerate(rows, 1))


def _content(path: Path) -> IO[bytes]:
    if path.suffix.lower() not in _DECOMPRESS:
        return path.open("rb")
    stored = path.read_bytes()
    try:
        return BytesIO(_DECOMPRESS[path.suffix.lower()](stored))
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path}: not a readable {path.suffix} file ({error})") from None


def _from_zstd(stored: bytes) -> bytes:
    import pyarrow

    return bytes(pyarrow.input_stream(memoryview(stored), compression="zstd").read())


_DECOMPRESS: dict[str, Callable[[bytes], bytes]] = dict(
    zip(COMPRESSED, (gzip.decompress, bz2.decompress, lzma.decompress, _from_zstd), strict=True)
)
