"""The folder that holds everything a run writes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from forkwise.configs.errors import UserError
from forkwise.configs.recipe import read_stored_config
from forkwise.data.checkpoints import latest, read_progress
from forkwise.data.files import replace_text, write_rows
from forkwise.data.ownership import Output
from forkwise.data.problems import Problem, trace_row
from forkwise.report.record import RunRecord, StageRecord

FORMAT_VERSION = 1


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
        self._summary = root / "summary.json"

    def output(self, path: Path) -> Output:
        """A file or folder of this run, with the record of what forkwise wrote there."""
        name = ".".join(path.relative_to(self.root).parts)
        return Output(path, self.root / ".forkwise" / f"{name}.json")

    def stage(self, name: str) -> Path:
        return self.root / "stages" / name

    def rollouts(self, stage: str) -> Path:
        return self.stage(stage) / "rollouts.jsonl"

    def checkpoints(self, stage: str) -> Path:
        return self.stage(stage) / "checkpoints"

    def begun(self) -> dict[str, dict[str, Any]]:
        """The finished stages, and then the one that has a checkpoint."""
        stages = self.finished()
        for path in self.root.glob("stages/*"):
            if path.name not in stages and latest(checkpoints := self.checkpoints(path.name)):
                stages[path.name] = {"kind": "unfinished", "data": read_progress(checkpoints).data}
        return stages

    def trace_file(self, stage: str) -> Path:
        return self.traces / f"{stage}.jsonl"

    def write_traces(self, stage: str, traces: Iterable[Problem]) -> None:
        write_rows(self.trace_file(stage), map(trace_row, traces))

    def trace_texts(self, stage: str) -> list[str]:
        return [row["text"] for row in _rows(self.trace_file(stage))]

    def finished(self) -> dict[str, dict[str, Any]]:
        """The summary's stages by name. A stage is listed once its model is whole.

        Its `eval` is None until that has run too.
        """
        return self._read()[1]

    def initial(self) -> dict[str, dict[str, Any]]:
        """The first model's `retention` scores, and the digests of their `data`, by label."""
        return self._read()[0]

    def scores(self) -> dict[str, dict[str, dict[str, float]]]:
        """Every model's score on every task and retention set."""
        models = {"initial": self.initial(), **self.finished()}
        return {
            name: model["retention"] for name, model in models.items() if model.get("retention")
        }

    def as_record(self) -> RunRecord:
        """As far as the run has come."""
        if not self.config.is_file():
            hint = (
                " Name the folder above it." if (self.root / ".." / "config.yaml").exists() else ""
            )
            raise UserError(f"{self.root} is not a run folder: it has no config.yaml.{hint}")
        metrics = _rows(self.metrics) if self.metrics.exists() else []
        stages = [
            StageRecord(
                stage,
                _rows(self.rollouts(name)),
                [row for row in metrics if row["stage"] == name],
                self._conflicts(name),
            )
            for name, stage in self.finished().items()
            if stage["eval"]
        ]
        for stage in stages:
            if len(stage.rollouts) != stage.summary["eval"]["problems"]:
                raise UserError(f"{self.rollouts(stage.name)} is damaged: rows are missing")
        if not stages:
            raise UserError(f"{self.root}: no stage has been evaluated yet")
        return RunRecord(
            self.root.resolve().name, read_stored_config(self.config), stages, self.scores()
        )

    def _conflicts(self, stage: str) -> list[dict[str, Any]]:
        path = self.stage(stage) / "conflicts.json"
        return list(_parsed(path, path.read_bytes())["rows"]) if path.exists() else []

    def record(self, name: str, **fields: Any) -> None:
        initial, stages = self._read()
        stages.setdefault(name, {"name": name}).update(fields)
        self._write(initial, stages)

    def record_initial(self, **additions: Mapping[str, Any]) -> None:
        initial, stages = self._read()
        self._write({key: {**known, **additions[key]} for key, known in initial.items()}, stages)

    def forget_initial(self) -> None:
        """While no stage has begun, the first model may still change."""
        self._summary.unlink(missing_ok=True)

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        initial: dict[str, Any] = {"retention": {}, "data": {}}
        if not self._summary.exists():
            return initial, {}
        try:
            summary = json.loads(self._summary.read_text(encoding="utf-8"))
            if summary["format_version"] <= FORMAT_VERSION:
                return summary.get("initial", initial), {s["name"]: s for s in summary["stages"]}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._summary} is damaged: {error}") from error
        raise UserError(f"{self.root} was written by a newer forkwise; upgrade to open it")

    def _write(self, initial: Mapping[str, Any], stages: Mapping[str, Any]) -> None:
        summary = {
            "format_version": FORMAT_VERSION,
            "initial": initial,
            "stages": [*stages.values()],
        }
        replace_text(self._summary, json.dumps(summary, indent=2) + "\n")

    def drop_unfinished_metrics(self) -> None:
        """Those of an interrupted stage come back from its checkpoint, as far as that goes."""
        done = self.finished()
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        whole = [line for line in text.splitlines(keepends=True) if line.endswith("\n")]
        replace_text(
            self.metrics, "".join(row for row in whole if json.loads(row)["stage"] in done)
        )


def merge_name(stage: str) -> str:
    return f"{stage}-merged"


def _rows(path: Path) -> list[dict[str, Any]]:
    """Without a last line that a run is still writing."""
    return [_parsed(path, line) for line in path.read_bytes().split(b"\n")[:-1]]


def _parsed(path: Path, text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
