"""Files and folders that appear whole or not at all, also when the machine dies."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1  # of each row


def partial_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    partial = partial_of(path)
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def remove(folder: Path) -> None:
    """It loses its name first, so that no part of it can be taken for the whole."""
    old = folder.with_name(f"{folder.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old))


@contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` once it is whole."""
    partial = partial_of(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        flush(*partial.rglob("*"), partial)
        remove(path)
        partial.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps({"format_version": FORMAT_VERSION, **row}), file=file)
