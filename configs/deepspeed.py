"""A run's DeepSpeed configuration: a preset, the user's overrides, and tensor parallelism."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from forkwise.configs.schema import Sharding
from forkwise.errors import UserError

BUCKET = 20_000_000  # elements; DeepSpeed's own default takes 2 GB whatever the model's size

# Only the recipe sets these: checkpoints, the planner and parity with one process rely on them.
_RECIPE_KEYS = (
    *("optimizer", "scheduler", "gradient_clipping"),
    *("fp16", "bf16", "bfloat16", "amp", "torch_autocast", "data_types"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)
_OFFLOADS = {"offload_optimizer": "offload_optimizer", "offload_parameters": "offload_param"}

# The parameters that tensor parallelism splits: by column (their outputs), or by row (inputs).
_COLUMN = r".*\.(q_proj|k_proj|v_proj|gate_proj|up_proj)\.(weight|bias)$"
_ROW = r".*\.(o_proj|down_proj)\.weight$"
_PER_HEAD = r".*\.(q_norm|k_norm)\.weight$"  # whole, but each rank sees only its heads' gradient
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

_log = logging.getLogger(__name__)


def zero_stage(sharding: Sharding, *, bfloat16: bool) -> int:
    """The ZeRO stage that runs. Only from stage 1 does DeepSpeed give out its float32 masters."""
    return max(sharding.zero, int(bfloat16))


def deepspeed_config(sharding: Sharding, *, bfloat16: bool) -> dict[str, Any]:
    """Build the DeepSpeed configuration for a sharding. The trainer fills in what is "auto"."""
    user = _read(sharding.deepspeed) if sharding.deepspeed else {}
    zero: dict[str, Any] = {"reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET}
    if sharding.zero == 3:
        # By default small tensors stay whole on every rank, and a small model is all small tensors.
        zero["stage3_param_persistence_threshold"] = 0
    zero |= {key: {"device": "cpu"} for name, key in _OFFLOADS.items() if getattr(sharding, name)}
    zero |= user.get("zero_optimization", {}) | {"stage": zero_stage(sharding, bfloat16=bfloat16)}
    config = {
        # DeepSpeed's own Adam for CPUs takes minutes to compile, and keeps its state otherwise.
        "zero_force_ds_cpu_optimizer": False,
        **{key: value for key, value in user.items() if key not in _RECIPE_KEYS},
        "zero_optimization": zero,
        "bf16": {"enabled": bfloat16},
        # A step has tens of micro-batches, and a sum in bfloat16 would drop much of the later ones.
        "data_types": {"grad_accum_dtype": "fp32"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    if sharding.tensor > 1:
        specs = [
            {"patterns": [_COLUMN], "partition_type": "column"},
            {"patterns": [_ROW], "partition_type": "row"},
            {"patterns": [_PER_HEAD], "partition_type": "skip", "grad_allreduce": True},
        ]
        splits = {"use_default_specs": False, "layer_specs": specs}
        config["tensor_parallel"] = {"autotp_size": sharding.tensor, "partition_config": splits}
    return config


def adopt_deepspeed_file(sharding: Sharding) -> None:
    """Copy the settings of the user's DeepSpeed file into `sharding`, for checks and plans."""
    if not sharding.deepspeed:
        return
    user = _read(sharding.deepspeed)
    if ignored := [key for key in _RECIPE_KEYS if user.get(key, {}) != {}]:
        _log.warning("%s: the recipe decides %s", sharding.deepspeed, ", ".join(ignored))
    try:
        zero = user.get("zero_optimization", {})
        sharding.zero = zero.get("stage", sharding.zero)
        sharding.tensor = user.get("tensor_parallel", {}).get("autotp_size") or sharding.tensor
        devices = {
            n: zero[key].get("device", "none") for n, key in _OFFLOADS.items() if key in zero
        }
    except AttributeError:
        raise UserError(f"{sharding.deepspeed}: a section is not a JSON object") from None
    for name, device in devices.items():
        if device not in ("cpu", "none"):
            raise UserError(
                f"{sharding.deepspeed}: the offload device must be cpu or none, not {device!r}"
            )
        setattr(sharding, name, device == "cpu")


def _read(path: str) -> dict[str, Any]:
    def without_auto(section: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if value != "auto"}

    try:
        user = json.loads(Path(path).read_bytes(), object_hook=without_auto)
    except (OSError, ValueError) as error:
        raise UserError(f"sharding.deepspeed: cannot read {path} as JSON: {error}") from None
    if not isinstance(user, dict):
        raise UserError(f"sharding.deepspeed: {path} must hold a JSON object")
    return user


def split_axis(name: str) -> int | None:
    """The axis on which tensor parallelism splits a parameter of [outputs, inputs], if any."""
    return 0 if re.match(_COLUMN, name) else 1 if re.match(_ROW, name) else None


def check_split(model_config: Any, tensor: int) -> None:
    """Raise unless tensor parallelism can split this model over `tensor` ranks."""
    if tensor == 1:
        return
    if model_config.model_type not in _FAMILIES:
        raise UserError(
            f"sharding.tensor splits {', '.join(_FAMILIES)} models, not {model_config.model_type}"
        )
    for key in ("num_key_value_heads", "intermediate_size"):
        if (size := getattr(model_config, key)) % tensor:
            raise UserError(f"sharding.tensor={tensor} does not divide the model's {key}, {size}")
