"""Refusing a run whose remaining work cannot fit on the disk."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedConfig

from forkwise.configs.schema import Config
from forkwise.errors import UserError
from forkwise.launch.planner.disk import (
    Stored,
    at_rest,
    bytes_by_kind,
    checkpoint,
    moments,
    total_bytes,
)
from forkwise.launch.planner.sizes import sizes_of
from forkwise.launch.run_folder.folder import RunFolder, with_merges
from forkwise.launch.run_folder.matching import likely_names, open_source
from forkwise.launch.run_folder.segments import raised_stage
from forkwise.rl.checkpoint import has_tensors, latest_checkpoint

_LABELS = {
    "initial": "initial/",
    "stages": "the models of stages and merges",
    "moments": "the merges' moments",
    "checkpoints": "checkpoints",
    "vllm_weights": "vLLM's weights",
    "final": "model/",
    "export": "export/",
}


def check_disk(config: Config, model: PreTrainedConfig, folder: RunFolder) -> None:
    """Compare what the run has yet to write with the free space, on each file system it uses."""
    names, done = with_merges(config.stages), len(folder.finished())
    if source := open_source(config):  # its copies may share their blocks, and then take no space
        done = len(likely_names(config, source))
    elif raised := raised_stage(config, folder):  # its earlier result stays, beside all the rest
        done = names.index(raised)
    if done == len(names):
        return
    sizes, width = sizes_of(model), base_dtype_bytes(config, model)
    now = at_rest(config, sizes, width, done) if source or folder.begun() else []
    if (saved := latest_checkpoint(folder.checkpoints(names[done]))) and has_tensors(saved):
        now.append(checkpoint(config, names[done], sizes))
    future = list(moments(config, sizes, width, done))
    # A link may put stages/ or a stage's checkpoints/ on another file system.
    homes = {i.place: _existing(folder.root / i.place) for held in (now, *future) for i in held}
    devices = {place: home.stat().st_dev for place, home in homes.items()}
    for device in dict.fromkeys(devices.values()):
        here, *later = ([i for i in held if devices[i.place] == device] for held in (now, *future))
        peak = max(later, key=total_bytes)
        home = next(homes[place] for place in homes if devices[place] == device)
        usage = shutil.disk_usage(home)
        # Some network file systems report no size at all.
        if usage.total and total_bytes(peak) - total_bytes(here) > usage.free:
            raise _refusal(config, home, peak, total_bytes(here), usage.free)


def base_dtype_bytes(config: Config, model: PreTrainedConfig) -> int:
    """Return the bytes in which a run's base stores a weight. Most pretrained models take two."""
    unstated = 2 if config.model.name else 4
    return int(getattr(model.dtype, "itemsize", unstated))


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def _refusal(
    config: Config, home: Path, peak: Sequence[Stored], written: int, free: int
) -> UserError:
    kinds = bytes_by_kind(peak)
    parts = ", ".join(f"{_size(size)} for {_LABELS[kind]}" for kind, size in kinds.items() if size)
    ways = ["Free some space", "move the run to a larger disk (run.dir)"]
    if kinds["checkpoints"]:
        ways.append("make stages/STAGE/checkpoints a link to another disk")
    if len({item.place for item in peak if item.kind == "stages"}) > 1:
        ways += ["set run.keep_models=1"] * (config.run.keep_models != 1)
    return UserError(
        f"the run needs {_size(total_bytes(peak) - written)} more on the disk of {home}, which has "
        f"{_size(free)} free. At its peak it holds {parts}. {', or '.join(ways)}."
    )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
