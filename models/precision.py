"""Where a model runs, and in which number format. Trained weights are stored in float32."""

import gc

import torch
from torch import nn

from forkwise.configs.schema import Engine


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def release_device() -> None:
    """Free the GPU memory that deleted models held, so that other processes can have it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def compute_dtype(engine: Engine) -> torch.dtype:
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    half = engine.dtype == "bfloat16" or (engine.dtype == "auto" and native)
    return torch.bfloat16 if half else torch.float32


def autocast(engine: Engine, device: torch.device) -> torch.autocast:
    """Set up autocast for training. Its cache is off: it would copy every sharded weight."""
    half = compute_dtype(engine) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, half, cache_enabled=False)


def move_to_device(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Move a model and cast its parameters. Not its buffers: bfloat16 would blur RoPE positions."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, dtype)
    model.to(device)
