"""The W&B runs of one pipeline, of which one is open at a time. No failure here stops training."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any
from uuid import uuid4

from forkwise.configs.schema import Config
from forkwise.launch.run_folder.folder import RunFolder

_PATIENCE = 30  # seconds to wait for W&B to start a run
_SUMMARY_RUN = "stage-eval"  # no stage can have this name

_log = logging.getLogger(__name__)

Action = Callable[[Any], object]  # takes a W&B run


class WandbGroup:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._mode = config.wandb.mode
        self._open: tuple[str, Any] | None = None

    @cached_property
    def name(self) -> str:
        return f"{self._folder.root.resolve().name[:64]}-{self._id[:6]}"

    @cached_property
    def _id(self) -> str:
        """The group's id, stored in the run folder so that a resumed stage stays one W&B run."""
        if not (path := self._folder.root / "wandb-id").exists():
            self._folder.output(path).write_text(uuid4().hex[:12])
        return path.read_text().strip()

    def send(self, stage: str, action: Action) -> None:
        self._send(stage, stage, action)

    def send_summary(self, action: Action, content: str) -> None:
        """Apply `action` to a last W&B run, unless the same `content` was sent before."""
        key = _digest(f"{self._mode}/{content}")
        if not (sent := self._folder.root / "wandb" / f"sent-{key}").exists():
            self._send(_SUMMARY_RUN, key, action)
            if self._mode != "disabled":
                sent.parent.mkdir(exist_ok=True)
                sent.touch()

    def finish(self, exit_code: int = 0) -> None:
        (_, run), self._open = self._open or ("", None), None
        try:
            if run:
                run.finish(exit_code)
        except Exception as error:
            self._disable(error)

    def _send(self, stage: str, key: str, action: Action) -> None:
        if self._open and self._open[0] != key:
            self.finish()
        try:
            if self._mode != "disabled":
                self._open = self._open or (key, self._start(stage, key))
                action(self._open[1])
        except Exception as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        if self._mode != "disabled":
            _log.warning("W&B failed (%s). Metrics still go to %s.", error, self._folder.metrics)
        self._mode = "disabled"

    def _start(self, stage: str, key: str) -> Any:
        import wandb

        config = self._config
        arguments: dict[str, Any] = {
            "id": f"{self._id}-{_digest(key)}",
            "name": stage,
            "group": self.name,
            "job_type": config.stages[stage].kind if stage in config.stages else "report",
            "dir": self._folder.root,
            "project": config.wandb.project,
            "entity": config.wandb.entity,
            "config": asdict(config),
            "settings": wandb.Settings(
                silent=True, console="off", init_timeout=_PATIENCE, finish_timeout=4 * _PATIENCE
            ),
        }
        run = None
        if self._mode == "online":
            try:
                if wandb.login(prompt=False):
                    run = wandb.init(mode="online", resume="allow", **arguments)
                else:
                    _log.warning("Not logged in to W&B (run `wandb login`), so logging offline.")
            except (wandb.Error, OSError) as error:
                _log.warning("W&B failed (%s), so logging offline.", error)
        if run is None:
            self._mode, run = "offline", wandb.init(mode="offline", **arguments)
        run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        return run


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
