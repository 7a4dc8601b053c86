"""A GRPO step's experience: trees sampled on each rank, and rewarded across all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from accelerate.utils import gather_object
from transformers import PreTrainedModel

from forkwise.configs.schema import Config, GrpoStage
from forkwise.data.problems import Problem
from forkwise.data.text import conclusion
from forkwise.data.trace import Status, Trace, critical_path, total_tokens, widths
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.local import LocalDecoder
from forkwise.engine.scheduler import run_episodes
from forkwise.rewards.reward import Outcome, group_advantages, group_rewards
from forkwise.tasks.task import Task, judge_episode


@dataclass(frozen=True)
class Judged:
    rewards: list[float]  # of this rank's traces
    advantages: list[float]
    metrics: dict[str, float]  # over all ranks


@dataclass(frozen=True)
class Rollouts:
    """Problems are named by their index. Those of one group are neighbours, in rank order."""

    config: Config
    stage: GrpoStage
    task: Task
    problems: Sequence[Problem]
    vocabulary: ModelVocabulary

    def sample(self, model: PreTrainedModel, indices: Sequence[int]) -> list[Trace]:
        prompts = {i: self.vocabulary.prompt(self.problems[i].question) for i in set(indices)}
        decoder = LocalDecoder(model, self.vocabulary, self.stage.temperature)
        return run_episodes(
            decoder,
            self.vocabulary,
            [prompts[index] for index in indices],
            self.config.threads,
            mask_limits=False,
        )

    def judge(self, traces: Sequence[Trace], indices: Sequence[int], rank: int) -> Judged:
        """A collective: a group may be spread over several ranks."""
        mine = [
            (self._outcome(trace, self.problems[index]), trace.status, widths(trace.root))
            for trace, index in zip(traces, indices, strict=True)
        ]
        outcomes, statuses, forks = zip(*gather_object(mine), strict=True)
        rewards: list[float] = []
        advantages: list[float] = []
        for start in range(0, len(outcomes), self.stage.rollouts):
            group = group_rewards(outcomes[start : start + self.stage.rollouts], self.config.reward)
            rewards += group
            advantages += group_advantages(group)
        metrics = {
            "accuracy": fmean(outcome.correct for outcome in outcomes),
            "critical_path": fmean(outcome.latency for outcome in outcomes),
            "total_tokens": fmean(outcome.tokens for outcome in outcomes),
            "spawn_rate": fmean(map(bool, forks)),
            **{f"status/{status}": statuses.count(status) / len(statuses) for status in Status},
        }
        own = slice(rank * len(traces), (rank + 1) * len(traces))
        return Judged(rewards[own], advantages[own], metrics)

    def _outcome(self, trace: Trace, problem: Problem) -> Outcome:
        ending = conclusion(trace.root, self.vocabulary)
        correct = judge_episode(self.task, problem, trace.status, ending)
        return Outcome(correct, critical_path(trace.root), total_tokens(trace.root))
