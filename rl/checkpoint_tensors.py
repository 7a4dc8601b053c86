"""A checkpoint's tensors: for each trained parameter one file, with its weight and optimizer state.

They are whole, so that any number of ranks and any sharding can go on from them. The ranks write
side by side, each holding one parameter's at a time.
"""

import hashlib
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from forkwise.errors import UserError
from forkwise.rl.checkpoint import StageProgress, checkpoint_output, damaged, prune
from forkwise.rl.distributed.gather import (
    gather_param,
    gather_tensor_parallel,
    tensor_parallel_shard,
)
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import unwrap_optimizer
from forkwise.storage.files import flush

_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(
    checkpoints: Path, progress: StageProgress, model: nn.Module, optimizer: Any, world: World
) -> None:
    """A collective. The one before is removed only when this one is whole."""
    output = checkpoint_output(checkpoints, len(progress.metrics))
    digests: dict[str, str] = {}  # each rank hashes what it writes, so that nothing is read back
    with output.folder(digests) if world.rank == 0 else nullcontext() as begun:
        draft = world.gather(begun)[0]
        assert draft is not None
        trained = _trained(model)
        for start in range(0, len(trained), world.size):
            mine = {}
            for rank, (name, parameter) in enumerate(trained[start : start + world.size]):
                tensors = {"weight": gather_param(name, parameter, world)}
                for key, value in _state(parameter, unwrap_optimizer(optimizer)).items():
                    tensors[key] = (
                        gather_tensor_parallel(name, value, world) if value.ndim else value
                    )
                if rank == world.rank:
                    mine[name] = tensors
            for name, tensors in mine.items():
                check_finite(name, tensors.values())
                digests[f"{name}.safetensors"] = _write(draft / f"{name}.safetensors", tensors)
        for theirs in world.gather(dict(digests)):
            digests.update(theirs)
        if world.rank == 0:
            progress.write(draft)
    if world.rank == 0:
        prune(checkpoints)


@torch.no_grad()
def load_weights(folder: Path, model: nn.Module) -> None:
    """Before the model is sharded."""
    for name, parameter in _trained(model):
        parameter.copy_(_read(folder, name)["weight"])


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any, world: World) -> None:
    """After DeepSpeed has taken the optimizer over, and before its first step."""
    inner = unwrap_optimizer(optimizer)
    for name, parameter in _trained(model):
        state = {
            key: (tensor_parallel_shard(name, value, world) if value.ndim else value)
            .to(parameter.device)
            .clone()
            for key, value in _read(folder, name).items()
            if key != "weight"
        }
        if not _is_partitioned(parameter):
            inner.state[parameter].update(state)
        elif state:
            if not inner.state:
                _allocate(optimizer.optimizer, state["step"])
            for key in _MOMENTS:
                _set_moment(parameter, key, state[key], world)


def check_finite(name: str, tensors: Iterable[Tensor]) -> None:
    """A step can ruin the weights and still have a finite loss."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UserError(f"{name} has diverged, so this stage is not saved; lower its learning_rate")


def _trained(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def _is_partitioned(parameter: nn.Parameter) -> bool:
    """Whether ZeRO keeps its optimizer state, in flat pieces."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def _state(parameter: nn.Parameter, inner: torch.optim.Optimizer) -> dict[str, Tensor]:
    if not _is_partitioned(parameter):
        return dict(inner.state.get(parameter, {}))
    from deepspeed.utils import safe_get_full_optimizer_state

    moments = {key: safe_get_full_optimizer_state(parameter, key) for key in _MOMENTS}
    return {"step": next(iter(inner.state.values()))["step"], **moments}


def _set_moment(parameter: Any, key: str, value: Tensor, world: World) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

    if not hasattr(parameter, "ds_id"):
        safe_set_full_optimizer_state(parameter, value, key)
        return
    # Under ZeRO-3 the former reads past the end of a tensor that the ranks do not divide.
    size = parameter.ds_tensor.numel()
    piece = value.flatten()[world.group * size :][:size]
    safe_set_local_optimizer_state(parameter, nn.functional.pad(piece, (0, size - len(piece))), key)


def _allocate(zero: Any, step: Tensor) -> None:
    """Adam would make its state in its first step. Each piece counts its own steps."""
    pieces = getattr(zero, "fp32_partitioned_groups_flat", None)
    for piece in pieces or zero.single_partition_of_fp32_groups:
        moments = {key: torch.zeros_like(piece) for key in _MOMENTS}
        zero.optimizer.state[piece] = {"step": step.to(piece.device, copy=True), **moments}
    if not pieces:
        zero._lazy_init_hp_params_optimizer_state()


def _write(path: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the file's SHA-256."""
    data = save({key: tensor.contiguous() for key, tensor in tensors.items()})
    path.write_bytes(data)
    flush(path)  # on a network's file system, only the writer can
    return hashlib.sha256(data).hexdigest()


def _read(folder: Path, name: str) -> dict[str, Tensor]:
    try:
        return load_file(folder / f"{name}.safetensors")
    except (OSError, SafetensorError) as error:
        raise damaged(folder, error) from error
