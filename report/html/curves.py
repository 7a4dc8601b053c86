"""The charts of a stage's training and validation metrics, for one run or for several."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from forkwise.data.response import Row
from forkwise.report.html.charts import Chart, Line, Point, downsample, line_chart
from forkwise.report.record import TrainingRecord

STYLES = 6  # how many colours and dash patterns the style sheet has

_VALIDATION, _PART = "validation/", "reward/"
_MAX_PARTS = 24
_FEW = 12  # a line of this many points has a dot at each
_TITLES = {
    "reward": "Reward",
    "accuracy": "Accuracy",
    "critical_path": "Critical path",
    "latency": "Latency",
    "total_tokens": "Tokens in all",
    "spawn_rate": "Spawn rate",
    "truncation_rate": "Truncated",
    "unscored_rate": "Rollouts with no score",
    "kl": "KL",
    "entropy": "Entropy",
}
_SHARES = ("accuracy", "spawn_rate", "truncation_rate", "unscored_rate")


def stage_curves(stage: TrainingRecord) -> list[Chart]:
    """Chart each metric of a stage, with its validation scores on top of its training curve."""
    charts = []
    for key, title in _titles([stage]).items():
        lines = [
            (Line("training", (), "training"), stage, key),
            (Line("validation", (), "s0", dots=True), stage, _VALIDATION + key),
        ]
        charts += _chart(title, key, lines)
    return charts


def compared_curves(stages: Mapping[Line, TrainingRecord]) -> list[Chart]:
    """Chart each metric of several runs' stages, each in the style of its empty line."""
    scores, curves = [], []
    for key, title in _titles([*stages.values()]).items():
        dotted = [(replace(line, dots=True), s, _VALIDATION + key) for line, s in stages.items()]
        scores += _chart(f"{title} (validation)", key, dotted)
        curves += _chart(title, key, [(line, stage, key) for line, stage in stages.items()])
    return scores + curves


def _titles(stages: Sequence[TrainingRecord]) -> dict[str, str]:
    """Choose the metrics to chart, and title them."""
    rows = [row for stage in stages for row in stage.metrics]
    parts = sorted({key for row in rows for key in row if key.startswith(_PART)})
    # GRPO's loss says little, and latency is the critical path unless `latency` settings are given.
    titles = {"reward": "Reward"} if any("reward" in row for row in rows) else {"loss": "Loss"}
    titles |= {key: f"Reward part: {key.removeprefix(_PART)}" for key in parts[:_MAX_PARTS]}
    titles |= _TITLES
    twins = [(f"{split}latency", f"{split}critical_path") for split in ("", _VALIDATION)]
    if all(row[key] == row.get(twin) for key, twin in twins for row in rows if key in row):
        del titles["latency"]
    if not any(row.get("unscored_rate") for row in rows):
        del titles["unscored_rate"]
    return titles


def _chart(
    title: str, key: str, sources: Iterable[tuple[Line, TrainingRecord, str]]
) -> list[Chart]:
    """Draw each line from a stage's metric. The list is empty if no stage has logged its own."""
    lines, marks, broken = [], [], []
    for line, stage, logged in sources:
        points = _points(stage.metrics, logged)
        broken += [step for step, value in points if not math.isfinite(value)]
        if points := [point for point in points if math.isfinite(point[1])]:
            dots = line.dots or len(points) <= _FEW
            lines.append(replace(line, points=downsample(points), dots=dots))
        if logged.startswith(_VALIDATION):
            marks += [point for point in points if point[0] == stage.best_step]
    if not lines and not broken:
        return []
    chart = line_chart(title, "step", lines, share=key in _SHARES, marks=marks)
    note = f"{len(broken):,} not finite, from step {min(broken):,}" if broken else ""
    return [replace(chart, note=note)]


def _points(rows: Iterable[Row], key: str) -> list[Point]:
    if key == "truncation_rate":
        cut = ("status/truncated", "status/context_full")
        return [(row["step"], sum(row.get(k, 0) for k in cut)) for row in rows if cut[0] in row]
    return [(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)]
