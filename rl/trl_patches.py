"""Every use of a private name of TRL or of transformers' `Trainer`. Check it on each upgrade."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainingArguments
from trl import GRPOTrainer


def keep_to_one_device(arguments: TrainingArguments) -> None:
    """Stop a lone process that sees several GPUs from using `DataParallel` on a larger batch."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def attention_of(model: PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def forget_distributed_state() -> None:
    """Make accelerate look at the process again. Any trainer's config has it decide on DDP."""
    AcceleratorState._reset_state(reset_partial_state=True)


class StepwiseTrainer(Trainer):
    """A trainer whose dataset has one row for each step that is left, which every rank gets.

    No sampler or world size can then change the order of the data.
    """

    train_dataset: Any
    steps_done: int  # before the first of those rows

    def get_train_dataloader(self) -> Any:
        return list(self.train_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader[num_batches:]

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Keep one parameter group, since ZeRO 1 and 2 do not give out a second one's state."""
        if self.args.weight_decay:  # no run has any
            return super().get_decay_parameter_names(model)
        return [name for name, _ in model.named_parameters()]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        skipped = super()._init_training_state(*args, **kwargs)
        self.state.global_step += self.steps_done
        if self.steps_done and self.steps_done == self.args.max_steps:
            return self.steps_done, 0  # as many epochs as there can be, so that none is left
        return skipped


class RolloutTrainer(StepwiseTrainer, GRPOTrainer):
    """TRL's GRPO trainer, with `updates` in place of its generation and scoring.

    A step is a batch of rollouts with all of its updates, where TRL counts each update as one. No
    checkpoint then falls inside a batch.
    """

    def __init__(self, model: Any, **kwargs: Any) -> None:
        super().__init__(model, lambda **_: [], **kwargs)  # TRL never calls that reward

    def updates(self, model: Any, indices: Sequence[int]) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Make all updates but the last, whose optimizer step is the training loop's."""
        start, losses = time.perf_counter(), list[Tensor]()
        model.train()
        for update in self.updates(model, inputs["indices"]):
            if losses:
                if self.args.max_grad_norm > 0:
                    self._clip_grad_norm(model)  # type: ignore[no-untyped-call]
                assert self.optimizer
                self.optimizer.step()
                model.zero_grad()
            losses.append(Trainer.training_step(self, model, update, num_items_in_batch))
        self.record_metrics({"step_time": time.perf_counter() - start})
        return torch.stack(losses).mean()

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        return generation_batch

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to those that are next logged, each as its mean since the last time."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
