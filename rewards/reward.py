"""The reward, which weighs correctness against latency within a group of rollouts.

A user's `reward.function` gets this reward and may replace it, in `rewards/own.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, mean

from forkwise.configs.schema import Reward
from forkwise.data.response import Response
from forkwise.data.rollout import Rollout

# The penalty stays inside this bound, so that a correct answer always beats a wrong one.
_MAX_PENALTY = 0.9


def group_rewards(group: Sequence[Rollout], weights: Reward) -> list[float]:
    """Reward the rollouts of one prompt. Costs are relative to the mean of the correct ones."""
    correct = [rollout.response for rollout in group if rollout.correct]
    if not correct:
        return [0.0] * len(group)
    latency = fmean(response.latency for response in correct)
    tokens = fmean(response.total_tokens for response in correct)

    def reward(response: Response) -> float:
        penalty = weights.latency_weight * (response.latency / latency - 1)
        penalty += weights.token_weight * (response.total_tokens / tokens - 1)
        return 1 - max(-_MAX_PENALTY, min(penalty, _MAX_PENALTY))

    return [reward(rollout.response) if rollout.correct else 0.0 for rollout in group]


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean reward from each reward.

    Dividing by the standard deviation would cancel the cost weights in an all-correct group.
    """
    centre = mean(rewards)  # exact, so that equal rewards give exact zeros
    return [reward - centre for reward in rewards]


def with_advantages(group: Sequence[Rollout]) -> list[Rollout]:
    """Give the rollouts of one prompt their advantages. Those with no score are left out."""
    rewards = [rollout.reward for rollout in group if not rollout.unscored]
    advantages = iter(group_advantages(rewards) if rewards else ())
    return [replace(r, advantage=0.0 if r.unscored else next(advantages)) for r in group]
