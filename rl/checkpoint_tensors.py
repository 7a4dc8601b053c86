"""A checkpoint's tensors: for each trained parameter one file, with its weight and optimizer state.

The tensors are unsharded, so that any world size and sharding can resume from them. The ranks write
in parallel, each holding the tensors of one parameter at a time.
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
from forkwise.rl.checkpoint import StageProgress, checkpoint_output, damaged, prune_checkpoints
from forkwise.rl.distributed.gather import gather_param, gather_tp_shards, tp_shard
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import unwrap_optimizer
from forkwise.storage.files import flush

_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(
    checkpoints: Path, progress: StageProgress, model: nn.Module, optimizer: Any, world: World
) -> None:
    """Save a checkpoint, and remove the previous one once it is complete. This is a collective."""
    output = checkpoint_output(checkpoints, len(progress.metrics))
    digests: dict[str, str] = {}  # each rank hashes what it writes, so that nothing is read back
    with output.folder(digests) if world.rank == 0 else nullcontext() as opened:
        staging = world.gather(opened)[0]
        assert staging is not None
        trainable = _trainable(model)
        for start in range(0, len(trainable), world.size):
            mine = {}
            for rank, (name, parameter) in enumerate(trainable[start : start + world.size]):
                tensors = {"weight": gather_param(name, parameter, world)}
                for key, value in _optimizer_state(parameter, unwrap_optimizer(optimizer)).items():
                    tensors[key] = gather_tp_shards(name, value, world) if value.ndim else value
                if rank == world.rank:
                    mine[name] = tensors
            for name, tensors in mine.items():
                check_finite(name, tensors.values())
                digests[f"{name}.safetensors"] = _write(staging / f"{name}.safetensors", tensors)
        for theirs in world.gather(dict(digests)):
            digests.update(theirs)
        if world.rank == 0:
            progress.write(staging)
    if world.rank == 0:
        prune_checkpoints(checkpoints)


@torch.no_grad()
def load_weights(folder: Path, model: nn.Module) -> None:
    """Load a checkpoint's weights into a model that is not yet sharded."""
    for name, parameter in _trainable(model):
        parameter.copy_(_read(folder, name)["weight"])


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any, world: World) -> None:
    """Restore the optimizer's state, after DeepSpeed has wrapped it and before its first step."""
    inner = unwrap_optimizer(optimizer)
    for name, parameter in _trainable(model):
        state = {
            key: (tp_shard(name, t, world) if t.ndim else t).to(parameter.device).clone()
            for key, t in _read(folder, name).items()
            if key != "weight"
        }
        if not _is_partitioned(parameter):
            inner.state[parameter].update(state)
        elif state:
            if not inner.state:
                _allocate_adam_state(optimizer.optimizer, state["step"])
            for key in _MOMENTS:
                _set_moment(parameter, key, state[key], world)


def check_finite(name: str, tensors: Iterable[Tensor]) -> None:
    """Refuse to save NaN or infinity. A step can ruin the weights and still have a finite loss."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UserError(f"{name} has diverged, so this stage is not saved; lower its learning_rate")


def _trainable(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def _is_partitioned(parameter: nn.Parameter) -> bool:
    """Say whether ZeRO keeps a parameter's optimizer state, in flat partitions."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def _optimizer_state(parameter: nn.Parameter, inner: torch.optim.Optimizer) -> dict[str, Tensor]:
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
    # Under ZeRO-3 that call reads past the end of a tensor that the ranks do not divide.
    size = parameter.ds_tensor.numel()
    piece = value.flatten()[world.group * size :][:size]
    safe_set_local_optimizer_state(parameter, nn.functional.pad(piece, (0, size - len(piece))), key)


def _allocate_adam_state(zero: Any, step: Tensor) -> None:
    """Create the state that Adam would make in its first step. Each partition counts steps."""
    pieces = getattr(zero, "fp32_partitioned_groups_flat", None)
    for piece in pieces or zero.single_partition_of_fp32_groups:
        moments = {key: torch.zeros_like(piece) for key in _MOMENTS}
        zero.optimizer.state[piece] = {"step": step.to(piece.device, copy=True), **moments}
    if not pieces:
        zero._lazy_init_hp_params_optimizer_state()


def _write(path: Path, tensors: dict[str, Tensor]) -> str:
    """Write tensors to a file, and return its SHA-256."""
    data = save({key: tensor.contiguous() for key, tensor in tensors.items()})
    path.write_bytes(data)
    flush(path)  # on a network file system, only the rank that wrote a file can flush it
    return hashlib.sha256(data).hexdigest()


def _read(folder: Path, name: str) -> dict[str, Tensor]:
    try:
        return load_file(folder / f"{name}.safetensors")
    except (OSError, SafetensorError) as error:
        raise damaged(folder, error) from error
