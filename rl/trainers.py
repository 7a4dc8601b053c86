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
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import Trainer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.models import prepare_deepspeed

from forkwise.data.trace import Trace, sampled_spans, total_tokens
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.remote.decoder import RemoteDecoder
from forkwise.models.context import context_length
from forkwise.models.logprobs import PackedBatch, score
from forkwise.models.precision import compute_dtype
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.rl.lora import lora_disabled
from forkwise.rl.microbatches import in_passes
from forkwise.rl.rollouts import Judged, Rollouts
from forkwise.rl.spec import StageSpec
from forkwise.rl.vllm import VllmSampler


@dataclass(frozen=True)
class Course:
    """A stage as one rank goes through it."""

    job: StageSpec
    vocabulary: ModelVocabulary
    world: World
    copy: InferenceModel
    steps: Sequence[Sequence[int]]  # the traces or problems of each, over all ranks
    done: int  # steps before the checkpoint


class _OnCourse(Trainer):
    """The data's order is the course's, and so no sampler or number of ranks can change it."""

    course: Course

    def get_train_dataloader(self) -> Any:
        return [self._rows(step) for step in self.course.steps[self.course.done :]]

    def _rows(self, step: Sequence[int]) -> Any:
        return {"indices": step}

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Nothing decays. With two groups, ZeRO 1 and 2 would not give out the second's state."""
        return [name for name, _ in model.named_parameters()]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        skipped = super()._init_training_state(*args, **kwargs)
        self.state.global_step = self.course.done
        return skipped


class TreeSFTTrainer(_OnCourse, SFTTrainer):
    def __init__(self, model: Any, args: SFTConfig, course: Course, **kwargs: Any) -> None:
        self.course = course
        super().__init__(
            model,
            args,
            data_collator=lambda rows: {},
            train_dataset=Dataset.from_dict({"index": [0]}),  # TRL insists on one
            processing_class=course.vocabulary.tokenizer,
            **kwargs,
        )

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        course = self.course
        traces = [course.job.traces[index] for index in inputs["indices"]]
        # Gradients are averaged over the groups, and the count is that of all of them.
        tokens = sum(total_tokens(trace.root) for trace in traces) / course.world.groups

        def loss_of(_: list[int], batch: PackedBatch) -> Tensor:
            return -batch.chosen(score(model, batch, course.vocabulary)).sum() / tokens

        return in_passes(loss_of, traces, course.job, course.world, self.accelerator)


