"""The answers of an unfinished `eval`, kept on disk so that the same command resumes from them."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from transformers.utils.hub import cached_file

from forkwise.configs.hub_ids import split_revision
from forkwise.configs.schema import Threads
from forkwise.console import console
from forkwise.data.response import Response
from forkwise.storage.files import versioned_json
from forkwise.storage.ownership import Output

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")

_log = logging.getLogger(__name__)


class AnswerCache:
    """The answers so far of each side of a comparison, by index, and the seconds that they took."""

    def __init__(self, stored: str, append: Callable[[str], None], rules: Threads) -> None:
        self._append = append
        self.answers: dict[int, dict[int, Response]] = defaultdict(dict)
        self.seconds: dict[int, float] = defaultdict(float)
        for line in stored.splitlines():
            entry = json.loads(line)
            response = replace(Response.from_json(entry, rules), seconds=entry["seconds"])
            self.answers[entry["side"]][entry["index"]] = response
            self.seconds[entry["side"]] = entry["elapsed"]

    def __len__(self) -> int:
        return sum(map(len, self.answers.values()))

    def add(self, side: int, index: int, response: Response, elapsed: float) -> None:
        entry = {"side": side, "index": index, "elapsed": elapsed, "seconds": response.seconds}
        self._append(versioned_json(entry | response.to_json()) + "\n")
        self.answers[side][index], self.seconds[side] = response, elapsed


@contextmanager
def answer_cache(key: object, rules: Threads) -> Iterator[AnswerCache]:
    """Open the answers that `key` names. They are removed once the block succeeds.

    The key holds, as JSON values, everything that an answer depends on.
    """
    name = hashlib.sha256(json.dumps([version("forkwise"), key]).encode()).hexdigest()[:32]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forkwise", "eval")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        _log.warning("No answer will outlive a failure: %s. Set XDG_CACHE_HOME.", error)
        yield AnswerCache("", lambda _: None, rules)
        return
    output, lock = Output(folder / f"{name}.jsonl"), folder / f"{name}.lock"
    # Two copies of the same command take turns, since both would append to this file.
    with FileLock(lock), output.appending() as append:
        cache = AnswerCache(output.path.read_text(encoding="utf-8"), append, rules)
        if cache:
            console.print(f"Going on from the {len(cache)} answers in {output.path}")
        try:
            yield cache
        except BaseException:
            if cache:
                console.print(f"{len(cache)} answers are kept. The same command goes on from them.")
            else:
                output.remove()
            raise
        output.remove()
        lock.unlink(missing_ok=True)


def model_stamp(name: str) -> list[tuple[str, int, int]]:
    """List the path, size and mtime of a model's files, which change when the model does.

    A Hub id gives the path of its commit, whose files never change.
    """
    if not Path(name).is_dir():
        repo, revision = split_revision(name)
        return [(str(cached_file(repo, "config.json", revision=revision)), 0, 0)]
    files = sorted(path for path in Path(name).resolve().iterdir() if path.suffix in _MODEL_FILES)
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
