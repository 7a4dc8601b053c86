"""Supervised fine-tuning on traces that fork.

The loss is the mean negative log-likelihood of the tokens that the model would sample. Prompts,
headers and joins carry none. TRL's own forward pass would let sibling threads see each other, so
the traces are packed and scored under tree attention.
"""

from typing import Any

from torch import Tensor
from trl import SFTConfig, SFTTrainer

from forkwise.data.trace import total_tokens
from forkwise.models.logprobs import PackedBatch
from forkwise.models.scores import token_scores
from forkwise.rl.arguments import trainer_arguments
from forkwise.rl.microbatches import accumulate_loss
from forkwise.rl.spec import StageSpec
from forkwise.rl.trainer import TreeTrainer


def sft_loss(logprobs: Tensor, tokens: float) -> Tensor:
    """Compute one micro-batch's part of the mean loss over a step's `tokens`."""
    return -logprobs.sum() / tokens


class TreeSFTTrainer(TreeTrainer, SFTTrainer):
    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        traces = [self.spec.traces[index] for index in inputs["indices"]]
        # Gradients are averaged over the data-parallel groups, so each divides by its share.
        tokens = sum(total_tokens(trace.root) for trace in traces) / self.world.groups

        def loss_of(_: list[int], batch: PackedBatch) -> Tensor:
            return sft_loss(token_scores(model, batch, self.policy.vocabulary).logprobs, tokens)

        return accumulate_loss(loss_of, traces, self.spec, self.world, self.accelerator)


def sft_config(spec: StageSpec, **changes: Any) -> SFTConfig:
    own = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    return trainer_arguments(SFTConfig, spec, **own | changes)
