"""The record of which files of one output forkwise wrote, by their SHA-256.

It has relative names, digests, sizes and times, and so says nothing of the machine or the data.
"""

import hashlib
import re
import stat
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

from forkwise.errors import UserError
from forkwise.storage.files import flush, read_versioned, versioned_json

ITSELF = "."  # the name of the one file of an output that is no folder
LARGE_BYTES = 16 * 2**20  # a smaller file is read each time, since times are coarse

_DRAFT = re.compile(r"\.[^/]+\.[0-9a-f]{16}\.partial")

Stamp = tuple[int, ...]  # a file's size, mtime and ctime


@dataclass(frozen=True)
class Entry:
    """The hash of one file. While a large file keeps its `stamp`, it need not be read again."""

    sha256: str
    stamp: Stamp = ()

    def matches(self, path: Path) -> bool:
        """Whether `path` is a regular file with this content."""
        if (stamp := stamp_of(path)) is None or (self.stamp and self.stamp[0] != stamp[0]):
            return False
        return (stamp == self.stamp and stamp[0] >= LARGE_BYTES) or digest(path) == self.sha256


@dataclass(frozen=True)
class Manifest:
    """The files of one output. Saved before they change, so a kill may leave `previous` ones."""

    files: dict[str, Entry] = field(default_factory=dict)
    previous: dict[str, Entry] = field(default_factory=dict)
    draft: str | None = None  # the scratch folder that is being filled, beside the output

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        if not path.exists():
            return cls()
        with read_versioned(path, partial(_damaged, path)) as stored:
            if (draft := stored["draft"]) is not None and not _DRAFT.fullmatch(draft):
                raise ValueError(f"{draft} is no scratch folder")
            return cls(_entries(stored["files"]), _entries(stored["previous"]), draft)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        new = path.with_name(f"{path.name}-forkwise-new")
        new.write_text(versioned_json(asdict(self)) + "\n", encoding="utf-8")
        flush(new)
        new.replace(path)
        flush(path.parent)


def stamp_of(path: Path) -> Stamp | None:
    """A regular file's size, mtime and ctime, or None for a link, a folder or a missing file."""
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    regular = stat.S_ISREG(found.st_mode)
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns) if regular else None


def digest(path: Path) -> str:
    """A file's SHA-256. One process reads a large file only once, while it stays unchanged."""
    stamp = stamp_of(path)
    return _remembered(path.absolute(), stamp) if stamp and stamp[0] >= LARGE_BYTES else _read(path)


@lru_cache(maxsize=4096)
def _remembered(path: Path, stamp: Stamp) -> str:
    return _read(path)


def _read(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path}, a record of what forkwise wrote, is damaged ({error}). "
        "Delete it, and the files that it listed count as yours."
    )


def _entries(stored: dict[str, dict[str, str]]) -> dict[str, Entry]:
    for name in stored:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{name} lies outside its folder")
    return {
        name: Entry(entry["sha256"], tuple(map(int, entry["stamp"])))
        for name, entry in stored.items()
    }
