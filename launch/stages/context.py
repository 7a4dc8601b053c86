"""The config, inputs, folder and tracker that every step of the pipeline shares."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from forkwise.configs.schema import Config
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import Paused
from forkwise.launch.distributed.cluster import Cluster
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.tracking.tracker import Tracker


@dataclass(frozen=True)
class RunContext:
    config: Config
    inputs: Inputs
    folder: RunFolder
    tracker: Tracker
    cluster: Cluster | None  # the other ranks, if a launcher started them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_sampling()

    def stop_sampling(self) -> None:
        """End the processes that sample on vLLM, if any. They start again when they are needed."""

    def model(self, name: str) -> Path:
        return self.folder.stage_model(name)

    def reasoner(self, model: Path) -> Reasoner:
        return Reasoner(model, seed=self.config.seed, engine=self.config.engine)

    def begin(self) -> float:
        """Return the start time of a step of the pipeline, or raise `Paused` if asked to stop."""
        if self.folder.stop.exists():
            raise Paused
        return time.monotonic()

    def record(self, name: str, kind: str, began: float, **details: Any) -> None:
        """Add a finished stage to the summary, as not yet evaluated."""
        model = self.model(name).relative_to(self.folder.root).as_posix()
        seconds = round(time.monotonic() - began, 1)
        self.folder.record(name, kind=kind, model=model, eval=None, seconds=seconds, **details)
