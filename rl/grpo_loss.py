"""GRPO's loss on one micro-batch, and which rollouts each of a step's updates trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forkwise.configs.schema import GrpoStage
from forkwise.data.rollout import Rollout
from forkwise.data.trace import sampled_spans
from forkwise.models.logprobs import PackedBatch


@dataclass(frozen=True)
class GrpoBatch(PackedBatch):
    advantages: Tensor  # [T], each token's is that of its rollout
    sampler_logprobs: Tensor  # [T]
    plan_advantages: Tensor  # [T]

    @classmethod
    def of(cls, batch: PackedBatch, rollouts: Sequence[Rollout]) -> "GrpoBatch":
        by_token = [
            (rollout.advantage, logprob, rollout.plan_advantage)
            for rollout in rollouts
            for span in sampled_spans(rollout.response.trace.root)
            for logprob in span.logprobs
        ]
        columns = torch.tensor(by_token, device=batch.ids.device).view(-1, 3).unbind(1)
        return cls(*vars(batch).values(), *columns)


def policy_losses(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, stage: GrpoStage
) -> tuple[Tensor, Tensor]:
    """Compute PPO's loss for each logprob, and whether its ratio to the old one was clipped."""
    ratios = torch.exp(logprobs - old_logprobs)
    high = stage.clip_low if stage.clip_high is None else stage.clip_high
    unclipped = ratios * advantages
    clipped = ratios.clamp(1 - stage.clip_low, 1 + high) * advantages
    is_clipped = clipped < unclipped
    return -torch.where(is_clipped, clipped, unclipped), is_clipped


def importance_weights(batch: GrpoBatch, old_logprobs: Tensor, max_weight: float | None) -> Tensor:
    """Weigh each token for the gap between the sampler's probability and the trainer's.

    Only vLLM has such a gap, and so a `max_weight`, at which TRL too truncates the weights.
    """
    if max_weight is None:
        return torch.ones_like(old_logprobs)
    return (old_logprobs - batch.sampler_logprobs).nan_to_num(0.0).exp().clamp(max=max_weight)


def minibatches(groups: Sequence[Sequence[Rollout]], stage: GrpoStage) -> list[list[Rollout]]:
    """Leave out the rollouts that the stage does not train on, and divide the others evenly."""
    kept = [
        rollout
        for group in groups
        if not stage.drop_uniform_groups or any(rollout.advantage for rollout in group)
        for rollout in group
        if not rollout.unscored
        if not (stage.mask_truncated and rollout.response.status.is_cut_off())
    ]
    count, parts = len(kept), stage.minibatches
    return [kept[n * count // parts : (n + 1) * count // parts] for n in range(parts)]
