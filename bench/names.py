"""What `forkwise bench` can time, and on what. Reading this needs no torch."""

from typing import Any

# Each is the module of this package that holds `measure(subject)`.
ENTRIES = ("threads", "answer", "rollout", "train", "step", "merge", "memory", "llama")

# The least ratios that are aimed at, for one subject: this shape, in float32 on a CPU.
GOAL_SHAPE = "smollm2-135m"
GOALS = {"threads": 3.3, "answer": 0.85, "rollout": 3, "train": 3, "step": 2, "merge": 4}

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_KEYS, values, strict=True))
    for name, values in {
        "tiny": ("llama", 2, 64, 128, 4, 2, 16, 512),
        "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49152),
        "qwen3-1.7b": ("qwen3", 28, 2048, 6144, 16, 8, 128, 151936),
    }.items()
}
