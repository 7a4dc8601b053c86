"""Loading a run's results for a report or a model card. It takes no lock, and writes nothing."""

import json

from forkwise.data.response import Row
from forkwise.data.rollout import Rollout
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import RunFolder, read_rows, reading
from forkwise.report.record import RunRecord, StageRecord


def load_run(folder: RunFolder) -> RunRecord:
    """Load a run as far as it has come."""
    if not folder.config.is_file():
        hint = " Name the folder above it." * (folder.root / ".." / "config.yaml").exists()
        raise UserError(f"{folder.root} is not a run folder: it has no config.yaml.{hint}")
    if not (stages := evaluated_stages(folder)):
        cause = f"{folder.summary.name} is missing, so " * (not folder.summary.exists())
        raise UserError(
            f"{folder.root}: {cause}no stage has been evaluated yet. "
            "Its `run` command goes on, or says what is wrong."
        )
    return RunRecord(folder.root.resolve().name, folder.stored_config(), stages, folder.scores())


def evaluated_stages(folder: RunFolder, *, skip_missing: bool = False) -> list[StageRecord]:
    """Load the stages that have been evaluated. An error names any unreadable file."""
    finished = folder.finished()
    metrics = folder.metrics_file().rows(complete=[*finished] == folder.planned())
    return [
        StageRecord(
            stage,
            _rollouts(folder, name, stage["eval"]),
            [row for row in metrics if row["stage"] == name and row["step"]],
            _conflicts(folder, name),
        )
        for name, stage in finished.items()
        if stage["eval"] and (folder.rollouts(name).exists() or not skip_missing)
    ]


def _rollouts(folder: RunFolder, stage: str, result: Row) -> list[Rollout]:
    advice = "Without that file, the `run` command evaluates its stage again."
    rows, rules = read_rows(path := folder.rollouts(stage), advice), folder.stored_config().threads
    if len(rows) != (count := result["problems"] * result.get("samples", 1)):
        cause = "rows are missing" if len(rows) < count else "it has too many rows"
        raise UserError(f"{path} is damaged: {cause}. {advice}")
    with reading(path, advice):
        return [Rollout.from_json(row, rules) for row in rows]


def _conflicts(folder: RunFolder, stage: str) -> list[Row]:
    if not (path := folder.conflict_report(stage)[0]).exists():
        return []
    with reading(path, "Move it away, and the report does without it."):
        return list(json.loads(path.read_bytes())["rows"])
