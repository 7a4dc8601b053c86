"""Training one stage, from one model folder to another, on this rank."""

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PrinterCallback

from forkwise.configs.schema import GrpoStage
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.load import load_model, write_side_files
from forkwise.models.metadata import read_metadata
from forkwise.models.precision import compute_dtype
from forkwise.models.save import Weights, save_in_pieces
from forkwise.rl.callbacks import CheckpointCallback, MastersCallback
from forkwise.rl.checkpoint import latest_checkpoint
from forkwise.rl.checkpoint_tensors import check_finite, exact_weights, load_weights
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.placement import place, tile_mlps
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import ShardSizes, shard_sizes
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
    weights = _finite(inference_model.masters(), spec.name)
    if world.rank == 0:
        save_in_pieces(spec.out, inference_model.skeleton, weights)
        write_side_files(spec.out, vocabulary, read_metadata(spec.start).trained_on(spec.tasks))
    else:
        deque(weights, maxlen=0)  # each is gathered from all ranks
    return sizes


def build_trainer(
    spec: StageSpec, decoder: Callable[..., Decoder] = LocalDecoder
) -> tuple[TreeSFTTrainer | TreeGRPOTrainer, InferenceModel, ModelVocabulary]:
    """Load the models and set up the trainer, in that order: ZeRO-3 changes how models load."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    stage, world = spec.stage, World(spec.sharding.tensor)
    model, vocabulary = _load(spec.start)
    inference_model = InferenceModel(model, world, lora=bool(spec.lora.rank))
    if spec.lora.rank:
        torch.manual_seed(spec.seed)
        add_lora(model, spec.lora, list(vocabulary.tags))
    if checkpoint := spec.checkpointing and latest_checkpoint(spec.checkpointing.checkpoints):
        load_weights(checkpoint, model)
    steps_done = int(checkpoint.name) if checkpoint else 0
    steps = Dataset.from_dict({"indices": step_indices(spec)[steps_done:]})
    optimizers = Muon(model, stage.learning_rate) if stage.optimizer == "muon" else None, None
    masters = MastersCallback(exact_weights(model), world)
    # Without DeepSpeed the parameters are the float32 masters themselves, under autocast.
    dtype = compute_dtype(spec.engine) if spec.uses_deepspeed else torch.float32
    place(model, spec.sharding, dtype)
    if spec.sharding.mlp_tiles > 1:
        tile_mlps(model, spec.sharding.mlp_tiles)
    common: dict[str, Any] = {"optimizers": optimizers, "callbacks": [masters]}
    if not isinstance(stage, GrpoStage):
        sft = TreeSFTTrainer(model, spec, vocabulary, world, steps, **common)
        return sft, inference_model, vocabulary

    (task,) = spec.tasks
    reward = load_reward(spec.reward.function) if spec.reward.function else None
    worker = RolloutWorker(spec, load_task(task.name, task.options), vocabulary, world, reward)
    reference = None
    if stage.kl and not spec.lora.rank:
        place(reference := _load(spec.start)[0], spec.sharding, dtype)
    grpo = TreeGRPOTrainer(model, reference, inference_model, worker, decoder, steps, **common)
    return grpo, inference_model, vocabulary


def _finite(weights: Weights, stage: str) -> Weights:
    for name, weight in weights:
        check_finite(f"stages.{stage}", [weight])
        yield name, weight


def _load(folder: Path) -> tuple[PreTrainedModel, ModelVocabulary]:
    model, vocabulary = load_model(folder, None)
    use_tree_attention(model)
    return model, vocabulary
