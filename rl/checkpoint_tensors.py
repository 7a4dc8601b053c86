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
from forkwise.rl.distributed.gather import gather_master, gather_tp_shards, tp_shard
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
                tensors = {"weight": gather_master(name, parameter, world)}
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


def load_weights(folder: Path, model: nn.Module) -> None:
    """Map a checkpoint's weights into a model that is not yet on its device."""
    for name, parameter in _trainable(model):
        parameter.data = _read(folder, name)["weight"]


def exact_weights(model: nn.Module) -> dict[str, Tensor]:
    """Keep hold of the weights that are to be trained, before they are cast to bfloat16."""
    return {name: parameter.data for name, parameter in _trainable(model)}


def load_masters(exact: dict[str, Tensor], model: nn.Module, world: World) -> None:
    """Move `exact` into DeepSpeed's float32 masters, which it has made from the rounded weights."""
    for name, parameter in _trainable(model):
        weight = exact.pop(name)
        # ZeRO-3 has also rounded those that the model then keeps in float32, such as a router's.
        if parameter.dtype != torch.float32 or hasattr(parameter, "ds_id"):
            _set_partition(parameter, None, tp_shard(name, weight, world), world)


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any, world: World) -> None:
    """Restore the optimizer's state, after DeepSpeed has wrapped it and before its first step."""
    inner = unwrap_optimizer(optimizer)
    for name, parameter in _trainable(model):
        state = {
            key: tp_shard(name, t, world) if t.ndim else t
            for key, t in _read(folder, name).items()
            if key != "weight"
        }
        if not _is_partitioned(parameter):
            inner.state[parameter] |= {k: t.to(parameter.device).clone() for k, t in state.items()}
        elif state:
            if not inner.state:
                _allocate_adam_state(optimizer.optimizer, state["step"])
            for key in _MOMENTS:
                _set_partition(parameter, key, state[key], world)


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


def _set_partition(parameter: Any, key: str | None, value: Tensor, world: World) -> None:
    """Set this rank's part of one of Adam's moments, or with no `key` of the float32 master."""
    from deepspeed import utils

    if not hasattr(parameter, "ds_id"):
        parameter.set_full_hp_param(value, key)
        return
    # ZeRO-3's call for a full tensor reads past the end of one that the ranks do not divide.
    size = parameter.ds_tensor.numel()
    piece = value.flatten()[world.group * size :][:size]
    piece = nn.functional.pad(piece, (0, size - len(piece)))
    if key:
        utils.safe_set_local_optimizer_state(parameter, piece, key)
    else:
        utils.safe_set_local_fp32_param(parameter, piece)


def _allocate_adam_state(zero: Any, step: Tensor) -> None:
    """Create the state that Adam would make in its first step. Each partition counts steps."""
    stage3 = getattr(zero, "fp32_partitioned_groups_flat", None)
    for piece in stage3 or [p for group in zero.optimizer.param_groups for p in group["params"]]:
        moments = {key: torch.zeros_like(piece) for key in _MOMENTS}
        zero.optimizer.state[piece] = {"step": step.to(piece.device, copy=True), **moments}
    if not stage3:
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
