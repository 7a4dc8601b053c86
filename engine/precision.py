"""Where a model runs, and in which number format. Stored and trained weights stay in float32."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from forkwise.configs.schema import Engine


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def release_device() -> None:
    """Hand back what dropped models held, so that other processes can have it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def compute_dtype(engine: Engine) -> torch.dtype:
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    half = engine.dtype == "bfloat16" or (engine.dtype == "auto" and native)
    return torch.bfloat16 if half else torch.float32


def autocast(engine: Engine, device: torch.device) -> torch.autocast:
    """For training passes."""
    return torch.autocast(device.type, torch.bfloat16, compute_dtype(engine) == torch.bfloat16)


def place(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Buffers keep their format: rotary frequencies in bfloat16 would blur the positions."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, dtype)
    model.to(device)


@contextmanager
def weights_in(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Decode from rounded copies. Autocast would round every weight again for each token."""
    originals = {parameter: parameter.data for parameter in model.parameters()}
    try:
        for parameter, data in originals.items():
            parameter.data = data.to(dtype)
        yield
    finally:
        for parameter, data in originals.items():
            parameter.data = data
