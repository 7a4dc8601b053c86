"""Logging metrics to `metrics.jsonl`, and to W&B as one more sink.

On W&B a pipeline is a group, with a run for each stage and its merge, and a last run over all.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any

from forkwise.configs.load import flatten
from forkwise.configs.schema import Config
from forkwise.data.response import Row
from forkwise.launch.run_folder.folder import RunFolder, with_merges
from forkwise.launch.tracking.wandb import WandbGroup
from forkwise.models.files import is_moment
from forkwise.report.html.page import pick_varied
from forkwise.report.record import RunRecord
from forkwise.storage.files import files_in

_SAMPLES = 16  # rollouts logged for each model
_SAMPLE_COLUMNS = ("question", "answer", "text", "correct", "critical_path", "total_tokens")

_log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, config: Config, folder: RunFolder, group: WandbGroup) -> None:
        self._config, self._group = config, group
        self._metrics = folder.metrics_file()
        self._logged = self._metrics.rewind(folder.saved_steps())

    def log_step(
        self,
        stage: str,
        step: int,
        metrics: Mapping[str, float],
        alarms: Mapping[str, str],
        *,
        again: bool = False,
    ) -> None:
        """Log a training step's metrics, and the message of each alarm that it raised.

        With `again`, the step is replayed from a checkpoint, so W&B and the user have seen it.
        """
        metrics = {**metrics, **{f"alarm/{name}": 1 for name in alarms}}
        if (stage, step) not in self._logged:
            self._metrics.append(stage, step, metrics)
        if again:
            return
        for message in alarms.values():
            _log.warning("%s, step %d: %s", stage, step, message)

        def send(run: Any) -> None:
            for name, message in alarms.items():
                title = f"{name} in {stage}"[:63]  # W&B's limit
                run.alert(title, f"Step {step}: {message}", "WARN")
            run.log({f"{stage}/{key}": value for key, value in {"step": step, **metrics}.items()})

        self._group.send(stage, send)

    def log_evaluation(self, stage: str, name: str, result: Row) -> None:
        """Log the evaluation of the model `name`, which is `stage` or its merge."""
        section = "eval" if name == stage else "eval-merged"
        row = {f"{section}/{key}": value for key, value in _scalars(result).items()}
        self._group.send(stage, lambda run: run.log(row))

    def log_conflicts(self, stage: str, rows: Sequence[Row]) -> None:
        self._group.send(stage, lambda run: run.log({f"conflicts/{stage}": _table(rows)}))

    def log_model(self, stage: str, name: str, model: Path, result: Row) -> None:
        if not self._config.wandb.artifacts:
            return
        names = with_merges(self._config.stages)
        before = names[: names.index(name)]
        parents = [self._artifact_name(each) for each in before[-1 if name == stage else -2 :]]
        metadata = {"parents": parents, "base_model": self._config.model.name, **_scalars(result)}

        def send(run: Any) -> None:
            import wandb

            # Offline, W&B records no inputs. In a sweep, this very run made the parent.
            if name == stage and parents and not (run.offline or self._group.in_sweep):
                try:
                    run.use_artifact(f"{parents[0]}:latest")
                except wandb.Error as error:
                    _log.warning("W&B does not have the model before %s (%s).", stage, error)
            artifact = wandb.Artifact(self._artifact_name(name), "model", metadata=metadata)
            for file in filterfalse(is_moment, files_in(model)):
                artifact.add_file(str(model / file), file, policy="immutable", skip_cache=True)
            self._group.upload(run, artifact)

        self._group.send(stage, send)

    def log_pipeline(self, record: RunRecord, page: str) -> None:
        evaluations = {stage.name: _scalars(stage.summary["eval"]) for stage in record.stages}
        samples = [
            {"stage": stage.name} | {key: row[key] for key in _SAMPLE_COLUMNS}
            for stage in record.stages
            for row in (stage.rollouts[i].to_json() for i in pick_varied(stage.outlines, _SAMPLES))
        ]

        benchmarks = _benchmark_scalars(record.stages[-1].summary.get("benchmarks", {}))

        def send(run: Any) -> None:
            from wandb import Html

            first_step = -1 if "initial" in record.scores else 0
            for step, (name, scores) in enumerate(record.scores.items(), first_step):
                metrics = evaluations.get(name, {}) | dict(flatten(scores))
                row = {"step": step, "stage": name, **metrics}
                run.log({f"stage-eval/{key}": value for key, value in row.items()})
            report = Html(page, inject=False, data_is_not_path=True)
            run.log({"samples": _table(samples), "report": report, **benchmarks})

        self._group.send_summary(send, json.dumps([evaluations | benchmarks, record.scores]))

    def _artifact_name(self, name: str) -> str:
        return re.sub(r"[^\w.-]", "_", f"{self._group.name}-{name}", flags=re.ASCII)[-128:]


@contextmanager
def tracking(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    group, exit_code = WandbGroup(config, folder), 1
    try:
        yield Tracker(config, folder, group)
        exit_code = 0
    finally:
        group.finish(exit_code)


def _scalars(result: Row) -> dict[str, float]:
    return {key: value for key, value in result.items() if isinstance(value, float | int)}


def _benchmark_scalars(scores: Mapping[str, Row]) -> dict[str, float]:
    """Name each benchmark's metrics, and below them those of its baseline with the speed-up."""
    nested: Row = {label: _scalars(score) for label, score in scores.items()}
    for label, score in scores.items():
        for name, baseline in score.get("baselines", {}).items():
            speed_up = baseline["comparison"]["speed_up"]["value"]
            nested[label][name] = _scalars(baseline) | {"speed_up": speed_up}
    return dict(flatten(nested, "benchmarks/"))


def _table(rows: Sequence[Row]) -> Any:
    from wandb import Table

    return Table([*rows[0]], [[*row.values()] for row in rows])
