"""The arguments that TRL's SFT and GRPO trainers have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments

from forkwise.configs.deepspeed import deepspeed_config
from forkwise.models.precision import compute_dtype
from forkwise.rl.spec import StageSpec
from forkwise.rl.trl_patches import keep_to_one_device

Arguments = TypeVar("Arguments", bound=TrainingArguments)


def trainer_arguments(kind: Callable[..., Arguments], spec: StageSpec, **own: Any) -> Arguments:
    """Build a trainer's config of some `kind`, from a stage's settings and the trainer's `own`."""
    bfloat16 = compute_dtype(spec.engine) == torch.bfloat16
    deepspeed = deepspeed_config(spec.sharding, bfloat16=bfloat16) if spec.uses_deepspeed else {}
    precision = deepspeed.pop("bf16", None)
    arguments = kind(**_common(spec) | {"deepspeed": deepspeed or None} | own)
    if precision:  # set afterwards, as transformers refuses `bf16` to DeepSpeed's CPU ranks
        arguments.bf16, arguments.hf_deepspeed_config.config["bf16"] = bfloat16, precision
        arguments.hf_deepspeed_config.trainer_config_process(arguments)
    keep_to_one_device(arguments)
    return arguments


def _common(spec: StageSpec) -> dict[str, Any]:
    stage, sharded = spec.stage, spec.uses_deepspeed
    return {
        "output_dir": str(spec.out),
        "seed": spec.seed,
        "max_steps": stage.steps,
        "per_device_train_batch_size": max(stage.traces_per_step() // spec.world_size, 1),
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": "warmup_stable_decay",
        "warmup_steps": stage.warmup_steps,
        "lr_scheduler_kwargs": {
            "num_decay_steps": round(stage.decay_share * stage.steps),
            "decay_type": "linear",
        },
        "accelerator_config": {"use_configured_state": sharded},
        "bf16": False,  # without DeepSpeed, the trainers enter autocast themselves
        "activation_checkpointing": spec.sharding.recompute,
        "use_cpu": not sharded and not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
