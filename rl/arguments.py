"""The arguments that TRL's SFT and GRPO trainers have in common."""

from typing import Any

import torch

from forkwise.configs.deepspeed import deepspeed_config
from forkwise.models.precision import compute_dtype
from forkwise.rl.spec import StageSpec


def trainer_arguments(spec: StageSpec) -> dict[str, Any]:
    stage, sharded = spec.stage, spec.uses_deepspeed
    bfloat16 = compute_dtype(spec.engine) == torch.bfloat16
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
        "deepspeed": deepspeed_config(spec.sharding, bfloat16=bfloat16) if sharded else None,
        "accelerator_config": {"use_configured_state": sharded},
        "bf16": False,  # the trainers enter autocast themselves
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
