"""Training one stage, from one model folder to another, on this rank."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import PreTrainedModel, PrinterCallback

from forkwise.configs.schema import GrpoStage
from forkwise.data.trace import length
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.context import context_length, usable_prompts
from forkwise.models.load import load_model, save_model
from forkwise.models.metadata import read_metadata
from forkwise.rl.arguments import grpo_config, sft_config
from forkwise.rl.callbacks import CheckpointCallback
from forkwise.rl.checkpoint import latest
from forkwise.rl.checkpoint_tensors import check_finite, load_weights
from forkwise.rl.dataset import by_length, epochs
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import ShardSizes, partition, shard_sizes
from forkwise.rl.lora import add_lora
from forkwise.rl.muon import Muon
from forkwise.rl.rollouts import Rollouts
from forkwise.rl.spec import Log, StageSpec
from forkwise.rl.trainers import Course, TreeGRPOTrainer, TreeSFTTrainer
from forkwise.rl.vllm import trl_arguments
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task


def train_stage(
    job: StageSpec, log: Log, decoder: Callable[..., Decoder] = LocalDecoder
) -> ShardSizes:
    trainer = build_trainer(job, decoder)
    course: Course = trainer.course
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(CheckpointCallback(job, course.world, log))
    trainer.train()
    held = shard_sizes(trainer.model, trainer.optimizer, course.world.size)
    first = course.world.rank == 0
    with course.copy.filled(torch.float32, torch.device("cpu") if first else None) as model:
        if first:
            check_finite(f"stages.{job.name}", model.parameters())
            settings = read_metadata(job.start).trained_on(job.config.tasks_of(job.name).values())
            save_model(job.out, model, course.vocabulary, settings)
    return held


def build_trainer(job: StageSpec, decoder: Callable[..., Decoder] = LocalDecoder) -> Any:
    """Models load before a trainer's config exists, which under ZeRO-3 would change how they do."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    config, stage, world = job.config, job.stage, World(job.config.sharding.tensor)
    model, vocabulary = _load(job.start)
    usable, _ = usable_prompts(job.problems, model.config, vocabulary, f"stages.{job.name}")
    job = replace(job, problems=usable)  # the others were named when the run began
    copy = InferenceModel(model, world)
    if config.lora.rank:
        torch.manual_seed(config.seed)
        add_lora(model, config.lora, list(vocabulary.tags))
    if checkpoint := job.resuming and latest(job.resuming.checkpoints):
        load_weights(checkpoint, model)
    done = int(checkpoint.name) if checkpoint else 0
    course = Course(job, vocabulary, world, copy, _steps(job), done)
    optimizers = Muon(model, stage.learning_rate) if stage.optimizer == "muon" else None, None
    partition(model, config.sharding)
    if not isinstance(stage, GrpoStage):
        return TreeSFTTrainer(model, sft_config(job), course, optimizers=optimizers)

    (task,) = config.tasks_of(job.name).values()
    reward = load_reward(config.reward.function) if config.reward.function else None
    rollouts = Rollouts(job, load_task(task.name, task.options), vocabulary, world, reward)
    reference = None
    if stage.kl and not config.lora.rank:
        partition(reference := _load(job.start)[0], config.sharding)
    local = config.vllm.mode == "none"
    vllm = {} if local else trl_arguments(config.vllm, context_length(model.config))
    arguments = grpo_config(job, **vllm)
    return TreeGRPOTrainer(
        model, arguments, course, rollouts, reference, decoder, optimizers=optimizers
    )


def _steps(job: StageSpec) -> list[list[int]]:
    stage, rng = job.stage, Random(f"{job.config.seed}/{job.name}/order")
    if isinstance(stage, GrpoStage):
        size = stage.prompts
        order = epochs(len(job.problems), stage.steps * size, rng)
    else:
        size = stage.traces_per_step()
        lengths = [len(trace.prompt) + length(trace.root) for trace in job.traces]
        order = by_length(epochs(len(lengths), stage.steps * size, rng), lengths, size, rng)
    return [order[start : start + size] for start in range(0, len(order), size)]


def _load(folder: Path) -> tuple[PreTrainedModel, ModelVocabulary]:
    model, vocabulary = load_model(folder)
    use_tree_attention(model)
    return model, vocabulary
