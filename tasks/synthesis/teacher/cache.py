"""A teacher's replies on disk, one file each, so that no request is paid for twice."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, filterfalse, takewhile
from pathlib import Path
from uuid import uuid4

from forkwise.errors import UserError
from forkwise.storage.files import FORMAT_VERSION, versioned_json
from forkwise.tasks.synthesis.teacher.replies import TeacherReply


class ReplyCache:
    """A folder of replies, each stored under the hash of a JSON-serializable key."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's can raise)

    def load(self, key: object) -> TeacherReply | None:
        """Look up a reply, the best if there are several. A damaged entry counts as missing."""
        entries = takewhile(os.path.lexists, self._entries(key))
        return max(filter(None, map(_read, entries)), key=TeacherReply.rank, default=None)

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
    with suppress(OSError, ValueError, TypeError):
        fields = dict(json.loads(path.read_bytes()))
        if fields.pop("format_version", None) == FORMAT_VERSION:
            return TeacherReply(**fields)
    return None
