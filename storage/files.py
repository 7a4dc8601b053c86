"""Plain helpers for files. What may be replaced is decided in `ownership.py`."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from forkwise.errors import UserError

FORMAT_VERSION = 1


def files_in(folder: Path) -> list[str]:
    """The sorted relative names of all files under a folder, at any depth."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def copy_file(source: Path, target: Path) -> None:
    """Copy a file. XFS, Btrfs and ZFS can share its blocks, until either file is written to."""
    # Only Linux has this call, and most file systems refuse it for a file of another one.
    with suppress(AttributeError, OSError), source.open("rb") as old, target.open("wb") as new:
        while os.copy_file_range(old.fileno(), new.fileno(), 2**30):
            pass
        if target.stat().st_size == source.stat().st_size:
            return
    shutil.copyfile(source, target)


def copy_files(source: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        copy_file(source / name, target / name)


def flush(*paths: Path) -> None:
    """Sync files or folders to the disk, so that they survive a crash of the machine."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def versioned_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Serialize values as JSON, with the `format_version` of this release added."""
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=indent)


@contextmanager
def read_versioned(path: Path, damaged: Callable[[Exception], UserError]) -> Iterator[Any]:
    """Yield a JSON file that forkwise stored, unless its format is newer than this release's.

    If the file cannot be parsed, or the block cannot use it, the error is that of `damaged`.
    """
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            yield stored
            return
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(error) from error
    raise UserError(f"{path} was written by a newer forkwise; upgrade to read it")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            print(versioned_json(row), file=file)


@contextmanager
def atomic_dir(out: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `out` if the block succeeds and is removed if not."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder.")
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent)
    except OSError as error:
        raise UserError(f"Cannot create {out}: {error.strerror}.") from error
    with scratch:
        # A temporary directory is private to its owner. One made inside it follows the umask.
        staging = Path(scratch.name) / target.name
        staging.mkdir()
        yield staging
        try:
            staging.replace(target)
        except OSError as error:
            raise UserError(f"Cannot create {out}: {error.strerror}.") from error
