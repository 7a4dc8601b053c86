"""An export's weights: those of the final model, rounded to the export's dtype tensor by tensor."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from forkwise.errors import UserError
from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.roles import meta_model
from forkwise.merge.io.writer import amend_config
from forkwise.storage.shards import write_weights


def write_rounded(model: Path, target: Path, dtype_name: str) -> None:
    """Write a model's weights in another dtype into `target`, which has the model's other files."""
    dtype, checkpoint = getattr(torch, dtype_name), open_checkpoint(model)
    # transformers loads a few sensitive tensors, such as some routers' biases, in float32 always.
    kept = [name.replace("*", ".*") for name in meta_model(model)._get_dtype_plan(dtype)]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for key, entry in checkpoint.entries.items():
            if not entry.dtype.is_floating_point or any(re.search(k, entry.name) for k in kept):
                yield entry.name, entry.load()
                continue
            if not (rounded := checkpoint.read(key).to(dtype)).isfinite().all():
                raise UserError(
                    f"{entry.name} overflows {dtype_name}, so nothing is exported. "
                    "Give --dtype float32 or export.dtype=float32."
                )
            yield entry.name, rounded

    write_weights(tensors(), target)
    amend_config(target, checkpoint.architecture, dtype)
