"""The loss on a rollout's plan: whether it forks, and where each task and the block end.

At every sampled token the model makes a *choice*: one of the plan's tags, or anything else. Choices
get an advantage of their own (`rewards/plan.py`) and a weight that keeps them from being drowned by
the text, whose gradient is mostly noise when many rollouts are wrong.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from forkwise.data.trace import Tag
from forkwise.models.scores import TokenScores

_PLAN_TAGS = (Tag.SPAWN, Tag.RACE, Tag.TASK, Tag.END_SPAWN, Tag.END_RACE)
_LEAST_PROBABILITY = 1e-6  # of "anything else", which float32 cannot resolve much below this


def plan_tokens(ids: Mapping[Tag, int]) -> list[int]:
    return [ids[tag] for tag in _PLAN_TAGS if tag in ids]


def choice_logprobs(scores: TokenScores, targets: Tensor, tags: Sequence[int]) -> Tensor:
    """Compute the logprob [T] of the choice at each sampled token. `scores` watched the `tags`."""
    is_tag = targets[:, None] == targets.new_tensor(tags)
    made = torch.cat([is_tag, ~is_tag.any(1, keepdim=True)], 1)
    return (_all_choices(scores.watched) * made).sum(1)


def choice_kl(scores: TokenScores) -> Tensor:
    """Compute the KL divergence [T] of the choices, from the reference to the policy.

    In this direction it grows without bound as a choice dies out. So a fork that loses at first
    is still tried, until the model has learned where it wins.
    """
    ours, theirs = _all_choices(scores.watched), _all_choices(scores.reference_watched)
    return (theirs.exp() * (theirs - ours)).sum(1)


def plan_scale(tokens_per_rollout: float) -> float:
    """Scale the plan's loss to the noise of the text's, which grows as the root of its length."""
    return float(tokens_per_rollout**0.5)


def _all_choices(tag_logprobs: Tensor) -> Tensor:
    rest = (1 - tag_logprobs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_PROBABILITY)
    return torch.cat([tag_logprobs, rest.log()], 1)
