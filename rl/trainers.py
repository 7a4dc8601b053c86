"""TRL's trainers on trees. Every override of TRL's internals is in this file.

Both score tokens through the packed layout, over the tokens that can be sampled: TRL's own pass
would let siblings see each other, and its fused head cannot mask. GRPO also departs from TRL's
defaults in three ways:

- Advantages are not divided by the group's deviation (see `rewards/reward.py`).
- The KL to the stage's first weights is exact, not estimated from the sampled token. It is what
  keeps the one spawn decision of an episode exploring.
- The loss is a mean over all sampled tokens of a step, however they are split into passes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor, nn
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.models import prepare_deepspeed, unwrap_model_for_generation

from forkwise.configs.schema import Engine
from forkwise.data.layout import pack_within
from forkwise.data.trace import Trace, sampled_spans, total_tokens
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.precision import autocast
from forkwise.engine.scoring import Batch, collate, score
from forkwise.rl.job import Job
from forkwise.rl.rollouts import Judged, Rollouts

_BY_TOKEN = ("completion_ids", "completion_mask", "sampling_per_token_logps")


def _in_passes(
    loss_of: Callable[[list[int], Batch], Tensor],
    traces: Sequence[Trace],
    budget: int,
    engine: Engine,
    accelerator: Accelerator,
) -> Tensor:
    """The summed loss of passes of `budget` tokens. Only the last one's backward is still due.

    A trainer's own accumulation has a fixed number of passes, each of a fixed number of traces.
    """
    device = accelerator.device
    rows = pack_within(traces, budget)
    # Under ZeRO a pass is a collective, so a rank that has run out repeats its last with no weight.
    passes = int(accelerator.gather(torch.tensor(len(rows), device=device)).max())
    total = torch.zeros((), device=device)
    for number in range(passes):
        indices, layout = rows[min(number, len(rows) - 1)]
        batch = collate(layout, device, engine)
        with autocast(engine, device):
            loss = loss_of(indices, batch) * (number < len(rows))
        if number < passes - 1:
            accelerator.sync_gradients = False
            accelerator.backward(loss)
            accelerator.sync_gradients = True
            loss = loss.detach()
        total = total + loss
    return total


def _as_one_row(step: dict[str, Tensor], rows: list[int]) -> dict[str, Tensor]:
    """TRL's loss gathers a figure for each row, so every rank must give it equally many."""
    mask = step["completion_mask"][rows].bool()
    by_token = {key: step[key][rows] for key in _BY_TOKEN}
    by_token["advantages"] = step["advantages"][rows, None].expand_as(mask)
    return {
        **{key: values[mask][None] for key, values in by_token.items()},
        **{key: step[key][:1] for key in ("prompt_ids", "prompt_mask")},
        "num_items_in_batch": step["num_items_in_batch"],
    }


class TreeSFTTrainer(SFTTrainer):
    """Trains on `job.traces[i]` for each i of `order`, in that order."""

    def __init__(
        self,
        model: Any,
        args: SFTConfig,
        job: Job,
        vocabulary: ModelVocabulary,
        order: Sequence[int],
        **kwargs: Any,
    ) -> None:
        self._job = job
        self._vocabulary = vocabulary
        super().__init__(
            model,
            args,
            data_collator=lambda rows: {"indices": [row["index"] for row in rows]},
            train_dataset=Dataset.from_dict({"index": order}),
            processing_class=vocabulary.tokenizer,
            **kwargs,
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor]:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        indices = [index for batch in batches for index in batch["indices"]]
        tokens = sum(total_tokens(self._job.traces[index].root) for index in indices)
        return batches, self.accelerator.gather(torch.tensor(tokens, device=device)).sum()

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = 1,
    ) -> Tensor:
        def loss_of(_: list[int], batch: Batch) -> Tensor:
            total = -batch.chosen(score(model, batch, self._vocabulary)).sum()
            # Gradients are averaged over the ranks, and the count is that of all ranks.
            loss: Tensor = total * self.accelerator.num_processes / num_items_in_batch
            return loss

        job = self._job
        traces = [job.traces[index] for index in inputs["indices"]]
        budget, engine = job.stage.micro_tokens, job.config.engine
        return _in_passes(loss_of, traces, budget, engine, self.accelerator)


