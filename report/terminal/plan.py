"""The output of `forkwise plan`, as tables for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from forkwise.report.terminal.table import table


def plan_pages(plan: Mapping[str, Any]) -> Iterator[Table | Text]:
    yield Text(
        f"{plan['model_parameters']:,} parameters on {plan['devices']} x "
        f"{_size(plan['device_bytes'])}. Its largest stage is {plan['stage']}, "
        f"which {'fits' if plan['fits'] else 'does not fit'}, with up to "
        f"{plan['micro_batch_tokens']:,} tokens in a micro-batch."
    )
    rows = [(name.replace("_", " "), size) for name, size in plan["per_device_bytes"].items()]
    rows += [("offloaded to the host", plan["offloaded_bytes"])]
    rows += [("sent in a step", plan["communicated_bytes"])]
    yield table(["for each device", ""], [(name, _size(size)) for name, size in rows])
    if merge := plan["merge"]:
        yield Text(
            f"A merge reads about {merge['tokens']:,} tokens on each side. It needs "
            f"{_size(merge['device_bytes'])} on one device, and {_size(merge['host_bytes'])} of "
            "the host's memory."
        )
    disk = [(name.replace("_", " "), _size(size)) for name, size in plan["disk_bytes"].items()]
    yield table(["on disk, at the peak", ""], disk)
    yield Text("That counts weights and moments alone, on a file system with hard links.")
    hours = [*plan["hours"]["stages"].items(), ("total", plan["hours"]["total"])]
    yield table(["stage", "hours"], [(name, f"{value:,.1f}") for name, value in hours])
    yield Text(plan["hours"]["basis"])
    yield table(
        ["matrix", "shape", "tensor split", "in a group's rank"],
        [
            (name, _shape(row["shape"]), row["split"], _shape(row["per_device"]))
            for name, row in plan["splits"].items()
        ],
    )
    yield table(
        ["zero", "tensor", "offload", "memory", "sent in a step", "fits"],
        [_strategy(strategy) for strategy in plan["strategies"]],
    )
    if best := plan["recommended"]:
        settings = (
            f"sharding.{key}={str(value).lower()}"
            for key, value in best.items()
            if value != plan["sharding"][key] or key in ("zero", "tensor")
        )
        yield Text(f"Recommended: {' '.join(settings)}")
    else:
        yield Text(
            "Nothing fits. Try more devices, sharding.recompute=true, sharding.mlp_tiles, "
            "lora.rank, vllm.mode=server, or a lower threads.max_total_tokens, micro_tokens or "
            "engine.cache_tokens."
        )


def _strategy(row: Mapping[str, Any]) -> tuple[str, ...]:
    zero, tensor, optimizer, parameters = row["sharding"].values()
    offload = "both" if parameters else "optimizer" if optimizer else ""
    sizes = _size(row["total"]), _size(row["communicated_bytes"])
    return str(zero), str(tensor), offload, *sizes, "yes" if row["fits"] else "no"


def _shape(shape: list[int]) -> str:
    return " x ".join(map(str, shape))


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**28 else f"{size / 2**20:,.1f} MiB"
