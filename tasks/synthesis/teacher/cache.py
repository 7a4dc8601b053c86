"""A teacher's replies on disk, one file each, so that no request is paid for twice."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, filterfalse, takewhile
from pathlib import Path
from uuid import uuid4

from forkwise.errors import UserError
from forkwise.storage.files import FORMAT_VERSION, versioned_json

_UNFINISHED = ("length", "max_tokens", "content_filter", "abort", "error")


@dataclass(frozen=True)
class TeacherReply:
    text: str
    finish_reason: str

    def is_cut_off(self) -> bool:
        return self.finish_reason in _UNFINISHED

    def is_whole(self) -> bool:
        """Whether the teacher finished, and wrote something besides its thinking."""
        return not self.is_cut_off() and bool(self.text.rpartition("</think>")[2].strip())


class ReplyCache:
    """A folder of replies, each stored under the hash of a JSON-serializable key."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's can raise)

    def load(self, key: object) -> TeacherReply | None:
        """Look up a reply, a whole one if there is any. A damaged entry counts as missing."""
        entries = takewhile(os.path.lexists, self._entries(key))
        return max(filter(None, map(_read, entries)), key=TeacherReply.is_whole, default=None)

    def prepare(self) -> None:
        """Check that the cache is writable, before any reply is paid for."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise self._unwritable(error) from None

    def store(self, key: object, reply: TeacherReply) -> None:
        """Save a reply. An entry is never replaced: the reply gets a new name."""
        partial = self.folder / f"{uuid4().hex}.partial"  # runs may share the cache
        try:
            partial.write_text(versioned_json(vars(reply)))
            partial.rename(next(filterfalse(os.path.lexists, self._entries(key))))
        except OSError as error:
            raise self._unwritable(error) from None

    def _entries(self, key: object) -> Iterator[Path]:
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        yield self.folder / f"{name}.json"
        yield from (self.folder / f"{name}-{number}.json" for number in count(2))

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"teacher.cache: cannot write to {self.folder} ({error.strerror})")


def _read(path: Path) -> TeacherReply | None:
    with suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"format_version": version, "text": str(text), "finish_reason": str(finish)}:
                return TeacherReply(text, finish) if version == FORMAT_VERSION else None
    return None
