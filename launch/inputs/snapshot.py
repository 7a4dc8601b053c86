"""A run's collected problems in its cache, so that a resume reads, writes and checks none again."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forkwise.configs.load import flatten
from forkwise.configs.schema import Config, SftStage
from forkwise.data.loaders.passages import PACKAGED
from forkwise.data.loaders.rows import files_behind
from forkwise.data.problems import Problem
from forkwise.data.stored import StoredProblems, problem_from_json, write_problems
from forkwise.errors import UserError
from forkwise.launch.inputs.cache import CacheEntry, cache_key, code_digest
from forkwise.launch.inputs.collect import Collected, accept_traces
from forkwise.launch.inputs.inherit import MAY_CHANGE
from forkwise.launch.inputs.sources import data_sources
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.storage.manifest import digest
from forkwise.tasks.held_out import HeldOut, ProblemSet, TextSet
from forkwise.tasks.registry import BUILT_IN, load_task
from forkwise.tasks.synthesis.synthesize import Synthesis

_INDEX = "index.json"

_log = logging.getLogger(__name__)


class Snapshot:
    """The stored problems of a run, which hold while its files, settings and code stay the same.

    Nothing tells what a user's own task reads, or whether a teacher would answer alike. A run with
    either stores its problems only for its ranks, and collects them again at every start.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._entry = CacheEntry(RunFolder(Path(config.run.dir)), "problems")
        # Hashed before they are read, so that a file that changes meanwhile is noticed next time.
        self._files = _file_digests(config) if _is_repeatable(config) else None
        self._warnings: list[str] = []
        self._loaded: Path | None = None

    def load(self) -> Collected | None:
        """Return the stored problems if they are current, and repeat what was said of them."""
        if self._files is None or not (folder := self._entry.find(self._key())):
            return None
        self._loaded, index = folder, json.loads((folder / _INDEX).read_bytes())
        held_out = {label: self._held_out(label, kept) for label, kept in index["held_out"].items()}
        train: dict[str, Sequence[Problem]] = {
            name: StoredProblems(folder / f"{name}.arrow") for name in self._config.stages
        }
        syntheses = {
            name: Synthesis(train[name], counts["forked"], Counter(counts["dropped"]))
            for name, counts in index["syntheses"].items()
        }
        self._warnings = index["warnings"]
        for warning in self._warnings:
            _log.warning("%s", warning)
        for name, synthesis in syntheses.items():
            accept_traces(name, synthesis)
        return Collected(held_out, train, syntheses, index["digests"])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the warnings that the block gives, for `load` to repeat."""
        logger, handler = logging.getLogger("forkwise"), _Recorder(self._warnings)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)

    def store(self, collected: Collected) -> None:
        """Write the problems, and put their files in the place of those that `collected` holds."""
        if self._loaded:
            self._entry.restamp()
            return
        # A user's task may return a subclass with fields of its own, which only a pickle keeps.
        plain = {n: ps for n, ps in collected.train.items() if {*map(type, ps)} == {Problem}}

        def fill(folder: Path) -> None:
            for name, problems in plain.items():
                # Traces are checked by now, so nothing will read their rows' other columns.
                bare = (replace(problem, columns={}) for problem in problems)
                with (folder / f"{name}.arrow").open("wb") as file:
                    write_problems(file, bare if name in collected.syntheses else problems)
            if self._files is not None:
                (folder / _INDEX).write_text(json.dumps(self._index(collected)), encoding="utf-8")

        folder = self._entry.write(self._key(), fill)
        for name in plain:
            collected.train[name] = stored = StoredProblems(folder / f"{name}.arrow")
            if name in collected.syntheses:
                collected.syntheses[name] = replace(collected.syntheses[name], traces=stored)

    def _key(self) -> str:
        settings = [
            (key, value)
            for key, value in flatten(asdict(self._config))
            if not key.startswith(MAY_CHANGE) and not key.endswith(".micro_tokens")
        ]
        return cache_key(settings, self._files, code_digest())

    def _index(self, collected: Collected) -> dict[str, Any]:
        return {
            "held_out": {label: _fields(each) for label, each in collected.held_out.items()},
            "syntheses": {name: each.counts() for name, each in collected.syntheses.items()},
            "digests": collected.digests,
            "warnings": self._warnings,
        }

    def _held_out(self, label: str, fields: dict[str, Any]) -> HeldOut:
        if retention := self._config.retention.get(label):
            if retention.text:
                return TextSet(**fields)
            task = load_task(retention.task, retention.options, self._config.reward)
        else:
            settings = self._config.all_tasks()[label]
            task = load_task(settings.name, settings.options, self._config.reward)
        test, validation = (
            [*map(problem_from_json, fields.pop(k))] for k in ("test", "validation")
        )
        return ProblemSet(task, test, validation, **fields)


class _Recorder(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


def _is_repeatable(config: Config) -> bool:
    """Whether the problems follow from nothing but the settings, the files and forkwise's code."""
    names = [task.name for task in config.all_tasks().values()]
    names += [retention.task for retention in config.retention.values() if not retention.text]
    names += [benchmark.task for benchmark in config.benchmarks.values()]
    stages = config.stages.values()
    has_teacher = any(isinstance(stage, SftStage) and stage.traces == "teacher" for stage in stages)
    return BUILT_IN.keys() >= set(names) and not has_teacher


def _file_digests(config: Config) -> list[tuple[str, str]] | None:
    """Hash each file that the run reads problems or text from, or return None if one is missing."""
    try:
        files = {source: files_behind(source) for source in data_sources(config)}
        # `code_digest` covers the packaged texts.
        if all(paths or source in PACKAGED for source, paths in files.items()):
            return [(str(path), digest(path)) for paths in files.values() for path in paths]
    except (UserError, OSError):  # reading the source says what is wrong
        pass
    return None


def _fields(held_out: HeldOut) -> dict[str, Any]:
    """The fields that a run needs of a held-out set, once it has removed the copies of its rows."""
    if isinstance(held_out, TextSet):
        return asdict(held_out)
    return {
        "test": [*map(vars, held_out.test)],
        "validation": [*map(vars, held_out.validation)],
        "available": held_out.available,
        "trained_on": held_out.trained_on,
    }
