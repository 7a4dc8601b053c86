"""A GRPO step's experience: trees sampled on each rank, and rewarded across all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from accelerate.utils import gather_object
from transformers import PreTrainedModel

from forkwise.configs.schema import Config, GrpoStage
from forkwise.data.latency import latency
from forkwise.data.problems import Problem
from forkwise.data.text import conclusion
from forkwise.data.trace import Status, Trace, critical_path, depth, forks, total_tokens
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.data.waste import has_duplicate_threads, has_empty_thread
from forkwise.engine.decoder import Decoder
from forkwise.engine.local import LocalDecoder
from forkwise.engine.precision import compute_dtype, weights_in
from forkwise.engine.scheduler import Scheduler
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
    decoder: Callable[..., Decoder] = LocalDecoder
    name: str = ""  # of the stage

    def sample(
        self, model: PreTrainedModel, indices: Sequence[int], step: int, rank: int
    ) -> list[Trace]:
        """A rollout's seed follows from its place in the step, and not from who samples it."""
        rng = Random(f"{self.config.seed}/{self.name}/{step}")
        seeds = [rng.getrandbits(60) for _ in range((rank + 1) * len(indices))][-len(indices) :]
        prompts = {i: self.vocabulary.prompt(self.problems[i].question) for i in set(indices)}
        engine, temperature = self.config.engine, self.stage.temperature
        rules, workers = self.config.threads, self.config.latency.workers
        decoder = self.decoder(model, self.vocabulary, temperature, engine)
        scheduler = Scheduler(decoder, self.vocabulary, rules, workers=workers, mask_limits=False)
        with weights_in(model, compute_dtype(engine)):
            return scheduler.run([prompts[index] for index in indices], seeds=seeds)

    def judge(self, traces: Sequence[Trace], indices: Sequence[int], rank: int) -> Judged:
        """A collective: a group may be spread over several ranks."""
        mine = [
            (self._outcome(trace, self.problems[index]), _figures(trace, self.vocabulary))
            for trace, index in zip(traces, indices, strict=True)
        ]
        outcomes, figures = zip(*gather_object(mine), strict=True)
        rewards: list[float] = []
        advantages: list[float] = []
        for start in range(0, len(outcomes), self.stage.rollouts):
            group = group_rewards(outcomes[start : start + self.stage.rollouts], self.config.reward)
            rewards += group
            advantages += group_advantages(group)
        metrics = {
            "accuracy": fmean(outcome.correct for outcome in outcomes),
            "latency": fmean(outcome.latency for outcome in outcomes),
            **{name: fmean(row[name] for row in figures) for name in figures[0]},
        }
        own = slice(rank * len(traces), (rank + 1) * len(traces))
        return Judged(rewards[own], advantages[own], metrics)

    def _outcome(self, trace: Trace, problem: Problem) -> Outcome:
        ending = conclusion(trace.root, self.vocabulary)
        correct = judge_episode(self.task, problem, trace.status, ending)
        return Outcome(correct, latency(trace.root, self.config.latency), total_tokens(trace.root))


def _figures(trace: Trace, vocabulary: ModelVocabulary) -> dict[str, float]:
    """Of one rollout. A step logs their means."""
    root = trace.root
    found = forks(root)
    return {
        "critical_path": critical_path(root),
        "total_tokens": total_tokens(root),
        "spawn_rate": bool(found),
        "race_rate": any(fork.race for fork in found),
        "nested_rate": depth(root) > 1,
        "empty_threads": any(has_empty_thread(fork, vocabulary) for fork in found),
        "duplicate_threads": any(map(has_duplicate_threads, found)),
        **{f"status/{status}": trace.status is status for status in Status},
    }
