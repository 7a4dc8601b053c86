"""Answer checking, and the reward that weighs it against latency."""

from forkwise.rewards.math.answers import is_correct

__all__ = ["is_correct"]
