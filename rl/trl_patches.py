"""Every use of a private name of TRL or of transformers' `Trainer`. Check it on each upgrade."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from transformers import Trainer, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from forkwise.data.rollout import Rollout


def keep_to_one_device(arguments: TrainingArguments) -> None:
    """Stop a lone process that sees several GPUs from using `DataParallel` on a larger batch."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


class StepwiseTrainer(Trainer):
    """A trainer whose dataset has one row for each step that is left, which every rank gets.

    No sampler or world size can then change the order of the data.
    """

    train_dataset: Any

    def get_train_dataloader(self) -> Any:
        return list(self.train_dataset)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Keep one parameter group, since ZeRO 1 and 2 do not give out a second one's state."""
        return [name for name, _ in model.named_parameters()]  # the weight decay is 0

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        skipped = super()._init_training_state(*args, **kwargs)
        self.state.global_step = self.args.max_steps - len(self.get_train_dataloader())
        return skipped


class RolloutTrainer(StepwiseTrainer, GRPOTrainer):
    """TRL's GRPO trainer, with `collect_rollouts` in place of its generation and scoring."""

    def __init__(self, model: Any, args: GRPOConfig, steps: Any, **kwargs: Any) -> None:
        super().__init__(
            model, lambda **_: [], args, steps, **kwargs
        )  # TRL never calls that reward

    def collect_rollouts(self, indices: Sequence[int]) -> list[Rollout]:
        raise NotImplementedError

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        return {"rollouts": self.collect_rollouts(generation_batch["indices"])}

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to those that are logged at the end of this step."""
        self._metrics["train"].update({name: [value] for name, value in metrics.items()})
