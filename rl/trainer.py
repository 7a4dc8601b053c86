"""What the SFT and GRPO trainers share: a policy, and a fixed list of steps."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from forkwise.rl.callbacks import PolicyCallback
from forkwise.rl.order import step_indices
from forkwise.rl.policy import Policy
from forkwise.rl.trl_patches import StepwiseTrainer


class TreeTrainer(StepwiseTrainer):
    """A base that goes before one of TRL's trainers, and hands it a policy's model."""

    def __init__(self, policy: Policy, args: TrainingArguments, **kwargs: Any) -> None:
        self.policy, self.spec, self.world = policy, policy.spec, policy.world
        self.steps_done = policy.steps_done
        # A kill may leave the checkpoint of the last step, and TRL refuses an empty dataset.
        order = step_indices(self.spec)
        steps = Dataset.from_dict({"indices": order[self.steps_done :] or order[-1:]})
        callbacks = [PolicyCallback(policy), *(kwargs.pop("callbacks", None) or ())]
        kwargs.setdefault("optimizers", (policy.optimizer, None))
        super().__init__(
            policy.model,
            args=args,
            train_dataset=steps,
            processing_class=policy.vocabulary.tokenizer,
            callbacks=callbacks,
            **kwargs,
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self.policy.close()

    def save_model(self, output_dir: str | Path | None = None, *_: Any, **__: Any) -> None:
        """Write a model folder, with any adapter folded in. Every rank must call this."""
        self.policy.save(Path(output_dir or str(self.args.output_dir)))
        self.world.gather(None)  # so that any rank may load it next
