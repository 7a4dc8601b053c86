"""A stage's settings, as TRL's trainers take them."""

from typing import Any

import torch
from transformers import TrainingArguments
from trl import GRPOConfig, SFTConfig

from forkwise.configs.deepspeed import deepspeed_config
from forkwise.configs.schema import GrpoStage
from forkwise.models.precision import compute_dtype
from forkwise.rl.spec import StageSpec


def sft_config(job: StageSpec) -> SFTConfig:
    arguments = SFTConfig(**_common(job), dataset_kwargs={"skip_prepare_dataset": True})
    _keep_to_one_device(arguments)
    return arguments


def grpo_config(job: StageSpec, **changes: Any) -> GRPOConfig:
    assert isinstance(job.stage, GrpoStage)
    arguments = GRPOConfig(
        **_common(job) | changes,
        num_generations=job.stage.rollouts,
        temperature=job.stage.temperature,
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


def _common(job: StageSpec) -> dict[str, Any]:
    """What the two trainers' configs have in common."""
    config, stage = job.config, job.stage
    sharded = config.uses_deepspeed()
    bfloat16 = compute_dtype(config.engine) == torch.bfloat16
    return {
        "output_dir": str(job.out),
        "seed": config.seed,
        "max_steps": stage.steps,
        "per_device_train_batch_size": max(stage.traces_per_step() // config.launch.ranks, 1),
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": "warmup_stable_decay",
        "warmup_steps": stage.warmup_steps,
        "lr_scheduler_kwargs": {
            "num_decay_steps": round(stage.decay_share * stage.steps),
            "decay_type": "linear",
        },
        "deepspeed": deepspeed_config(config.sharding, bfloat16=bfloat16) if sharded else None,
        "accelerator_config": {"use_configured_state": sharded},
        "bf16": False,  # the trainers enter autocast themselves
        "activation_checkpointing": config.sharding.recompute,
        "use_cpu": not sharded and not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
