"""The answers of an unfinished evaluation, kept on disk so that the same command resumes."""

import hashlib
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock
from transformers.utils.hub import cached_file

from forkwise.configs.hub_ids import split_revision
from forkwise.configs.sampling import EvalSampling
from forkwise.configs.schema import Threads
from forkwise.console import console, progress_bar
from forkwise.data.problems import Problem
from forkwise.data.response import Response
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.evaluate import sample_responses
from forkwise.storage.files import versioned_json
from forkwise.storage.ownership import Output

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")

_log = logging.getLogger(__name__)


class AnswerCache:
    """The answers so far of each side of a comparison, by index, and the seconds that they took."""

    def __init__(
        self, rules: Threads, stored: str = "", append: Callable[[str], None] = lambda _: None
    ) -> None:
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

    def complete(
        self,
        side: int,
        title: str,
        reasoner: Reasoner,
        problems: Sequence[Problem],
        sampling: EvalSampling,
        *,
        after_each: Callable[[], object] = lambda: None,
        **decoding: Any,
    ) -> None:
        """Have the reasoner give the answers that a side lacks, and keep each as it ends."""
        answers, began = self.answers[side], time.perf_counter() - self.seconds[side]
        decoding |= asdict(sampling) | {"skip": set(answers)}
        with progress_bar(title) as update:
            for index, response in sample_responses(reasoner, problems, **decoding):
                self._add(side, index, response, time.perf_counter() - began)
                update(len(answers), sampling.samples * len(problems))
                after_each()

    def _add(self, side: int, index: int, response: Response, elapsed: float) -> None:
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
        yield AnswerCache(rules)
        return
    output, lock = Output(folder / f"{name}.jsonl"), folder / f"{name}.lock"
    # Two copies of the same command take turns, since both would append to this file.
    with FileLock(lock):
        with answers_in(output, rules) as cache:
            yield cache
        lock.unlink(missing_ok=True)


@contextmanager
def answers_in(output: Output, rules: Threads) -> Iterator[AnswerCache]:
    """Open the answers in a file, which is removed once the block succeeds."""
    with output.appending() as append:
        cache = AnswerCache(rules, output.path.read_text(encoding="utf-8"), append)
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


def model_stamp(name: str) -> list[tuple[str, int, int]]:
    """List the path, size and mtime of a model's files, which change when the model does.

    A Hub id gives the path of its commit, whose files never change.
    """
    if not Path(name).is_dir():
        repo, revision = split_revision(name)
        return [(str(cached_file(repo, "config.json", revision=revision)), 0, 0)]
    files = sorted(path for path in Path(name).resolve().iterdir() if path.suffix in _MODEL_FILES)
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
