"""The advantage of a rollout's plan, which learns from the latency of wrong answers too.

The reward prices only correct answers, so a hard problem's group says nothing of its plans. Yet a
slip in the text leaves the time that the plan took as it was.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from statistics import median

from forkwise.configs.schema import Reward
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status
from forkwise.rewards.reward import MAX_PENALTY, paired_advantages, penalties


def with_plan_advantages(
    group: Sequence[Rollout], weights: Reward, accuracy: float
) -> list[Rollout]:
    """Give the rollouts of one prompt their plan advantages. `accuracy` is that of their batch."""
    scored = [rollout for rollout in group if not rollout.unscored]
    prices = _penalties(scored, weights)
    rewards = [bool(r.correct) - accuracy * p for r, p in zip(scored, prices, strict=True)]
    # However quick a wrong answer is, its plan never beats that of a correct one.
    pairs = [*zip(scored, rewards, strict=True)]
    ceiling = min((reward for rollout, reward in pairs if rollout.correct), default=inf)
    rewards = [reward if rollout.correct else min(reward, ceiling) for rollout, reward in pairs]
    return [replace(r, plan_advantage=own) for r, own in paired_advantages(group, rewards)]


def _penalties(group: Sequence[Rollout], weights: Reward) -> list[float]:
    """Price each rollout as the reward prices a correct one. An incomplete one pays the most."""
    complete = {n: r.response for n, r in enumerate(group) if r.response.status is Status.COMPLETE}
    if not complete:
        return [MAX_PENALTY] * len(group)
    # A wrong answer may be quick because it skipped work, so it is charged as if it had done all.
    solved = [rollout.response.total_tokens for rollout in group if rollout.correct]
    work = min(solved) if solved else median(r.total_tokens for r in complete.values())
    costs = [
        (r.latency * max(work / r.total_tokens, 1), max(r.total_tokens, work))
        for r in complete.values()
    ]
    found = dict(zip(complete, penalties(costs, weights), strict=True))
    return [found.get(n, MAX_PENALTY) for n in range(len(group))]
