"""The sizes of some public models, so that they can be planned for and timed with no download."""

from typing import Any

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    "tie_word_embeddings",
)
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_KEYS, values, strict=True))
    for name, values in {
        "tiny": ("llama", 2, 64, 128, 4, 2, 16, 512, True),
        "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
        "qwen2.5-0.5b": ("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True),
        "qwen3-1.7b": ("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, True),
        "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
        "qwen3-32b": ("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, False),
    }.items()
}
HUB_SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": SHAPES["smollm2-135m"],
    "Qwen/Qwen3-1.7B": SHAPES["qwen3-1.7b"],
    "Qwen/Qwen3-8B": SHAPES["qwen3-8b"],
    "Qwen/Qwen3-32B": SHAPES["qwen3-32b"],
}
