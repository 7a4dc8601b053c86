"""Training one stage, from one model folder to another, on this rank."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PrinterCallback

from forkwise.configs.schema import GrpoStage
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.context import usable_prompts
from forkwise.models.load import load_model, save_model
from forkwise.models.metadata import read_metadata
from forkwise.rl.callbacks import CheckpointCallback
from forkwise.rl.checkpoint import latest_checkpoint
from forkwise.rl.checkpoint_tensors import check_finite, load_weights
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import ShardSizes, partition, shard_sizes
from forkwise.rl.grpo import TreeGRPOTrainer
from forkwise.rl.lora import add_lora
from forkwise.rl.muon import Muon
from forkwise.rl.order import step_indices
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.sft import TreeSFTTrainer
from forkwise.rl.spec import Log, StageSpec
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task


def train_stage(
    spec: StageSpec, log: Log, decoder: Callable[..., Decoder] = LocalDecoder
) -> ShardSizes:
    """Train the model in `spec.start`, and have the first rank save it to `spec.out`."""
    trainer, inference_model, vocabulary = build_trainer(spec, decoder)
    world = trainer.world
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(CheckpointCallback(spec, world, log))
    try:
        trainer.train()
    finally:
        if isinstance(trainer, TreeGRPOTrainer):
            trainer.rollout_engine.close()
    assert trainer.model is not None
    sizes = shard_sizes(trainer.model, trainer.optimizer, world.size)
    device = torch.device("cpu") if world.rank == 0 else None
    with inference_model.filled(torch.float32, device) as model:
        if world.rank == 0:
            check_finite(f"stages.{spec.name}", model.parameters())
            metadata = read_metadata(spec.start).trained_on(spec.tasks)
            save_model(spec.out, model, vocabulary, metadata)
    return sizes


def build_trainer(
    spec: StageSpec, decoder: Callable[..., Decoder] = LocalDecoder
) -> tuple[TreeSFTTrainer | TreeGRPOTrainer, InferenceModel, ModelVocabulary]:
    """Load the models and set up the trainer, in that order: ZeRO-3 changes how models load."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    stage, world = spec.stage, World(spec.sharding.tensor)
    model, vocabulary = _load(spec.start)
    usable, _ = usable_prompts(spec.problems, model.config, vocabulary, f"stages.{spec.name}")
    spec = replace(spec, problems=usable)  # the others were reported when the run began
    inference_model = InferenceModel(model, world)
    if spec.lora.rank:
        torch.manual_seed(spec.seed)
        add_lora(model, spec.lora, list(vocabulary.tags))
    if checkpoint := spec.checkpointing and latest_checkpoint(spec.checkpointing.checkpoints):
        load_weights(checkpoint, model)
    steps_done = int(checkpoint.name) if checkpoint else 0
    steps = Dataset.from_dict({"indices": step_indices(spec)[steps_done:]})
    optimizers = Muon(model, stage.learning_rate) if stage.optimizer == "muon" else None, None
    partition(model, spec.sharding)
    if not isinstance(stage, GrpoStage):
        sft = TreeSFTTrainer(model, spec, vocabulary, world, steps, optimizers=optimizers)
        return sft, inference_model, vocabulary

    (task,) = spec.tasks
    reward = load_reward(spec.reward.function) if spec.reward.function else None
    worker = RolloutWorker(spec, load_task(task.name, task.options), vocabulary, world, reward)
    reference = None
    if stage.kl and not spec.lora.rank:
        partition(reference := _load(spec.start)[0], spec.sharding)
    grpo = TreeGRPOTrainer(
        model, reference, inference_model, worker, decoder, steps, optimizers=optimizers
    )
    return grpo, inference_model, vocabulary


def _load(folder: Path) -> tuple[PreTrainedModel, ModelVocabulary]:
    model, vocabulary = load_model(folder)
    use_tree_attention(model)
    return model, vocabulary
