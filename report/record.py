"""The records of a run and its stages that the reports and the model card are made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from forkwise.configs.schema import Config
from forkwise.data.problems import Turn
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout


@dataclass(frozen=True)
class StageRecord:
    """A stage or a merge that has been evaluated, or the final model on one benchmark."""

    summary: Row  # its entry in summary.json
    rollouts: Sequence[Rollout]  # each is read from the disk when it is asked for
    metrics: list[Row]
    conflicts: list[Row]
    outlines: Sequence[Rollout] = ()  # the same rollouts in memory, with no text or tokens

    @property
    def name(self) -> str:
        return str(self.summary["name"])

    def questions(self) -> list[tuple[Turn, ...]]:
        return [rollout.problem.turns() for rollout in self.outlines]


@dataclass(frozen=True)
class TrainingRecord:
    """What a stage has logged and sampled so far."""

    name: str
    metrics: list[Row]  # by step, from the validation at step 0 if there is one
    best_step: int | None
    train_files: dict[int, Path]  # by step. A stage that is training may remove any of them.
    validation_files: dict[int, Path]

    @property
    def step(self) -> int:
        return max((int(row["step"]) for row in self.metrics), default=0)

    def alarms(self) -> list[str]:
        """List the alarms that the stage has raised, each with its first step."""
        steps = {key: row["step"] for row in reversed(self.metrics) for key in row}
        raised = sorted((step, key) for key, step in steps.items() if key.startswith("alarm/"))
        return [f"{key.removeprefix('alarm/')} (step {step:,})" for step, key in raised]


@dataclass(frozen=True)
class RunRecord:
    name: str
    config: Config
    stages: list[StageRecord]  # those that have been evaluated, merges included
    scores: dict[str, dict[str, Row]]  # by model and retention set
    training: dict[str, TrainingRecord] = field(default_factory=dict)  # the stages that have begun
    benchmarks: dict[str, StageRecord] = field(default_factory=dict)  # if they were asked for

    def is_finished(self) -> bool:
        return len(self.stages) == 2 * len(self.config.stages)

    def benchmark_scores(self) -> dict[str, Row]:
        """Return the latest model's `eval` object on each benchmark that it has been scored on."""
        return dict(self.stages[-1].summary.get("benchmarks", {})) if self.stages else {}

    def progress(self) -> str:
        """Say how far an unfinished run has come, in a sentence."""
        if not self.training:
            return "No step has been logged yet."
        latest = [*self.training.values()][-1]
        steps = self.config.stages[latest.name].steps
        return f"Stage {latest.name} is at step {latest.step:,} of {steps:,}."

    def comparable(self) -> list[StageRecord]:
        """List the stages that were evaluated on the same problems as the last one."""
        return [stage for stage in self.stages if stage.questions() == self.stages[-1].questions()]

    def before_and_after(self) -> dict[str, StageRecord]:
        """Return by title the stage that RL started from, or else the first, and the last one."""
        stages = self.comparable()
        last = stages[-1]
        starts = [start for start, stage in pairwise(stages) if stage.summary["kind"] == "grpo"]
        if starts:
            return {f"Before RL ({starts[0].name})": starts[0], f"After RL ({last.name})": last}
        return {stage.name: stage for stage in (stages[0], last)}
