"""The reward, which weighs correctness against latency within a group of rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, mean

from forkwise.configs.schema import Reward

# The penalty stays inside this bound, so that a correct answer always beats a wrong one.
_MAX_PENALTY = 0.9


@dataclass(frozen=True, slots=True)
class Outcome:
    correct: bool
    latency: float
    tokens: int


def group_rewards(group: Sequence[Outcome], weights: Reward) -> list[float]:
    """For the rollouts of one prompt. Costs are relative to the mean of the correct ones."""
    correct = [outcome for outcome in group if outcome.correct]
    if not correct:
        return [0.0] * len(group)
    latency = fmean(outcome.latency for outcome in correct)
    tokens = fmean(outcome.tokens for outcome in correct)

    def reward(outcome: Outcome) -> float:
        penalty = weights.latency_weight * (outcome.latency / latency - 1)
        penalty += weights.token_weight * (outcome.tokens / tokens - 1)
        return 1 - max(-_MAX_PENALTY, min(penalty, _MAX_PENALTY))

    return [reward(outcome) if outcome.correct else 0.0 for outcome in group]


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Not divided by the deviation, which would cancel the weights in an all-correct group."""
    centre = mean(rewards)  # exact, so that equal rewards give exact zeros
    return [reward - centre for reward in rewards]
