"""A user's own reward functions."""

from collections.abc import Callable, Sequence
from typing import Any

from forkwise.configs.schema import Reward
from forkwise.data.problems import Problem
from forkwise.data.response import Response

OwnReward = Callable[[Response, Problem, float], float]  # the last is the built-in reward


def own_reward(
    functions: Sequence[Callable[..., Any]], limits: Reward, weights: Sequence[float] | None = None
) -> OwnReward:
    """Make the reward that is the weighted sum of these functions."""
    pairs = list(zip(functions, weights or [1.0] * len(functions), strict=True))
    return lambda *arguments: sum(weight * function(*arguments) for function, weight in pairs)
