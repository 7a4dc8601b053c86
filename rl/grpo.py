"""GRPO on traces that fork.

Each step samples a group of rollouts for every problem, rewards them (`rewards/reward.py`), and
makes one on-policy update, so no ratio needs clipping. It departs from textbook GRPO in three ways:

- Advantages are not divided by the group's standard deviation, which would cancel the reward's
  weights in a group that is all correct.
- The KL to the stage's first weights is exact, not estimated from the sampled token. It is what
  keeps the one spawn decision of an episode exploring.
- The loss is a mean over all sampled tokens of a step, however they are split into micro-batches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import pad
from trl import GRPOConfig
from trl.models import prepare_deepspeed

from forkwise.configs.schema import GrpoStage
from forkwise.data.rollout import Rollout
from forkwise.data.trace import sampled_spans
from forkwise.engine.decoder import Decoder
from forkwise.models.head import Head
from forkwise.models.logprobs import PackedBatch
from forkwise.models.scores import TokenScores, entropy, token_scores
from forkwise.rl.arguments import trainer_arguments
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.engines.engine import RolloutEngine
from forkwise.rl.engines.local import LocalRollouts
from forkwise.rl.engines.vllm import VllmRollouts
from forkwise.rl.lora import lora_disabled
from forkwise.rl.microbatches import accumulate_loss
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.spec import StageSpec
from forkwise.rl.trl_patches import RolloutTrainer


@dataclass(frozen=True)
class GrpoBatch(PackedBatch):
    advantages: Tensor  # [T], each token's is that of its rollout
    sampler_logprobs: Tensor  # [T]


def grpo_loss(
    batch: GrpoBatch, scores: TokenScores, tokens: float, kl_weight: float, max_weight: float | None
) -> Tensor:
    """Compute a micro-batch's loss. `tokens` is a step's sampled tokens per data-parallel group.

    vLLM samples from slightly other probabilities than the trainer's. With `max_weight`, each token
    is corrected for that by an importance weight, truncated as TRL truncates it.
    """
    old_logprobs = scores.logprobs.detach()
    losses = -torch.exp(scores.logprobs - old_logprobs) * batch.advantages
    if max_weight is not None:
        gaps = (old_logprobs - batch.sampler_logprobs).nan_to_num(0.0)
        losses = losses * gaps.exp().clamp(max=max_weight)
    return (losses + kl_weight * scores.kl).sum() / tokens


class TreeGRPOTrainer(RolloutTrainer):
    """A GRPO trainer whose ranks sample equally many rollouts, then share them out by tokens."""

    def __init__(
        self,
        model: Any,
        reference: Any | None,
        inference_model: InferenceModel,
        worker: RolloutWorker,
        new_decoder: Callable[..., Decoder],
        steps: Dataset,
        **kwargs: Any,
    ) -> None:
        self.worker, self.world = worker, worker.world
        spec, vocabulary = worker.spec, worker.vocabulary
        args = grpo_config(spec)
        super().__init__(model, args, steps, processing_class=vocabulary.tokenizer, **kwargs)
        if reference is not None and self.is_deepspeed_enabled:
            reference = prepare_deepspeed(reference, self.accelerator)
        self._reference = reference
        self.rollout_engine: RolloutEngine = (
            LocalRollouts(inference_model, worker, self.accelerator.device, new_decoder)
            if spec.vllm.mode == "none"
            else VllmRollouts(inference_model, worker, model.config)
        )

    def collect_rollouts(self, indices: Sequence[int]) -> list[Rollout]:
        """Sample and reward one step's problems. Every rank gets the rollouts of all ranks."""
        with self.rollout_engine.decoder() as decoder:
            own = self.worker.sample(decoder, indices, self.state.global_step)
        rollouts = self.worker.reward(own)
        self.record_metrics(self.worker.metrics(rollouts))
        return rollouts

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        rollouts: list[Rollout] = inputs["rollouts"]
        stage, vocabulary = self.worker.stage, self.worker.vocabulary
        # Gradients are averaged over the data-parallel groups, so each divides by its share.
        tokens = sum(rollout.response.total_tokens for rollout in rollouts) / self.world.groups
        max_weight = self.rollout_engine.max_weight
        statistics: dict[int, Tensor] = {}  # by first rollout, as a micro-batch may be repeated

        def loss_of(indices: list[int], packed: PackedBatch) -> Tensor:
            batch = _with_advantages(packed, [rollouts[index] for index in indices])
            reference = self._reference_head(model, batch) if stage.kl else None
            scores = token_scores(
                model, batch, vocabulary, stage.temperature, reference=reference, statistic=entropy
            )
            gap = pad(scores.logprobs - batch.sampler_logprobs, (0, 1)).abs().max()  # may be empty
            sums = scores.kl.sum(), scores.statistic.sum()
            statistics[indices[0]] = torch.stack([gap, *sums]).detach()
            return grpo_loss(batch, scores, tokens, stage.kl, max_weight)

        traces = [rollout.response.trace for rollout in rollouts]
        loss = accumulate_loss(loss_of, traces, self.worker.spec, self.world, self.accelerator)
        self._record_statistics(torch.stack([*statistics.values()]), tokens * self.world.size)
        return loss

    @torch.no_grad()
    def _reference_head(self, model: Any, batch: PackedBatch) -> Head:
        """Run the batch under the stage's first weights. LoRA needs no second model."""
        if self._reference is not None:
            return batch.head(self._reference)
        with lora_disabled(model):
            return batch.head(model)

    def _record_statistics(self, statistics: Tensor, tokens: float) -> None:
        """Log the gap, KL and entropy of every rank's micro-batches. This is a collective."""
        gaps, kls, entropies = torch.cat(self.world.gather(statistics.cpu())).unbind(1)
        metrics = {"logprob_gap": gaps.max().item(), "entropy": entropies.sum().item() / tokens}
        self.record_metrics(
            metrics | ({"kl": kls.sum().item() / tokens} if self.worker.stage.kl else {})
        )


def grpo_config(spec: StageSpec, **changes: Any) -> GRPOConfig:
    """Build TRL's config for a stage. Only the benchmark's stock trainer uses its loss settings."""
    assert isinstance(spec.stage, GrpoStage)
    return trainer_arguments(
        GRPOConfig,
        spec,
        num_generations=spec.stage.rollouts,
        temperature=spec.stage.temperature,
        shuffle_dataset=False,
        scale_rewards="none",
        loss_type="dapo",
        beta=0.0,
        router_aux_loss_coef=0.0,
        disable_dropout=True,
        **changes,
    )


def _with_advantages(batch: PackedBatch, rollouts: Sequence[Rollout]) -> GrpoBatch:
    by_token = [
        (rollout.advantage, logprob)
        for rollout in rollouts
        for span in sampled_spans(rollout.response.trace.root)
        for logprob in span.logprobs
    ]
    advantages, logprobs = torch.tensor(by_token, device=batch.ids.device).view(-1, 2).unbind(1)
    return GrpoBatch(**vars(batch), advantages=advantages, sampler_logprobs=logprobs)
