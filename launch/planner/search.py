"""Planning a whole run: its memory as configured, and under every other sharding."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from forkwise.configs.deepspeed import check_split, split_axis
from forkwise.configs.schema import Config, Sharding
from forkwise.configs.validate import check_sharding
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import sample_texts
from forkwise.launch.planner.activations import micro_batch_tokens
from forkwise.launch.planner.disk import disk_bytes
from forkwise.launch.planner.free_space import base_dtype_bytes
from forkwise.launch.planner.hours import basis, stage_hours
from forkwise.launch.planner.memory import plan_stage
from forkwise.launch.planner.merge import merge_plan
from forkwise.launch.planner.sizes import Device, ModelSizes, sizes_of
from forkwise.models.cpu.malloc import return_freed_memory
from forkwise.models.files import check_model_name
from forkwise.models.init import new_config, new_tokenizer
from forkwise.models.load import load_model_config
from forkwise.models.precision import compute_dtype
from forkwise.models.shapes import HUB_SHAPES

GIB = 2**30
_ASSUMED_MEMORY = 80 * GIB
_USABLE_SHARE = 0.95  # the rest is CUDA's own, and fragmentation
_ROOMY_SHARE = 0.5  # of a CPU's memory: its heap may take half as much again as the tensors
_TENSOR_SIZES = (1, 2, 4, 8)  # a wider group would span machines
_SEARCHED = ("zero", "tensor", "offload_optimizer", "offload_parameters")

_log = logging.getLogger(__name__)


def model_config(config: Config) -> Any:
    """Get the model's config without weights. A new model's vocabulary comes from sample traces."""
    name = config.model.name
    if name is None:
        return new_config(config.model.scratch, new_tokenizer(sample_texts(config)))
    if name in HUB_SHAPES and not Path(name).exists():
        return AutoConfig.for_model(**HUB_SHAPES[name], dtype="bfloat16")
    check_model_name(name)
    return load_model_config(name)


def this_device(config: Config) -> Device:
    """Describe this machine's GPU, or one CPU rank's share of the memory."""
    if torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(0).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // config.launch.ranks
    return Device(memory, compute_dtype(config.engine).itemsize, not torch.cuda.is_available())


def target_gpu(config: Config, gibibytes: float | None) -> Device:
    """Describe a GPU of the given size, or else this machine's, or else one of 80 GiB."""
    if gibibytes is None and torch.cuda.is_available():
        return this_device(config)
    memory = int(gibibytes * GIB) if gibibytes else _ASSUMED_MEMORY
    return Device(memory, 4 if config.engine.dtype == "float32" else 2)


def plan_run(config: Config, model: Any, device: Device) -> dict[str, Any]:
    """Build the object that `plan --json` prints, with the cheapest sharding that fits."""
    check_split(model, config.sharding.tensor)
    sizes = sizes_of(model)
    strategies = []
    for other in _alternatives(config, model):
        summary = _summary(other, sizes, device)
        total = summary.pop("per_device_bytes")["total"]
        strategies.append({"sharding": _as_json(other.sharding), "total": total, **summary})
    fitting = [strategy for strategy in strategies if strategy["fits"]]
    best = min(fitting, key=_cost, default=None)
    hours = {key: stage_hours(config, each, sizes, device) for key, each in config.stages.items()}
    return {
        "model_parameters": sizes.elements(),
        "devices": config.launch.ranks,
        "device_bytes": device.memory,
        "sharding": _as_json(config.sharding),
        **_summary(config, sizes, device),
        "micro_batch_tokens": max(micro_batch_tokens(config, s) for s in config.stages.values()),
        "merge": merge_plan(config, sizes),
        "disk_bytes": disk_bytes(config, sizes, base_dtype_bytes(config, model)),
        "hours": {"stages": hours, "total": sum(hours.values()), "basis": basis(config)},
        "splits": _splits(sizes, config.sharding.tensor),
        "strategies": strategies,
        "recommended": best["sharding"] if best else None,
    }


def check_plan(config: Config, model: Any, device: Device) -> None:
    """Refuse a tensor split that cannot be made, and warn if the run is not likely to fit.

    Where a CPU has little memory to spare, this also makes the process keep to the plan.
    """
    check_split(model, config.sharding.tensor)
    summary = _summary(config, sizes_of(model), device)
    if device.cpu and summary["per_device_bytes"]["total"] > _ROOMY_SHARE * device.memory:
        return_freed_memory()
    if not summary["fits"]:
        _log.warning(
            "stages.%s needs about %.1f GiB on each device, of %.1f. See `forkwise plan`.",
            *(summary["stage"], summary["per_device_bytes"]["total"] / GIB, device.memory / GIB),
        )


def _summary(config: Config, sizes: ModelSizes, device: Device) -> dict[str, Any]:
    """Plan the stage that needs the most memory. A tie goes to the later, which lists more."""
    plans = {key: plan_stage(config, stage, sizes, device) for key, stage in config.stages.items()}
    name = max(reversed(plans), key=lambda name: plans[name].per_device_bytes["total"])
    fits = plans[name].per_device_bytes["total"] <= _USABLE_SHARE * device.memory
    return {"stage": name, **asdict(plans[name]), "fits": fits}


def _cost(strategy: dict[str, Any]) -> tuple[bool, int, int]:
    """Rank a strategy. Offloading comes last, as its link is slow and a CPU does the step."""
    return strategy["offloaded_bytes"] > 0, strategy["communicated_bytes"], strategy["total"]


def _alternatives(config: Config, model: Any) -> Iterator[Config]:
    offloads = [(False, False), (True, False), (True, True)]
    for (optimizer, parameters), tensor, zero in product(offloads, _TENSOR_SIZES, range(4)):
        sharding = replace(config.sharding, zero=zero, tensor=tensor, deepspeed=None)
        sharding.offload_optimizer, sharding.offload_parameters = optimizer, parameters
        try:
            check_sharding(other := replace(config, sharding=sharding))
            check_split(model, tensor)
        except UserError:
            continue
        yield other


def _as_json(sharding: Sharding) -> dict[str, Any]:
    return {key: getattr(sharding, key) for key in _SEARCHED}


def _splits(sizes: ModelSizes, tensor: int) -> dict[str, dict[str, Any]]:
    """Describe how each kind of matrix is split over the ranks of a tensor group."""
    splits = {}
    for name, shape in sizes.shapes.items():
        if len(shape) == 2:
            axis = split_axis(name) if tensor > 1 else None
            part = [size // (tensor if index == axis else 1) for index, size in enumerate(shape)]
            split = "whole" if axis is None else ("column", "row")[axis]
            kind = re.sub(r"^.*?\.\d+\.", "", name).removesuffix(".weight")
            splits[kind] = {"split": split, "shape": list(shape), "per_device": part}
    return splits
