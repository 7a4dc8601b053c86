"""Scoring the policy on validation problems while it trains."""

from collections.abc import Sequence
from random import Random
from statistics import fmean

from forkwise.configs.sampling import sampling_of
from forkwise.data.problems import Problem
from forkwise.data.response import Response, build_response
from forkwise.data.rollout import Rollout
from forkwise.engine.episode import Sampling
from forkwise.engine.scheduler import Scheduler
from forkwise.rewards.calls import check_failures
from forkwise.rl.policy import Policy
from forkwise.tasks.registry import load_task
from forkwise.tasks.task import judge_all

_KEPT_PROBLEMS = 32  # whose first answer is returned, for the stage's samples


class Validation:
    """Answers the same problems from the same seeds each time, and uses no other randomness.

    The settings are those of the run's evaluation, and the ranks share the work.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, spec = policy, policy.spec
        self._tasks = [load_task(task.name, task.options, spec.reward) for task in spec.tasks]

    def score(self) -> tuple[dict[str, float], list[Rollout]]:
        """Return the metrics of the current weights, and some answers. This is a collective."""
        policy, rng = self._policy, Random(f"{self._policy.spec.seed}/validation")
        world, samples = policy.world, policy.spec.eval.samples
        asked = [
            (task, problem, rng.getrandbits(60))
            for task, problems in zip(self._tasks, policy.spec.validation, strict=True)
            for problem in problems
            for _ in range(samples)
        ]
        own = range(world.rank, len(asked), world.size)
        responses = dict(zip(own, self._answer([asked[i][1:] for i in own]), strict=True))
        rollouts: dict[int, Rollout] = {}
        for task in self._tasks:
            indices = [index for index in own if asked[index][0] is task]
            problems, answers = [asked[i][1] for i in indices], [responses[i] for i in indices]
            judged = judge_all(task, problems, answers, strict=False)
            rollouts |= zip(indices, judged, strict=True)
        scores = [rollout.unscored or _metrics(rollout) for rollout in rollouts.values()]
        gathered = [score for part in world.gather(scores) for score in part]
        rows = [score for score in gathered if isinstance(score, dict)]
        failures = [score for score in gathered if isinstance(score, str)]
        check_failures(failures, len(gathered), strict=not rows)
        shown = range(0, len(asked), samples)[:_KEPT_PROBLEMS]
        parts = world.gather({index: rollouts[index] for index in own if index in shown})
        metrics = {f"validation/{name}": fmean(row[name] for row in rows) for name in rows[0]}
        if failures:  # these answers are left out of the other metrics
            metrics["validation/unscored_rate"] = len(failures) / len(gathered)
        return metrics, [parts[index % world.size][index] for index in shown]

    def _answer(self, seeded: Sequence[tuple[Problem, int]]) -> list[Response]:
        spec, vocabulary = self._policy.spec, self._policy.vocabulary
        asked = sampling_of(spec.eval)
        workers, ranks = spec.latency.workers, self._policy.world.size
        # No more at once than GRPO samples, which is what its memory is planned for.
        at_once = spec.stage.episodes_at_once(spec.eval, ranks) or spec.eval.batch_size
        with self._policy.rollout_engine.decoder() as decoder:
            scheduler = Scheduler(
                decoder, vocabulary, spec.threads, workers=workers, mask_limits=True
            )
            episodes = [
                scheduler.prepare(
                    vocabulary.conversation(problem.turns()),
                    Sampling(seed, asked.temperature, top_p=asked.top_p, top_k=asked.top_k),
                )
                for problem, seed in seeded
            ]
            for _ in scheduler.steps(episodes, at_once):
                pass
        return [
            build_response(problem.turns(), episode.trace(), vocabulary, spec.latency)
            for (problem, _), episode in zip(seeded, episodes, strict=True)
        ]


def _metrics(rollout: Rollout) -> dict[str, float]:
    response = rollout.response
    return {
        "accuracy": bool(rollout.correct),
        "critical_path": response.critical_path,
        "latency": response.latency,
        "total_tokens": response.total_tokens,
        "spawn_rate": bool(response.widths),
        "truncation_rate": response.status.is_cut_off(),
    }
