"""GRPO's loss on one micro-batch, and which rollouts each of a step's updates trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forkwise.configs.schema import GrpoStage
from forkwise.data.rollout import Rollout
from forkwise.data.trace import sampled_spans
from forkwise.models.logprobs import PackedBatch
from forkwise.models.scores import TokenScores


@dataclass(frozen=True)
class GrpoBatch(PackedBatch):
    advantages: Tensor  # [T], each token's is that of its rollout
    sampler_logprobs: Tensor  # [T]

    @classmethod
    def of(cls, batch: PackedBatch, rollouts: Sequence[Rollout]) -> "GrpoBatch":
        by_token = [
            (rollout.advantage, logprob)
            for rollout in rollouts
            for span in sampled_spans(rollout.response.trace.root)
            for logprob in span.logprobs
        ]
        advantages, logprobs = torch.tensor(by_token, device=batch.ids.device).view(-1, 2).unbind(1)
        return cls(**vars(batch), advantages=advantages, sampler_logprobs=logprobs)


def token_losses(
    batch: GrpoBatch,
    scores: TokenScores,
    old_logprobs: Tensor,
    stage: GrpoStage,
    max_weight: float | None,
) -> tuple[Tensor, Tensor]:
    """Compute each token's loss, and whether its ratio to `old_logprobs` was clipped.

    vLLM samples from slightly other probabilities than the trainer's. With `max_weight`, each token
    is corrected for that by an importance weight, truncated as TRL truncates it.
    """
    ratios = torch.exp(scores.logprobs - old_logprobs)
    high = stage.clip_low if stage.clip_high is None else stage.clip_high
    unclipped = ratios * batch.advantages
    clipped = ratios.clamp(1 - stage.clip_low, 1 + high) * batch.advantages
    is_clipped = clipped < unclipped
    losses = -torch.where(is_clipped, clipped, unclipped)
    if max_weight is not None:
        gaps = (old_logprobs - batch.sampler_logprobs).nan_to_num(0.0)
        losses = losses * gaps.exp().clamp(max=max_weight)
    return losses + stage.kl * scores.kl, is_clipped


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
