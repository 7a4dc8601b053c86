"""Plain helpers for files. What may be replaced is decided in `ownership.py`."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1  # of each row


def files_in(folder: Path) -> list[str]:
    """The relative names of the files at any depth."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def flush(*paths: Path) -> None:
    """Put files or folders on the disk, so that they outlast the machine's death."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps({"format_version": FORMAT_VERSION, **row}), file=file)
