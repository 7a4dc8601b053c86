"""The rollouts of one GRPO step: sampled on each rank, and rewarded across all ranks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean, stdev
from typing import Any, TypeVar

from forkwise.configs.schema import GrpoStage
from forkwise.data.checks import has_duplicate_threads, has_empty_thread
from forkwise.data.response import build_response
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status, forks
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.scheduler import Scheduler
from forkwise.rewards.own import OwnReward
from forkwise.rewards.plan import with_plan_advantages
from forkwise.rewards.reward import group_rewards, with_advantages
from forkwise.rl.distributed.world import World
from forkwise.rl.spec import StageSpec
from forkwise.tasks.task import Task, check_judged, judge_all

Item = TypeVar("Item")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutWorker:
    """Samples and rewards one rank's rollouts. The group of one problem may span ranks."""

    spec: StageSpec
    task: Task
    vocabulary: ModelVocabulary
    world: World
    own_reward: OwnReward | None = None

    def __post_init__(self) -> None:
        if self.own_reward:
            self.own_reward.prepare(self.spec.problems)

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
        responses = [
            build_response(problem.turns(), trace, vocabulary, spec.latency)
            for problem, trace in zip(problems, traces, strict=True)
        ]
        return judge_all(self.task, problems, responses, strict=False)

    def reward(self, own: Sequence[Rollout], trainer_state: Any = None) -> list[Rollout]:
        """Gather every rank's rollouts, and give each its reward and advantages.

        One that is `unscored` has no advantage, and no part in its group's mean.
        """
        self.world.wait()
        rollouts, size = self._gather(own), self.stage.rollouts
        if any(rollout.unscored for rollout in rollouts):
            check_judged(rollouts)
        rewards = [r for g in self._groups(rollouts) for r in group_rewards(g, self.spec.reward)]
        rollouts = [replace(r, sample=n % size, reward=rewards[n]) for n, r in enumerate(rollouts)]
        if self.own_reward:
            rollouts = self.own_reward(rollouts, size, self.world, trainer_state)
        if (unscored := [r.unscored for r in rollouts if r.unscored]) and self.world.rank == 0:
            message = "%s. %d of the step's %d rollouts have no score, and are not trained on."
            _log.warning(message, unscored[0], len(unscored), len(rollouts))
        groups = [with_advantages(group) for group in self._groups(rollouts)]
        if self.own_reward:  # which alone says what is wanted, of plans too
            return [replace(r, plan_advantage=r.advantage) for group in groups for r in group]
        accuracy = fmean([bool(r.correct) for r in rollouts if not r.unscored] or [0])
        return [r for g in groups for r in with_plan_advantages(g, self.spec.reward, accuracy)]

    def metrics(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Compute the metrics that a step logs of its rewarded rollouts. This is a collective."""
        rows = self._gather([_metrics(r, self.vocabulary) for r in self._own_share(rollouts)])
        groups = self._groups([rollout.advantage for rollout in rollouts])
        scored = [rollout for rollout in rollouts if not rollout.unscored]
        rewards = [rollout.reward for rollout in scored]
        parts = sorted({name for rollout in scored for name in rollout.reward_parts})
        return {
            **(self.own_reward.logged if self.own_reward else {}),
            "reward": fmean(rewards or [0]),
            "accuracy": fmean([r.correct for r in rollouts if r.correct is not None] or [0]),
            **{name: fmean(row[name] for row in rows) for name in rows[0]},
            "reward_std": stdev(rewards) if len(rewards) > 1 else 0.0,
            "frac_reward_zero_std": fmean(not any(advantages) for advantages in groups),
            "unscored_rate": 1 - len(scored) / len(rollouts),
            # A missing part counts as 0, so that the means add up as the parts do.
            **{f"reward/{n}": fmean(r.reward_parts.get(n, 0) for r in scored) for n in parts},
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
