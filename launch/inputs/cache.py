"""A run's `cache/`, which holds what it has computed from its inputs, under a key for those."""

import hashlib
import json
import logging
import secrets
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from forkwise.launch.run_folder.folder import RunFolder

_FOLDER = "cache"
_PACKAGES = ("configs", "data", "launch.inputs", "rewards", "tasks")
_LIBRARIES = ("jinja2", "math-verify", "sympy", "tokenizers", "transformers")

_log = logging.getLogger(__name__)


class CacheEntry:
    """One folder of the cache. It holds the files of one key, in a sub-folder of a random name.

    A damaged file cannot be told from one that the user has edited, so it is never replaced. The
    random name lets the new files stand beside it.
    """

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._output = folder.output(folder.root / _FOLDER / name)

    def find(self, key: str) -> Path | None:
        """Return the folder that was written for this key, if all its files are as written."""
        name = next(iter(self._output.written()), "").partition("/")[0]
        if name.partition(".")[0] != key or self._output.changed():
            return None
        return self._output.path / name

    def write(self, key: str, fill: Callable[[Path], None]) -> Path:
        """Replace the entry with the folder that `fill` fills, and return that folder."""
        for path in filter(Path.exists, self._output.changed()):
            _log.warning("%s is damaged, and is made again beside it. You may delete it.", path)
        name = f"{key}.{secrets.token_hex(4)}"
        with self._output.folder() as draft:
            (draft / name).mkdir()
            fill(draft / name)
        return self._output.path / name

    def restamp(self) -> None:
        """Note the times of a copied entry, so that its large files are not hashed again."""
        self._output.restamp()

    def remove(self) -> None:
        self._output.remove()


def entry_names(folder: RunFolder) -> list[str]:
    return [path.name for path in (folder.root / _FOLDER).glob("[!.]*")]


def cache_key(*inputs: object) -> str:
    """Hash the inputs of a computation, which must be values of JSON."""
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


@cache
def code_digest() -> str:
    """Hash the code that reads, checks and tokenizes data, so that an upgrade computes anew."""
    running = hashlib.sha256(json.dumps([sys.version, *map(version, _LIBRARIES)]).encode())
    for package in _PACKAGES:
        for path in sorted(Path(str(files(f"forkwise.{package}"))).rglob("*")):
            if path.suffix in (".py", ".txt"):
                running.update(path.read_bytes())
    return running.hexdigest()
