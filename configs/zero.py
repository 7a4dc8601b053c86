"""The DeepSpeed configuration of each ZeRO stage. The trainer fills in what is "auto"."""

from typing import Any

_BUCKET = 20_000_000  # elements; DeepSpeed's own default takes 2 GB whatever the model's size


def zero_preset(stage: int, *, bfloat16: bool) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": _BUCKET,
        "allgather_bucket_size": _BUCKET,
    }
    if stage == 3:
        # By default small tensors stay whole on every rank, and a small model is all small tensors.
        zero["stage3_param_persistence_threshold"] = 0
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    return {
        "zero_optimization": zero,
        # DeepSpeed's own bf16 mode would save rounded weights, and so lose a small RL update.
        "torch_autocast": {"enabled": bfloat16, "dtype": "bfloat16"},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
