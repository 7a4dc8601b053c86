"""The W&B runs of one pipeline, of which one is open at a time. No failure here stops training."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any
from uuid import uuid4

from forkwise.configs.schema import Config
from forkwise.launch.run_folder.folder import RunFolder

_PATIENCE = 30  # seconds to wait for W&B to start a run
_TO_FINISH = 120  # seconds to wait for it to take the rest of one
_SLOWEST_UPLOAD = 10**6  # bytes a second
_SUMMARY_RUN = "stage-eval"  # no stage can have this name
_OLD_MODE_NAMES = {"dryrun": "offline", "run": "online"}

_log = logging.getLogger(__name__)

Action = Callable[[Any], object]  # takes a W&B run


class WandbGroup:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self.in_sweep = bool(os.environ.get("WANDB_SWEEP_ID"))
        self._mode = _mode(config.wandb.mode, self.in_sweep)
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

    def upload(self, run: Any, artifact: Any) -> None:
        """Log an artifact, and wait for it, as finishing the run would cut its upload short."""
        from wandb.sdk.artifacts.exceptions import WaitTimeoutError

        logged = run.log_artifact(artifact)
        try:
            if self._mode == "online":
                logged.wait(_TO_FINISH + artifact.size // _SLOWEST_UPLOAD)
        except WaitTimeoutError:
            _log.warning("W&B is too slow to take %s, so later stages log offline.", artifact.name)
            self._mode = "offline"

    def finish(self, exit_code: int = 0) -> None:
        if self._open is None:
            return
        (_, run), self._open = self._open, None
        try:
            run.finish(exit_code)
        except TimeoutError:
            _log.warning(
                "W&B lacks part of a run. To send it: wandb sync %s", run.settings.sync_dir
            )
        except Exception as error:
            self._disable(error)

    def _send(self, stage: str, key: str, action: Action) -> None:
        # A sweep gives one id to every run that its trial starts, so all stages share a run.
        if self._open and self._open[0] != key and not self.in_sweep:
            self.finish()
        try:
            if self._mode != "disabled":
                opened, run = self._open or (None, self._start(stage, key))
                self._open = key, run
                if opened != key:
                    run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
                action(run)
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
            "group": self.name,
            "dir": self._folder.root,
            "config": asdict(config),
            "settings": wandb.Settings(
                silent=True,
                console="off",
                init_timeout=_PATIENCE,
                finish_timeout=_TO_FINISH,
                finish_timeout_raises=True,
            ),
        }
        if not self.in_sweep:
            arguments |= {
                "id": f"{self._id}-{_digest(key)}",
                "name": stage,
                "job_type": config.stages[stage].kind if stage in config.stages else "report",
                "project": config.wandb.project or os.environ.get("WANDB_PROJECT") or "forkwise",
                "entity": config.wandb.entity,
            }
        if self._mode == "online":
            try:
                if wandb.login(prompt=False):
                    return wandb.init(mode="online", resume="allow", **arguments)
                _log.warning("Not logged in to W&B (run `wandb login`), so logging offline.")
            except (wandb.Error, OSError) as error:
                _log.warning("W&B failed (%s), so logging offline.", error)
        self._mode = "offline"
        return wandb.init(mode="offline", **arguments)


def _mode(setting: str, in_sweep: bool) -> str:
    """Choose between `wandb.mode` and WANDB_MODE. If both are set, the one that sends less wins."""
    variable = os.environ.get("WANDB_MODE", "")
    asked = {setting, _OLD_MODE_NAMES.get(variable, variable)}
    default = "online" if in_sweep else "offline"
    return next((mode for mode in ("disabled", "offline", "online") if mode in asked), default)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