class TreeGRPOTrainer(_OnCourse, GRPOTrainer):
    """Each rank samples equally many rollouts, and then trains on a share of all, by tokens."""

    _indices: list[int]
    _traces: list[Trace]
    _judged: Judged
    _scored: tuple[Tensor, Tensor]
    _figures: dict[int, Tensor]  # gap, KL and entropy of each pass, by its first trace

    def __init__(
        self,
        model: Any,
        args: GRPOConfig,
        course: Course,
        rollouts: Rollouts,
        reference: Any | None,
        decoder: Callable[..., Decoder],
        **kwargs: Any,
    ) -> None:
        self.course, self._rollouts, self._new_decoder = course, rollouts, decoder
        super().__init__(
            model,
            reward_funcs=self._reward,
            args=args,
            train_dataset=Dataset.from_dict({"prompt": [""]}),  # TRL insists on one
            processing_class=course.vocabulary.tokenizer,
            rollout_func=self._roll_out,
            **kwargs,
        )
        if reference is not None and self.is_deepspeed_enabled:
            reference = prepare_deepspeed(reference, self.accelerator)
        elif reference is not None:
            reference = reference.to(self.accelerator.device).eval()
        self._reference = reference
        self._dtype = compute_dtype(course.job.config.engine)
        if self.use_vllm:
            self._context_length = context_length(model.config)
            never = course.vocabulary.never_sampled(model.config.get_text_config().vocab_size)
            self._vllm = VllmSampler(self.vllm_generation, course.copy, self._dtype, never)

    def _rows(self, step: Sequence[int]) -> Any:
        indices = [index for index in step for _ in range(self._rollouts.stage.rollouts)]
        return [{"prompt": "", "index": index} for index in indices[self._rollouts.mine()]]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._indices = [row["index"] for row in inputs]  # TRL passes `rollout_func` no columns
        return super()._generate_and_score_completions(inputs)

    @contextmanager
    def _decoder(self) -> Iterator[Decoder]:
        course, temperature = self.course, self._rollouts.stage.temperature
        if self.use_vllm:
            course.world.wait()  # for the first rank to have sent the weights
            with self._vllm.backend() as backend:
                yield RemoteDecoder(backend, self._context_length)
            return
        with course.copy.filled(self._dtype, self.accelerator.device) as model:
            yield self._new_decoder(model, course.vocabulary, temperature, course.job.config.engine)

    def _roll_out(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        with self._decoder() as decoder:
            self._traces = self._rollouts.sample(decoder, self._indices, self.state.global_step)
        self._judged = self._rollouts.judge(self._traces, self._indices)
        for name, value in self._judged.metrics.items():
            self._metrics["train"][name].append(value)
        spans = [sampled_spans(trace.root) for trace in self._traces]
        return {
            "prompt_ids": [list(trace.prompt) for trace in self._traces],
            "completion_ids": [[t for span in row for t in span.ids] for row in spans],
            "logprobs": [[p for span in row for p in span.logprobs] for row in spans],
        }

    def _reward(self, **_: Any) -> Any:
        return self._judged.rewards[self._rollouts.mine()]

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        world = self.course.world
        tokens = inputs["num_items_in_batch"] * world.tensor  # as the ranks together see them
        self._figures = {}

        def loss_of(indices: list[int], batch: PackedBatch) -> Tensor:
            row = self._as_one_row(indices, batch) | {"num_items_in_batch": tokens}
            return self._loss_of_a_pass(model, row, batch, indices[0])

        loss = in_passes(loss_of, self._judged.traces, self.course.job, world, self.accelerator)
        gap, kl, entropy = torch.stack([*self._figures.values()]).unbind(1)
        mine = torch.stack([gap.max(), kl.sum(), entropy.sum()])
        gap, kl, entropy = self.accelerator.gather(mine[None]).unbind(1)
        metrics = self._metrics["train"]
        metrics["logprob_gap"] = [gap.max().item()]
        metrics["entropy"] = [(entropy.sum() / tokens).item()]  # TRL's is a mean over passes
        if self._rollouts.stage.kl:
            metrics["kl"] = [(kl.sum() / tokens).item()]
        return loss

    def _as_one_row(self, indices: list[int], batch: PackedBatch) -> dict[str, Tensor]:
        """TRL's loss gathers a figure for each row, so every rank must give it equally many."""
        # The advantages are ours: TRL's mean is rounded, so equal rewards would not give zeros.
        by_token = [
            (self._judged.advantages[index], logprob)
            for index in indices
            for span in sampled_spans(self._judged.traces[index].root)
            for logprob in span.logprobs
        ]
        ids = batch.targets[None]
        advantages, logprobs = torch.tensor([by_token], device=ids.device).unbind(2)
        return {
            "prompt_ids": ids[:, :0],
            "prompt_mask": ids[:, :0],
            "completion_ids": ids,
            "completion_mask": torch.ones_like(ids),
            "advantages": advantages,
            "sampling_per_token_logps": logprobs,
        }

    def _loss_of_a_pass(self, model: nn.Module, row: Any, batch: PackedBatch, first: int) -> Tensor:
        vocabulary, stage = self.course.vocabulary, self._rollouts.stage
        if stage.kl:
            with torch.no_grad(), nullcontext() if self._reference else lora_disabled(model):
                reference = score(self._reference or model, batch, vocabulary, stage.temperature)
        log_probs = score(model, batch, vocabulary, stage.temperature)
        chosen, probs = batch.chosen(log_probs), log_probs.exp()
        entropy = -(probs.detach() * log_probs.detach()).sum(1)
        self._scored = chosen[None], entropy[None]
        loss: Tensor = super().compute_loss(model, row)

        kl = (probs * (log_probs - reference)).sum() if stage.kl else loss.new_zeros(())
        gap = (chosen.detach() - row["sampling_per_token_logps"]).abs().max()
        self._figures[first] = torch.stack([gap, kl.detach(), entropy.sum()])
        penalty: Tensor = stage.kl * kl * self.course.world.size / row["num_items_in_batch"]
        return loss + penalty

    def _get_per_token_logps_and_entropies(
        self, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        """TRL calls this from its loss alone, as long as `beta` is 0 and `num_iterations` is 1."""
        scored = self._scored
        del self._scored
        return *scored, None
