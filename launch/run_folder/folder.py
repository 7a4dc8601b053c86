"""The folder that holds everything a run writes."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from forkwise.configs.load import read_stored_config
from forkwise.configs.schema import Config
from forkwise.data.problems import Problem, trace_row
from forkwise.errors import UserError
from forkwise.launch.run_folder.metrics_file import MetricsFile
from forkwise.models.files import model_files
from forkwise.rl.checkpoint import latest_checkpoint, read_progress
from forkwise.storage.files import FORMAT_VERSION, read_versioned, write_rows
from forkwise.storage.manifest import digest
from forkwise.storage.ownership import Output

PUT_BACK = "Put it back from a copy, or start again in another run.dir."


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.yaml"
        self.traces = root / "traces"
        self.metrics = root / "metrics.jsonl"
        self.model = root / "model"
        self.initial_model = root / "initial"
        self.report = root / "report.html"
        self.export = root / "export"
        self.slurm = root / "slurm"
        self.stop = root / "stop"
        self.summary = root / "summary.json"
        self.records = root / ".forkwise"
        self.export_source = self.records / "export-source"  # which model the export was made from
        self.in_progress = self.records / "in-progress"  # exists until a run's last step is done

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands from training in this folder, or exporting from it."""
        try:
            lock = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"run.dir: another run is using {self.root}") from None
        with lock:
            yield

    def output(self, path: Path) -> Output:
        """Return a file or folder of this run as an `Output`, which knows what forkwise wrote."""
        name = ".".join(path.relative_to(self.root).parts)
        return Output(path, self.records / f"{name}.json")

    def write_report(self, page: str) -> None:
        """Write `report.html`, which the run and a `report` command may do at the same moment."""
        with FileLock(self.records / "report.lock"):  # or one would remove the other's draft
            self.output(self.report).write_text(page)

    def digests(self, model: Path) -> dict[str, str]:
        """Return the SHA-256 of each file of one of this run's models, as it was saved."""
        written = self.output(model).written()
        if written and model != self.model:  # only the final model may be partly recorded
            return written
        unrecorded = [n for n in model_files(model) if n not in written and (model / n).is_file()]
        return written | {name: digest(model / name) for name in unrecorded}

    def metrics_file(self) -> MetricsFile:
        return MetricsFile(self.output(self.metrics))

    def stage(self, name: str) -> Path:
        return self.root / "stages" / name

    def stage_model(self, name: str) -> Path:
        return self.stage(name) / "model"

    def full_step(self, merge: str) -> Output:
        """Locate a merge's result at a step of 1, which exists while its step is being chosen."""
        return self.output(self.stage(merge) / ".forkwise-whole")

    def conflict_report(self, name: str) -> list[Path]:
        return [self.stage(name) / file for file in ("conflicts.json", "conflicts.svg")]

    def rollouts(self, stage: str) -> Path:
        return self.stage(stage) / "rollouts.jsonl"

    def samples(self, stage: str) -> Path:
        return self.stage(stage) / "samples"

    def checkpoints(self, stage: str) -> Path:
        return self.stage(stage) / "checkpoints"

    def begun(self) -> dict[str, dict[str, Any]]:
        """Return the finished stages by name, followed by any stage that has a checkpoint."""
        stages = self.finished()
        for path in self.root.glob("stages/*"):
            if path.name in stages or not latest_checkpoint(
                checkpoints := self.checkpoints(path.name)
            ):
                continue
            if not self.config.is_file() or path.name in self.planned():  # else it is a backup
                stages[path.name] = {"kind": "unfinished", "data": read_progress(checkpoints).data}
        return stages

    def stored_config(self) -> Config:
        with reading(self.config, PUT_BACK):
            return read_stored_config(self.config)

    def planned(self) -> list[str]:
        """List the stages of the stored config, each followed by its merge."""
        return with_merges(self.stored_config().stages)

    def trace_file(self, stage: str) -> Path:
        return self.traces / f"{stage}.jsonl"

    def write_traces(self, stage: str, traces: Iterable[Problem]) -> None:
        with self.output(self.trace_file(stage)).file() as draft:
            write_rows(draft, map(trace_row, traces))

    def trace_texts(self, stage: str) -> list[str]:
        advice = f"To start that stage again, delete it and {self.checkpoints(stage)}"
        return [row["text"] for row in read_rows(self.trace_file(stage), advice)]

    def finished(self) -> dict[str, dict[str, Any]]:
        """Return the summary's stages by name. A stage is listed once its model is complete.

        Its `eval` is None until it has been evaluated.
        """
        return self._read()[1]

    def pruned(self) -> list[str]:
        """List the finished stages and merges whose models `run.keep_models` has removed."""
        return [name for name, stage in self.finished().items() if stage.get("pruned")]

    def initial(self) -> dict[str, dict[str, Any]]:
        """Return the initial model's `retention` scores and their `data` digests, by label."""
        return self._read()[0]

    def scores(self) -> dict[str, dict[str, dict[str, float]]]:
        """Return every model's score on every task and retention set."""
        models = {"initial": self.initial(), **self.finished()}.items()
        return {name: model["retention"] for name, model in models if model.get("retention")}

    def record(self, name: str, **fields: Any) -> None:
        initial, stages = self._read()
        stages.setdefault(name, {"name": name}).update(fields)
        self._write(initial, stages)

    def record_initial(self, **additions: Mapping[str, Any]) -> None:
        initial, stages = self._read()
        self._write({key: {**known, **additions[key]} for key, known in initial.items()}, stages)

    def forget_initial(self) -> None:
        """Delete the initial model's scores, since it may change until a stage has begun."""
        (summary := self.output(self.summary)).check()
        summary.remove()

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        initial: dict[str, Any] = {"retention": {}, "data": {}}
        if not self.summary.exists():
            return initial, {}
        with read_versioned(self.summary, partial(_damaged, self.summary, PUT_BACK)) as summary:
            stored = summary.get("initial", initial)
            _require(stored, *initial)
            for stage in summary["stages"]:
                _require(stage, "name", "kind", "eval")
                _require(stage, "merge" if stage["kind"] == "merge" else "data")
                if stage["eval"] is not None:
                    _require(stage["eval"], "problems")
            return stored, {stage["name"]: stage for stage in summary["stages"]}

    def _write(self, initial: Mapping[str, Any], stages: Mapping[str, Any]) -> None:
        summary = json.loads(self.summary.read_bytes()) if self.summary.exists() else {}
        summary.update(format_version=FORMAT_VERSION, initial=initial, stages=[*stages.values()])
        self.output(self.summary).amend(json.dumps(summary, indent=2) + "\n")

    def saved_steps(self) -> dict[str, float]:
        """Return each begun stage's last saved step, which is infinite for a finished stage."""
        return {
            name: len(read_progress(self.checkpoints(name)).metrics)
            if stage["kind"] == "unfinished"
            else math.inf
            for name, stage in self.begun().items()
        }


def merge_name(stage: str) -> str:
    return f"{stage}-merged"


def with_merges(stages: Iterable[str]) -> list[str]:
    return [name for stage in stages for name in (stage, merge_name(stage))]


def _require(entry: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if key not in entry:
            raise ValueError(f"an entry has no `{key}`")


def read_rows(path: Path, advice: str) -> list[dict[str, Any]]:
    with reading(path, advice):
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines()]


@contextmanager
def reading(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {advice}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, advice, error) from error


def _damaged(path: Path, advice: str, error: Exception) -> UserError:
    return UserError(f"{path} is damaged: {str(error).rstrip('.')}. {advice}")
