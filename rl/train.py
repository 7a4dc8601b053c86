"""Training one stage, from one model folder to another, on this rank."""

import os
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel, PrinterCallback

from forkwise.configs.schema import GrpoStage
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.load import load_model
from forkwise.models.metadata import read_metadata
from forkwise.rl.callbacks import StageCallback
from forkwise.rl.distributed.zero import ShardSizes, shard_sizes
from forkwise.rl.grpo import TreeGRPOTrainer, grpo_config
from forkwise.rl.policy import Policy
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.sft import TreeSFTTrainer, sft_config
from forkwise.rl.spec import Log, StageSpec
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task


def train_stage(
    spec: StageSpec, log: Log, decoder: Callable[..., Decoder] = LocalDecoder
) -> ShardSizes:
    """Train the model in `spec.start`, and have the first rank save it to `spec.out`."""
    trainer = build_trainer(spec, decoder)
    policy = trainer.policy
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(stage := StageCallback(policy, log))
    trainer.train()
    stage.save_result()
    return shard_sizes(policy.model, trainer.optimizer, policy.world.size)


def build_trainer(
    spec: StageSpec, decoder: Callable[..., Decoder] = LocalDecoder
) -> TreeSFTTrainer | TreeGRPOTrainer:
    """Load the models and set up the trainer, in that order: ZeRO-3 changes how models load."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    policy = Policy(spec, *_load(spec.start), read_metadata(spec.start), decoder)
    if not isinstance(spec.stage, GrpoStage):
        return TreeSFTTrainer(policy, sft_config(spec))

    (task,) = spec.tasks
    reward = load_reward(spec.reward.function, spec.reward) if spec.reward.function else None
    judge = load_task(task.name, task.options, spec.reward)
    worker = RolloutWorker(spec, judge, policy.vocabulary, policy.world, reward)
    reference = (
        policy.place(_load(spec.reference or spec.start)[0]) if spec.needs_reference() else None
    )
    return TreeGRPOTrainer(policy, reference, worker, grpo_config(spec))


def _load(folder: Path) -> tuple[PreTrainedModel, ModelVocabulary]:
    model, vocabulary = load_model(folder, None)
    use_tree_attention(model)
    return model, vocabulary
