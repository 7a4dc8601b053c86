"""The folder that holds everything a run writes."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from forkwise.configs.errors import UserError
from forkwise.configs.recipe import flatten, load_config
from forkwise.configs.schema import Config

FORMAT_VERSION = 1

# A run may go on under other values of these: they do not change what it trains on or how.
_HARMLESS = ("run.", "wandb.", "launch.", "sharding.", "eval.batch_size")
_LOCK = ".lock"


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.yaml"
        self.metrics = root / "metrics.jsonl"
        self.model = root / "model"
        self.initial_model = root / "initial"
        self._summary = root / "summary.json"

    def is_run(self) -> bool:
        """A `config.yaml` alone could be a user's own recipe."""
        return self.config.exists() and (self.root / "traces").is_dir()

    def traces(self, stage: str) -> Path:
        return self.root / "traces" / f"{stage}.jsonl"

    def stage(self, name: str) -> Path:
        return self.root / "stages" / name

    def finished(self) -> list[dict[str, Any]]:
        """The `stages` of the summary. A stage counts as done once it is listed there."""
        if not self._summary.exists():
            return []
        summary = json.loads(self._summary.read_text(encoding="utf-8"))
        if summary["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.root} was written by a newer forkwise; upgrade to open it")
        return list(summary["stages"])

    def finish(self, stage: Mapping[str, Any]) -> None:
        summary = {"format_version": FORMAT_VERSION, "stages": [*self.finished(), stage]}
        _replace(self._summary, json.dumps(summary, indent=2) + "\n")

    def drop_unfinished_metrics(self) -> None:
        """A stage that was interrupted starts again, and would log its steps twice."""
        done = {stage["name"] for stage in self.finished()}
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        whole = [line for line in text.splitlines(keepends=True) if line.endswith("\n")]
        _replace(self.metrics, "".join(row for row in whole if json.loads(row)["stage"] in done))


@contextmanager
def open_run(config: Config) -> Iterator[RunFolder]:
    """Make the run's folder, or take up the one that the same config left."""
    folder = RunFolder(Path(config.run.dir))
    folder.root.mkdir(parents=True, exist_ok=True)
    if not folder.is_run() and any(p.name != _LOCK for p in folder.root.iterdir()):
        raise UserError(f"run.dir: {folder.root} holds other files, and is not a run folder")
    lock = FileLock(folder.root / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"run.dir: another run is using {folder.root}") from None
    try:
        if folder.finished():
            _check_unchanged(folder, config)
        (folder.root / "traces").mkdir(exist_ok=True)
        _replace(folder.config, OmegaConf.to_yaml(asdict(config)))
        yield folder
    finally:
        lock.release()


@contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` once it is whole."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    shutil.rmtree(path, ignore_errors=True)
    partial.rename(path)


def _check_unchanged(folder: RunFolder, config: Config) -> None:
    stored = load_config(str(folder.config))
    before, now = dict(flatten(asdict(stored))), dict(flatten(asdict(config)))
    changed = [
        key
        for key in before | now
        if before.get(key) != now.get(key) and not key.startswith(_HARMLESS)
    ]
    if not changed and list(stored.stages) != list(config.stages):
        changed = ["the order of stages"]
    if changed:
        raise UserError(
            f"{folder.root} holds a run with other settings: {', '.join(changed)}. "
            "Choose another run.dir, or delete that folder."
        )


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
