"""A GRPO step's experience: trees sampled on each rank, and rewarded across all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from forkwise.configs.schema import GrpoStage
from forkwise.data.checks import has_duplicate_threads, has_empty_thread
from forkwise.data.latency import latency
from forkwise.data.problems import Problem
from forkwise.data.response import respond
from forkwise.data.text import conclusion
from forkwise.data.trace import Status, Trace, critical_path, depth, forks, total_tokens
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.scheduler import Scheduler
from forkwise.rewards.reward import Outcome, group_advantages, group_rewards
from forkwise.rl.distributed.world import World
from forkwise.rl.spec import StageSpec
from forkwise.tasks.plugins import OwnReward
from forkwise.tasks.task import Task, judge_episode


@dataclass(frozen=True)
class Judged:
    """Of all ranks."""

    traces: Sequence[Trace]
    rewards: list[float]
    advantages: list[float]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Rollouts:
    """Problems are named by their index. Those of one group are neighbours, in rank order."""

    job: StageSpec
    task: Task
    vocabulary: ModelVocabulary
    world: World
    own_reward: OwnReward | None = None

    @property
    def stage(self) -> GrpoStage:
        assert isinstance(self.job.stage, GrpoStage)
        return self.job.stage

    def mine(self) -> slice:
        """This rank's part of a step's rollouts."""
        count = self.stage.traces_per_step() // self.world.size
        return slice(self.world.rank * count, (self.world.rank + 1) * count)

    def sample(self, decoder: Decoder, indices: Sequence[int], step: int) -> list[Trace]:
        """A rollout's seed follows from its place in the step, and not from who samples it."""
        config, problems = self.job.config, self.job.problems
        rng = Random(f"{config.seed}/{self.job.name}/{step}")
        seeds = [rng.getrandbits(60) for _ in range(self.stage.traces_per_step())]
        prompts = {i: self.vocabulary.conversation(problems[i].turns()) for i in set(indices)}
        rules, workers = config.threads, config.latency.workers
        scheduler = Scheduler(decoder, self.vocabulary, rules, workers=workers, mask_limits=False)
        return scheduler.run([prompts[index] for index in indices], seeds=seeds[self.mine()])

    def judge(self, traces: Sequence[Trace], indices: Sequence[int]) -> Judged:
        """A collective: a group may be spread over several ranks."""
        mine = [
            (trace, self._outcome(trace, self.job.problems[i]), _figures(trace, self.vocabulary))
            for trace, i in zip(traces, indices, strict=True)
        ]
        self.world.wait()
        everyones = [row for rows in self.world.gather(mine) for row in rows]
        traces, outcomes, figures = zip(*everyones, strict=True)
        groups = [
            slice(at, at + self.stage.rollouts) for at in range(0, len(traces), self.stage.rollouts)
        ]
        rewards = [r for g in groups for r in group_rewards(outcomes[g], self.job.config.reward)]
        if self.own_reward:
            part = zip(traces[self.mine()], indices, rewards[self.mine()], strict=True)
            own = [self._reward(trace, self.job.problems[i], usual) for trace, i, usual in part]
            rewards = [reward for ranks in self.world.gather(own) for reward in ranks]
        advantages = [a for group in groups for a in group_advantages(rewards[group])]
        metrics = {
            "accuracy": fmean(outcome.correct for outcome in outcomes),
            "latency": fmean(outcome.latency for outcome in outcomes),
            **{name: fmean(row[name] for row in figures) for name in figures[0]},
        }
        return Judged(traces, rewards, advantages, metrics)

    def _reward(self, trace: Trace, problem: Problem, default: float) -> float:
        assert self.own_reward
        response = respond(problem.turns(), trace, self.vocabulary, self.job.config.latency)
        return self.own_reward(response, problem, default)

    def _outcome(self, trace: Trace, problem: Problem) -> Outcome:
        ending = conclusion(trace.root, self.vocabulary, trace.prompt)
        correct = judge_episode(self.task, problem, trace.status, ending)
        hardware = self.job.config.latency
        return Outcome(correct, latency(trace.root, hardware), total_tokens(trace.root))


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
