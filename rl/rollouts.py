"""The rollouts of one GRPO step: sampled on each rank, and rewarded across all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean, stdev
from typing import TypeVar

from forkwise.configs.schema import GrpoStage
from forkwise.data.checks import has_duplicate_threads, has_empty_thread
from forkwise.data.response import build_response
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status, forks
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.scheduler import Scheduler
from forkwise.rewards.own import OwnReward
from forkwise.rewards.reward import group_advantages, group_rewards
from forkwise.rl.distributed.world import World
from forkwise.rl.spec import StageSpec
from forkwise.tasks.task import Task, judge_response

Item = TypeVar("Item")


@dataclass(frozen=True)
class RolloutWorker:
    """Samples and rewards one rank's rollouts. The group of one problem may span ranks."""

    spec: StageSpec
    task: Task
    vocabulary: ModelVocabulary
    world: World
    own_reward: OwnReward | None = None

    @property
    def stage(self) -> GrpoStage:
        assert isinstance(self.spec.stage, GrpoStage)
        return self.spec.stage

    def sample(self, decoder: Decoder, indices: Sequence[int], step: int) -> list[Rollout]:
        """Sample and judge this rank's share of the rollouts for the problems at `indices`.

        A rollout's seed follows from its place in the step, so the world size changes no sample.
        """
        spec, vocabulary = self.spec, self.vocabulary
        rng = Random(f"{spec.seed}/{spec.name}/{step}")
        seeds = self._own_share([rng.getrandbits(60) for _ in range(self.stage.traces_per_step())])
        repeated = [spec.problems[i] for i in indices for _ in range(self.stage.rollouts)]
        problems = self._own_share(repeated)
        prompts = {t: vocabulary.conversation(t) for t in {problem.turns() for problem in problems}}
        workers = spec.latency.workers
        scheduler = Scheduler(decoder, vocabulary, spec.threads, workers=workers, mask_limits=False)
        traces = scheduler.run([prompts[problem.turns()] for problem in problems], seeds=seeds)
        return [
            judge_response(self.task, p, build_response(p.turns(), trace, vocabulary, spec.latency))
            for p, trace in zip(problems, traces, strict=True)
        ]

    def reward(self, own: Sequence[Rollout]) -> list[Rollout]:
        """Gather every rank's rollouts, and give each its reward and advantage."""
        self.world.wait()
        rollouts = self._gather(own)
        rewards = [r for g in self._groups(rollouts) for r in group_rewards(g, self.spec.reward)]
        if self.own_reward:
            pairs = zip(own, self._own_share(rewards), strict=True)
            rewards = self._gather([self.own_reward(r.response, r.problem, x) for r, x in pairs])
        advantages = [a for group in self._groups(rewards) for a in group_advantages(group)]
        return [
            replace(r, sample=n % self.stage.rollouts, reward=rewards[n], advantage=advantages[n])
            for n, r in enumerate(rollouts)
        ]

    def metrics(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Compute the metrics that a step logs of its rewarded rollouts. This is a collective."""
        rows = self._gather([_metrics(r, self.vocabulary) for r in self._own_share(rollouts)])
        groups = self._groups([rollout.advantage for rollout in rollouts])
        return {
            **{name: fmean(row[name] for row in rows) for name in rows[0]},
            "reward_std": stdev(rollout.reward for rollout in rollouts),
            "frac_reward_zero_std": fmean(not any(advantages) for advantages in groups),
        }

    def _own_share(self, items: Sequence[Item]) -> Sequence[Item]:
        count = len(items) // self.world.size
        return items[self.world.rank * count :][:count]

    def _gather(self, own: Sequence[Item]) -> list[Item]:
        return [item for items in self.world.gather(own) for item in items]

    def _groups(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        size = self.stage.rollouts
        return [items[start : start + size] for start in range(0, len(items), size)]


def _metrics(rollout: Rollout, vocabulary: ModelVocabulary) -> dict[str, float]:
    response = rollout.response
    found = forks(response.trace.root)
    return {
        "reward": rollout.reward,
        "accuracy": bool(rollout.correct),
        "latency": response.latency,
        "critical_path": response.critical_path,
        "total_tokens": response.total_tokens,
        "spawn_rate": bool(found),
        "race_rate": any(fork.race for fork in found),
        "nested_rate": response.depth > 1,
        "empty_threads": any(has_empty_thread(fork, vocabulary) for fork in found),
        "duplicate_threads": any(map(has_duplicate_threads, found)),
        **{f"status/{status}": response.status is status for status in Status},
    }
