"""How tensor parallelism splits each matrix.

The embeddings and the head stay whole: scoring needs every logit of a token on one rank.
"""

import re
from typing import Any

from forkwise.configs.errors import UserError

_COLUMN = r".*\.(q_proj|k_proj|v_proj|gate_proj|up_proj)\.(weight|bias)$"
_ROW = r".*\.(o_proj|down_proj)\.weight$"
_PER_HEAD = r".*\.(q_norm|k_norm)\.weight$"  # whole, but each rank sees only its heads' gradient
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def split_axis(name: str) -> int | None:
    """Of a parameter as torch stores it, [outputs, inputs]. A split by column divides outputs."""
    return 0 if re.match(_COLUMN, name) else 1 if re.match(_ROW, name) else None


def partition_config() -> dict[str, Any]:
    specs = [
        {"patterns": [_COLUMN], "partition_type": "column"},
        {"patterns": [_ROW], "partition_type": "row"},
        {"patterns": [_PER_HEAD], "partition_type": "skip", "grad_allreduce": True},
    ]
    return {"use_default_specs": False, "layer_specs": specs}


def check_split(model_config: Any, tensor: int) -> None:
    if tensor == 1:
        return
    if model_config.model_type not in _FAMILIES:
        raise UserError(
            f"sharding.tensor splits {', '.join(_FAMILIES)} models, not {model_config.model_type}"
        )
    for key in ("num_key_value_heads", "intermediate_size"):
        if (size := getattr(model_config, key)) % tensor:
            raise UserError(f"sharding.tensor={tensor} does not divide the model's {key}, {size}")
