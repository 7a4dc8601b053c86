"""Metrics go to `metrics.jsonl`, and to W&B as one more sink."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any
from uuid import uuid4

from forkwise.configs.recipe import flatten
from forkwise.configs.schema import Config
from forkwise.data.files import replace_text
from forkwise.launch.run_folder import FORMAT_VERSION, RunFolder

_PATIENCE = 30  # seconds

_log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, folder: RunFolder, wandb_run: Any | None) -> None:
        self._path = folder.metrics
        self._wandb = wandb_run

    def log_step(
        self,
        stage: str,
        step: int,
        metrics: Mapping[str, float],
        alarms: Mapping[str, str],
        *,
        again: bool = False,
    ) -> None:
        """`alarms` has the message of each that this step raised.

        With `again`, the step is a checkpoint's, which W&B and the user have seen.
        """
        metrics = {**metrics, **{f"alarm/{name}": 1 for name in alarms}}
        row = {"format_version": FORMAT_VERSION, "stage": stage, "step": step, **metrics}
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)
        if again:
            return
        for name, message in alarms.items():
            _log.warning("%s, step %d: %s", stage, step, message)
            title = f"{name} in {stage}"[:63]  # W&B's limit
            self.send("alert", title, f"Step {step}: {message}", "WARN")
        self.send("log", {f"{stage}/{k}": v for k, v in {"step": step, **metrics}.items()})

    def log_evaluation(
        self, stage: str, index: int, result: Mapping[str, Any], retention: Mapping[str, Any]
    ) -> None:
        figures = {k: v for k, v in result.items() if isinstance(v, float)}
        row = {"step": index, "stage": stage, **figures, **dict(flatten(retention))}
        self.send("log", {f"stage-eval/{key}": value for key, value in row.items()})

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if self._wandb:
            from wandb import Table

            self.send("log", {name: Table([*rows[0]], [[*row.values()] for row in rows])})

    def send(self, method: str, *arguments: Any, **options: Any) -> None:
        """Nothing that goes wrong in W&B stops training."""
        try:
            if self._wandb:
                getattr(self._wandb, method)(*arguments, **options)
        except Exception as error:
            _log.warning("W&B failed (%s). Metrics still go to %s.", error, self._path)
            self._wandb = None


@contextmanager
def tracking(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    folder.drop_unfinished_metrics()
    run = None
    try:
        if config.wandb.mode != "disabled":
            run = _start_wandb(config, folder)
    except Exception as error:
        _log.warning("W&B failed (%s). Metrics still go to %s.", error, folder.metrics)
    tracker, code = Tracker(folder, run), 1
    for section in [*config.stages, "stage-eval"]:  # each counts its own steps
        tracker.send("define_metric", f"{section}/*", step_metric=f"{section}/step")
    try:
        yield tracker
        code = 0
    finally:
        tracker.send("finish", code)


def _start_wandb(config: Config, folder: RunFolder) -> Any:
    import wandb

    # Kept in the folder, so that a run that is taken up again stays one run on W&B.
    id_file = folder.root / "wandb-id"
    if not id_file.exists():
        replace_text(id_file, uuid4().hex[:12])
    arguments: dict[str, Any] = {
        "id": id_file.read_text(),
        "name": folder.root.name,
        "dir": folder.root,
        "project": config.wandb.project,
        "entity": config.wandb.entity,
        "config": asdict(config),
        "settings": wandb.Settings(
            silent=True, console="off", init_timeout=_PATIENCE, finish_timeout=4 * _PATIENCE
        ),
    }
    if config.wandb.mode == "online":
        try:
            if wandb.login(prompt=False):
                return wandb.init(mode="online", resume="allow", **arguments)
            _log.warning("Not logged in to W&B (run `wandb login`), so logging offline.")
        except (wandb.Error, OSError) as error:
            _log.warning("W&B failed (%s), so logging offline.", error)
    return wandb.init(mode="offline", **arguments)
