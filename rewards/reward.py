"""The reward, which weighs correctness against latency within a group of rollouts.

A user's `reward.function` gets this reward and may replace it, in `rewards/own.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, mean

from forkwise.configs.schema import Reward
from forkwise.data.rollout import Rollout

# The penalty stays inside this bound, so that a correct answer always beats a wrong one.
MAX_PENALTY = 0.9


def group_rewards(group: Sequence[Rollout], weights: Reward) -> list[float]:
    """Reward the rollouts of one prompt. Costs are relative to the mean of the correct ones."""
    correct = [rollout.response for rollout in group if rollout.correct]
    prices = iter(penalties([(r.latency, r.total_tokens) for r in correct], weights))
    return [1 - next(prices) if rollout.correct else 0.0 for rollout in group]


def penalties(costs: Sequence[tuple[float, float]], weights: Reward) -> list[float]:
    """Price each pair of a latency and a number of tokens against the means of all pairs."""
    if not costs:
        return []
    mean_latency, mean_tokens = map(fmean, zip(*costs, strict=True))
    prices = (
        weights.latency_weight * (latency / mean_latency - 1)
        + weights.token_weight * (tokens / mean_tokens - 1)
        for latency, tokens in costs
    )
    return [max(-MAX_PENALTY, min(price, MAX_PENALTY)) for price in prices]


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean reward from each reward.

    Dividing by the standard deviation would cancel the cost weights in an all-correct group.
    """
    centre = mean(rewards)  # exact, so that equal rewards give exact zeros
    return [reward - centre for reward in rewards]


def with_advantages(group: Sequence[Rollout]) -> list[Rollout]:
    """Give the rollouts of one prompt their advantages. Those with no score are left out."""
    rewards = [rollout.reward for rollout in group if not rollout.unscored]
    return [replace(r, advantage=advantage) for r, advantage in paired_advantages(group, rewards)]


def paired_advantages(
    group: Sequence[Rollout], rewards: Sequence[float]
) -> list[tuple[Rollout, float]]:
    """Pair each rollout with its advantage, given the scored ones' rewards. The others get 0."""
    advantages = iter(group_advantages(rewards) if rewards else ())
    return [(rollout, 0.0 if rollout.unscored else next(advantages)) for rollout in group]