class TreeGRPOTrainer(GRPOTrainer):
    """TRL sees a rollout as its sampled tokens in reading order. The tree travels beside them."""

    _indices: list[int]
    _traces: list[Trace]
    _judged: Judged
    _scored: tuple[Tensor, Tensor]
    _figures: dict[int, Tensor]  # gap, KL and entropy of each pass, by its first row

    def __init__(
        self,
        model: Any,
        args: GRPOConfig,
        rollouts: Rollouts,
        order: Sequence[int],
        reference: Any | None,
        **kwargs: Any,
    ) -> None:
        self._rollouts = rollouts
        super().__init__(
            model,
            reward_funcs=self._reward,
            args=args,
            train_dataset=Dataset.from_dict({"prompt": [""] * len(order), "index": order}),
            processing_class=rollouts.vocabulary.tokenizer,
            rollout_func=self._roll_out,
            **kwargs,
        )
        if reference is not None and self.is_deepspeed_enabled:
            reference = prepare_deepspeed(reference, self.accelerator)
        elif reference is not None:
            reference = reference.to(self.accelerator.device).eval()
        self._reference = reference

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._indices = [row["index"] for row in inputs]  # TRL passes `rollout_func` no columns
        output: dict[str, Any] = super()._generate_and_score_completions(inputs)
        # TRL's own mean is rounded, so equal rewards would give advantages that are not zero.
        output["advantages"] = output["advantages"].new_tensor(self._judged.advantages)
        output["trees"] = torch.arange(len(self._traces))  # TRL reorders the rows
        return output

    def _roll_out(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        step, rank = self.state.global_step, self.accelerator.process_index
        # Under ZeRO-3 this gathers the weights once, so that ranks may finish at different times.
        with unwrap_model_for_generation(self.model_wrapped, self.accelerator) as model:
            self._traces = self._rollouts.sample(model, self._indices, step, rank)
        spans = [sampled_spans(trace.root) for trace in self._traces]
        return {
            "prompt_ids": [list(trace.prompt) for trace in self._traces],
            "completion_ids": [[t for span in row for t in span.ids] for row in spans],
            "logprobs": [[p for span in row for p in span.logprobs] for row in spans],
        }

    def _reward(self, **_: Any) -> Any:
        rank = self.accelerator.process_index
        self._judged = self._rollouts.judge(self._traces, self._indices, rank)
        for name, value in self._judged.metrics.items():
            self._metrics["train"][name].append(value)
        return self._judged.rewards

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        traces = [self._traces[index] for index in inputs["trees"].tolist()]
        budget, engine = self._rollouts.stage.micro_tokens, self._rollouts.config.engine
        self._figures = {}
        loss_of = partial(self._loss_of_a_pass, model, inputs)
        loss = _in_passes(loss_of, traces, budget, engine, self.accelerator)

        gap, kl, entropy = torch.stack([*self._figures.values()]).unbind(1)
        mine = torch.stack([gap.max(), kl.sum(), entropy.sum()])
        gap, kl, entropy = self.accelerator.gather(mine[None]).unbind(1)
        metrics, tokens = self._metrics["train"], inputs["num_items_in_batch"]
        metrics["logprob_gap"] = [gap.max().item()]
        metrics["entropy"] = [(entropy.sum() / tokens).item()]  # TRL's is a mean over passes
        if self._reference is not None:
            metrics["kl"] = [(kl.sum() / tokens).item()]
        return loss

    def _loss_of_a_pass(self, model: Any, step: Any, rows: list[int], batch: Batch) -> Tensor:
        vocabulary, stage = self._rollouts.vocabulary, self._rollouts.stage
        inputs = _as_one_row(step, rows)
        log_probs = score(model, batch, vocabulary, stage.temperature)
        chosen, probs = batch.chosen(log_probs), log_probs.exp()
        entropy = -(probs.detach() * log_probs.detach()).sum(1)
        self._scored = chosen[None], entropy[None]
        loss: Tensor = super().compute_loss(model, inputs)

        kl = loss.new_zeros(())
        if self._reference is not None:
            with torch.no_grad():
                reference = score(self._reference, batch, vocabulary, stage.temperature)
            kl = (probs * (log_probs - reference)).sum()
        gap = (chosen.detach() - inputs["sampling_per_token_logps"]).abs().max()
        self._figures[rows[0]] = torch.stack([gap, kl.detach(), entropy.sum()])
        tokens_a_rank = inputs["num_items_in_batch"] / self.accelerator.num_processes
        penalty: Tensor = stage.kl * kl / tokens_a_rank
        return loss + penalty

    def _get_per_token_logps_and_entropies(
        self, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        """TRL calls this from its loss alone, as long as `beta` is 0 and `num_iterations` is 1."""
        scored = self._scored
        del self._scored
        return *scored, None
