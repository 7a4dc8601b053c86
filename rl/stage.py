"""Training one stage, from one model folder to another, on this rank."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, TrainingArguments
from trl import GRPOConfig, SFTConfig

from forkwise.configs.errors import UserError
from forkwise.configs.schema import GrpoStage
from forkwise.configs.zero import zero_preset
from forkwise.data.trace import length
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.attention import use_tree_attention
from forkwise.engine.decoder import Decoder
from forkwise.engine.folder import load_model
from forkwise.engine.local import LocalDecoder
from forkwise.engine.precision import compute_dtype
from forkwise.engine.settings import read_settings, write_settings
from forkwise.engine.support import check_prompts
from forkwise.rl.job import Job, Log
from forkwise.rl.muon import Muon
from forkwise.rl.order import by_length, epochs
from forkwise.rl.rollouts import Rollouts
from forkwise.rl.sharding import Held, measure
from forkwise.rl.trainers import TreeGRPOTrainer, TreeSFTTrainer
from forkwise.tasks.registry import load_task


def train(job: Job, log: Log, decoder: Callable[..., Decoder] = LocalDecoder) -> Held:
    trainer = build_trainer(job, decoder)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Forward(job.name, log))
    trainer.train()
    held = measure(trainer.model, trainer.optimizer, job.config.launch.ranks)
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)  # a collective
    if trainer.is_world_process_zero():
        trainer.model.config.use_cache = True  # the trainer turned it off
        trainer.model.save_pretrained(job.out, state_dict=weights)
        trainer.processing_class.save_pretrained(job.out)
        write_settings(job.out, read_settings(job.start))
    return held


def build_trainer(job: Job, decoder: Callable[..., Decoder] = LocalDecoder) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    stage = job.stage
    model, vocabulary = _load(job.start)
    rng = Random(f"{job.config.seed}/{job.name}/order")
    optimizer = Muon(model, stage.learning_rate) if stage.optimizer == "muon" else None

    if isinstance(stage, GrpoStage):
        order = epochs(len(job.problems), stage.steps * stage.prompts, rng)
        check_prompts((job.problems[index] for index in sorted(set(order))), model, vocabulary)
        task = load_task(job.config.task.name, job.config.task.options)
        rollouts = Rollouts(job.config, stage, task, job.problems, vocabulary, decoder, job.name)
        reference = _load(job.start)[0] if stage.kl else None
        return TreeGRPOTrainer(
            model, grpo_config(job), rollouts, order, reference, optimizers=(optimizer, None)
        )

    lengths = [len(trace.prompt) + length(trace.root) for trace in job.traces]
    order = epochs(len(lengths), stage.steps * stage.traces_per_step(), rng)
    order = by_length(order, lengths, stage.traces_per_step(), rng)
    sft = SFTConfig(
        **_arguments(job),
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    _keep_to_one_device(sft)
    return TreeSFTTrainer(model, sft, job, vocabulary, order, optimizers=(optimizer, None))


def grpo_config(job: Job, **changes: Any) -> GRPOConfig:
    assert isinstance(job.stage, GrpoStage)
    arguments = GRPOConfig(
        **_arguments(job) | changes,
        num_generations=job.stage.rollouts,
        shuffle_dataset=False,
        scale_rewards="none",
        loss_type="dapo",
        beta=0.0,
        router_aux_loss_coef=0.0,
        disable_dropout=True,
    )
    _keep_to_one_device(arguments)
    return arguments


def _keep_to_one_device(arguments: TrainingArguments) -> None:
    """A lone process that sees several GPUs would multiply its batch, and use `DataParallel`."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def _load(folder: Path) -> tuple[PreTrainedModel, ModelVocabulary]:
    model, vocabulary = load_model(folder)
    use_tree_attention(model)
    return model, vocabulary


def _arguments(job: Job) -> dict[str, Any]:
    """What the two trainers' configs have in common."""
    config, stage = job.config, job.stage
    sharded = config.uses_deepspeed()
    bfloat16 = compute_dtype(config.engine) == torch.bfloat16
    return {
        "output_dir": str(job.out),
        "seed": config.seed,
        "max_steps": stage.steps,
        "per_device_train_batch_size": stage.traces_per_step() // config.launch.ranks,
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": "warmup_stable_decay",
        "warmup_steps": stage.warmup_steps,
        "lr_scheduler_kwargs": {
            "num_decay_steps": round(stage.decay_share * stage.steps),
            "decay_type": "linear",
        },
        "deepspeed": zero_preset(config.sharding.zero, bfloat16=bfloat16) if sharded else None,
        "accelerator_config": {"use_configured_state": sharded},
        "bf16": False,  # the trainers enter autocast themselves
        "activation_checkpointing": False,
        "use_cpu": not sharded and not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class _Forward(TrainerCallback):
    """Hands each step's metrics to the run."""

    def __init__(self, stage: str, log: Log) -> None:
        self._stage = stage
        self._log = log

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]):
            raise UserError(
                f"stages.{self._stage}: the loss is {logs['loss']} at step {state.global_step}; "
                "lower its learning_rate"
            )
        if state.is_world_process_zero:
            # TRL's figures on completions count all threads as one sequence; ours replace them.
            hidden = ("epoch", "completions/", "rewards/", "clip_ratio/")
            kept = {k: float(v) for k, v in logs.items() if not k.startswith(hidden)}
            self._log(state.global_step, kept)
