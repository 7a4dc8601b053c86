"""One stage's work, as it is handed to each rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkwise.configs.schema import Config, Stage
from forkwise.data.problems import Problem
from forkwise.data.trace import Trace

Log = Callable[[int, dict[str, float]], None]  # a step and its metrics


@dataclass(frozen=True)
class Checkpointing:
    checkpoints: Path
    stop: Path  # once this file exists, the stage saves a checkpoint and pauses
    data: str  # the digest of its problems


@dataclass(frozen=True)
class StageSpec:
    config: Config
    name: str
    problems: Sequence[Problem]  # for GRPO
    start: Path
    out: Path
    traces: Sequence[Trace] = ()  # for SFT
    resuming: Checkpointing | None = None

    @property
    def stage(self) -> Stage:
        return self.config.stages[self.name]
