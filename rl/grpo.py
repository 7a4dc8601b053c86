"""GRPO on traces that fork.

Each step samples a group of rollouts for every problem, rewards them (`rewards/reward.py`), and by
default makes one on-policy update, in which no ratio is clipped. It departs from textbook GRPO in
four ways:

- Advantages are not divided by the group's standard deviation, which would cancel the reward's
  weights in a group that is all correct.
- The KL to the stage's first weights is exact, not estimated from the sampled token.
- The choices that make the plan have a loss of their own, beside the tokens' (`plan_loss.py`).
- The loss is a mean over all sampled tokens of an update, however they fall into micro-batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from trl import GRPOConfig
from trl.models import prepare_deepspeed

from forkwise.configs.schema import GrpoStage
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Trace
from forkwise.models.head import Head
from forkwise.models.logprobs import PackedBatch
from forkwise.models.scores import Statistic, TokenScores, entropy, token_scores
from forkwise.rl.arguments import trainer_arguments
from forkwise.rl.grpo_loss import GrpoBatch, importance_weights, minibatches, policy_losses
from forkwise.rl.lora import lora_disabled
from forkwise.rl.microbatches import accumulate_loss, each_microbatch
from forkwise.rl.plan_loss import choice_kl, choice_logprobs, plan_scale, plan_tokens
from forkwise.rl.policy import Policy
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.spec import StageSpec
from forkwise.rl.trainer import TreeTrainer
from forkwise.rl.trl_patches import RolloutTrainer


@dataclass
class Minibatch:
    """The rollouts of one update. Each rank keeps the old logprobs of its own micro-batches."""

    rollouts: list[Rollout]
    old_logprobs: dict[int, Tensor] = field(default_factory=dict)  # [2, T], by first rollout

    @property
    def traces(self) -> list[Trace]:
        return [rollout.response.trace for rollout in self.rollouts]


class TreeGRPOTrainer(TreeTrainer, RolloutTrainer):
    """A GRPO trainer whose ranks sample equally many rollouts, then share them out by tokens."""

    def __init__(
        self,
        policy: Policy,
        reference: Any | None,
        worker: RolloutWorker,
        args: GRPOConfig,
        **kwargs: Any,
    ) -> None:
        self.worker = worker
        super().__init__(policy, args, **kwargs)
        if reference is not None and self.is_deepspeed_enabled:
            reference = prepare_deepspeed(reference, self.accelerator)
        self._reference = reference
        self._max_weight = policy.rollout_engine.max_weight
        self._statistics: list[Tensor] = []  # of this rank's micro-batches in this step

    def updates(self, model: Any, indices: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Sample and reward one step's problems, and yield the inputs of each update on them."""
        stage, step = self.worker.stage, self.state.global_step
        with self.policy.rollout_engine.decoder() as decoder:
            own = self.worker.sample(decoder, indices, step)
        rollouts = self.worker.reward(own, self.state)  # those of all ranks
        self.record_metrics(self.worker.metrics(rollouts))
        groups = [rollouts[n : n + stage.rollouts] for n in range(0, len(rollouts), stage.rollouts)]
        if self.spec.samples and self.world.rank == 0:
            self.spec.samples.add("train", step + 1, groups)
        parts = [*map(Minibatch, minibatches(groups, stage))]
        if stage.drop_uniform_groups or stage.mask_truncated:
            trained = sum(len(part.rollouts) for part in parts)
            self.record_metrics({"trained_share": trained / len(rollouts)})
        for part in parts[1:]:  # the first gets them from its own update
            self._score_old(model, part)
        for part in islice(cycle(parts), stage.updates):
            yield {"minibatch": part}
        self._record_statistics()

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        part: Minibatch = inputs["minibatch"]
        stage = self.worker.stage
        # Gradients are averaged over the data-parallel groups, so each divides by its share.
        sampled = max(sum(rollout.response.total_tokens for rollout in part.rollouts), 1)
        tokens = sampled / self.world.groups
        plan_weight = stage.plan_weight * plan_scale(sampled / max(len(part.rollouts), 1))

        def loss_of(indices: list[int], packed: PackedBatch) -> Tensor:
            reference = self._reference_head(model, packed) if stage.kl else None
            scores, logprobs = self._score(model, packed, reference, entropy)
            if not indices:
                return scores.logprobs.sum()
            batch = GrpoBatch.of(packed, [part.rollouts[index] for index in indices])
            old = part.old_logprobs.setdefault(indices[0], logprobs.detach())
            advantages = torch.stack([batch.advantages, batch.plan_advantages])
            losses, clipped = policy_losses(logprobs, old, advantages, stage)
            losses = losses * importance_weights(batch, old[0], self._max_weight)
            if stage.kl:
                losses = losses + stage.kl * torch.stack([scores.kl, choice_kl(scores)])
            gap = pad(old[0] - batch.sampler_logprobs, (0, 1)).abs().max()  # may be empty
            sums = scores.kl, scores.statistic, clipped[0].float(), torch.ones_like(scores.kl)
            self._statistics.append(torch.stack([gap, *(each.sum() for each in sums)]).detach())
            return (losses[0] + plan_weight * losses[1]).sum() / tokens

        return accumulate_loss(loss_of, part.traces, self.spec, self.world, self.accelerator)

    def _score(
        self,
        model: Any,
        batch: PackedBatch,
        reference: Head | None = None,
        statistic: Statistic | None = None,
    ) -> tuple[TokenScores, Tensor]:
        """Score a batch, and stack the logprobs of its tokens and of its choices, as [2, T]."""
        vocabulary, temperature = self.policy.vocabulary, self.worker.stage.temperature
        tags = plan_tokens(vocabulary.ids)
        asked: dict[str, Any] = {"reference": reference, "statistic": statistic, "watched": tags}
        scores = token_scores(model, batch, vocabulary, temperature, **asked)
        return scores, torch.stack([scores.logprobs, choice_logprobs(scores, batch.targets, tags)])

    @torch.no_grad()
    def _score_old(self, model: Any, part: Minibatch) -> None:
        """Note the logprobs of a minibatch under the weights that sampled it."""

        def score(indices: list[int], batch: PackedBatch) -> Tensor:
            logprobs = self._score(model, batch)[1]
            part.old_logprobs |= dict.fromkeys(indices[:1], logprobs)
            return logprobs.sum()

        for _ in each_microbatch(
            score, part.traces, self.spec, self.world, self.accelerator.device
        ):
            pass

    @torch.no_grad()
    def _reference_head(self, model: Any, batch: PackedBatch) -> Head:
        """Run the batch under the stage's first weights. LoRA needs no second model."""
        if self._reference is not None:
            return batch.head(self._reference)
        with lora_disabled(model):
            return batch.head(model)

    def _record_statistics(self) -> None:
        """Log the gap and the means over the tokens of all updates. This is a collective."""
        own, self._statistics = [row.cpu() for row in self._statistics], []
        rows = torch.stack([torch.zeros(5), *(r for rows in self.world.gather(own) for r in rows)])
        _, kl, entropy_sum, clipped, tokens = rows.sum(0).tolist()
        stage, tokens = self.worker.stage, max(tokens, 1)
        metrics = {"logprob_gap": rows[:, 0].max().item(), "entropy": entropy_sum / tokens}
        metrics |= {"kl": kl / tokens} if stage.kl else {}
        self.record_metrics(
            metrics | ({"clip_ratio": clipped / tokens} if stage.updates > 1 else {})
        )


def grpo_config(spec: StageSpec, **changes: Any) -> GRPOConfig:
    """Build TRL's config for a stage. With it, TRL's own loss is this one's term for the tokens."""
    stage = spec.stage
    assert isinstance(stage, GrpoStage)
    own = {
        "num_generations": stage.rollouts,
        "per_device_eval_batch_size": stage.rollouts,  # unused, but TRL wants whole groups in it
        "temperature": stage.temperature,
        "num_iterations": stage.updates // stage.minibatches,
        "epsilon": stage.clip_low,
        "epsilon_high": stage.clip_high,
        "mask_truncated_completions": stage.mask_truncated,
        "shuffle_dataset": False,
        "scale_rewards": "none",
        "loss_type": "dapo",
        "beta": 0.0,
        "router_aux_loss_coef": 0.0,
        "disable_dropout": True,
    }
    return trainer_arguments(GRPOConfig, spec, **own | changes)
