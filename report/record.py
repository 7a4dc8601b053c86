"""The records of a run and its stages that the report and the model card are made from."""

from dataclasses import dataclass
from itertools import pairwise

from forkwise.configs.schema import Config
from forkwise.data.problems import Turn
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout


@dataclass(frozen=True)
class StageRecord:
    summary: Row  # its entry in summary.json
    rollouts: list[Rollout]
    metrics: list[Row]
    conflicts: list[Row]

    @property
    def name(self) -> str:
        return str(self.summary["name"])

    def questions(self) -> list[tuple[Turn, ...]]:
        return [rollout.problem.turns() for rollout in self.rollouts]


@dataclass(frozen=True)
class RunRecord:
    name: str
    config: Config
    stages: list[StageRecord]  # those that have been evaluated, merges included
    scores: dict[str, dict[str, Row]]  # by model and retention set

    def is_finished(self) -> bool:
        return len(self.stages) == 2 * len(self.config.stages)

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
