"""Loading a run's results for a report or a model card. It takes no lock, and writes nothing."""

import json
import re
from dataclasses import replace
from pathlib import Path

from forkwise.data.response import Row
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import RunFolder, reading
from forkwise.launch.run_folder.rollouts import StoredRollouts
from forkwise.report.record import RunRecord, StageRecord, TrainingRecord


def load_run(folder: RunFolder) -> RunRecord:
    """Load a run as far as it has come, which may be the middle of its first stage."""
    if not folder.config.is_file():
        hint = " Name the folder above it." * (folder.root / ".." / "config.yaml").exists()
        raise UserError(f"{folder.root} is not a run folder: it has no config.yaml.{hint}")
    if folder.model.is_dir() and not folder.summary.exists():
        raise UserError(f"{folder.summary} is missing. Put it back from a copy.")
    config, finished = folder.stored_config(), folder.finished()
    metrics = _metrics(folder, finished)
    training = {
        name: _training(folder, name, metrics.get(name, []), finished.get(name))
        for name in config.stages
        if name in metrics or name in finished
    }
    stages = [_stage(folder, stage, metrics) for stage in finished.values() if stage["eval"]]
    return RunRecord(folder.root.resolve().name, config, stages, folder.scores(), training)


def with_benchmarks(folder: RunFolder, run: RunRecord) -> RunRecord:
    """Add the final model's answers to each benchmark, which only a comparison needs."""
    records = {}
    for label, score in run.benchmark_scores().items():
        rollouts = _rollouts(folder, folder.root / score["rollouts"], score)
        summary = {"name": f"on {label}", "eval": score}
        records[label] = StageRecord(summary, rollouts, [], [], rollouts.outlines())
    return replace(run, benchmarks=records)


def evaluated_stages(folder: RunFolder, *, skip_missing: bool = False) -> list[StageRecord]:
    """Load the stages that have been evaluated. An error names any unreadable file."""
    metrics = _metrics(folder, finished := folder.finished())
    return [
        _stage(folder, stage, metrics)
        for name, stage in finished.items()
        if stage["eval"] and (folder.rollouts(name).exists() or not skip_missing)
    ]


def _metrics(folder: RunFolder, finished: dict[str, Row]) -> dict[str, list[Row]]:
    stages: dict[str, list[Row]] = {}
    for row in folder.metrics_file().rows(complete=[*finished] == folder.planned()):
        stages.setdefault(row["stage"], []).append(row)
    return stages


def _stage(folder: RunFolder, summary: Row, metrics: dict[str, list[Row]]) -> StageRecord:
    name = summary["name"]
    rollouts = _rollouts(folder, folder.rollouts(name), summary["eval"])
    steps = [row for row in metrics.get(name, []) if row["step"]]
    return StageRecord(summary, rollouts, steps, _conflicts(folder, name), rollouts.outlines())


def _training(
    folder: RunFolder, name: str, metrics: list[Row], summary: Row | None
) -> TrainingRecord:
    best_so_far = max(_by_step(folder.checkpoints(name), "best-", ""), default=None)
    return TrainingRecord(
        name,
        metrics,
        summary.get("best_step") if summary else best_so_far,
        _by_step(folder.samples(name), "train-", ".jsonl"),
        _by_step(folder.samples(name), "validation-", ".jsonl"),
    )


def _by_step(parent: Path, prefix: str, suffix: str) -> dict[int, Path]:
    """Find the paths that are named after a step, in order."""
    found = (re.fullmatch(f"{prefix}([0-9]+){suffix}", path.name) for path in parent.glob("*"))
    return dict(sorted((int(name[1]), parent / name[0]) for name in found if name))


def _rollouts(folder: RunFolder, path: Path, score: Row) -> StoredRollouts:
    count = score["problems"] * score.get("samples", 1)
    return StoredRollouts(path, count, folder.stored_config().threads)


def _conflicts(folder: RunFolder, stage: str) -> list[Row]:
    if not (path := folder.conflict_report(stage)[0]).exists():
        return []
    with reading(path, "Move it away, and the report does without it."):
        return list(json.loads(path.read_bytes())["rows"])
