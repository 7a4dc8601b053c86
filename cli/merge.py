"""The `merge` command."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from forkwise.configs.schema import Dtype, Memory, Merge, MergeMethod
from forkwise.console import progress_bar, quiet_libraries
from forkwise.errors import UserError
from forkwise.merge.conflicts import summarize
from forkwise.models.files import check_model_name
from forkwise.report.html.heatmap import conflict_files
from forkwise.stdout import result_stream


def merge(
    base: Annotated[str, Argument(help="The folder or Hub id that training started from.")],
    stages: Annotated[list[str], Argument(help="Models or LoRA adapters, in training order.")],
    out: Annotated[Path, Option(help="A new folder for the result.")],
    data: Annotated[
        list[str] | None, Option(help="What the stages learned from: one file, or one for each.")
    ] = None,
    method: Annotated[MergeMethod, Option(help="The merge method.")] = Merge.method,
    step: Annotated[float, Option(min=0, help="The share of the merged update to apply.")] = 1.0,
    strength: Annotated[
        float, Option(min=0, max=1000, help="How strongly the base's own inputs are protected.")
    ] = Merge.strength,
    experts: Annotated[bool, Option("--experts", help="Each stage began from the base.")] = False,
    adapters: Annotated[
        Literal["stacked", "continued"] | None, Option(help="How an adapter follows another.")
    ] = None,
    memory: Annotated[Memory, Option(help="What is remembered of earlier stages.")] = Merge.memory,
    max_correction: Annotated[
        float | None, Option(min=0, help="Cap how far a method with no data may change an update.")
    ] = None,
    dtype: Annotated[Dtype, Option(help="The dtype of the merged weights.")] = "auto",
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(help="Where to compute.")] = "auto",
) -> None:
    """Merge a sequence of stages, or experts trained side by side, into their base model."""
    numbers = {"--step": step, "--strength": strength, "--max-correction": max_correction or 0}
    for option, value in numbers.items():
        if not math.isfinite(value):
            raise UserError(f"{option} must be a finite number, not {value}")
    if data and method != "gcwm-activations":
        raise UserError(f"--method {method} reads only weights, so it has no use for --data")
    for name in [base, *stages]:
        check_model_name(name, ("config.json", "adapter_config.json"))
    if device == "cpu" and method == "gcwm-activations":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the sampler would take any GPU that it sees
    import torch

    from forkwise.launch.merging.checkpoints import merge_parts, parts_of
    from forkwise.merge.devices import merge_devices
    from forkwise.merge.io.sources import open_updates
    from forkwise.merge.merge import write_merge
    from forkwise.merge.methods.continual import Method
    from forkwise.merge.tensors import MergePlan
    from forkwise.models.cpu.malloc import keep_freed_memory
    from forkwise.storage.files import atomic_dir

    quiet_libraries()
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: torch sees no GPU")
    devices = ["cpu"] if device == "cpu" else merge_devices()
    settings, wanted = Merge(strength=strength, step=step), getattr(torch, dtype, None)
    merge_method, checks = Method(method, memory, max_correction), list[dict[str, Any]]()
    with atomic_dir(out) as folder:
        stacked = adapters == "stacked" if adapters else None
        updates = open_updates(base, stages, not experts, stacked)
        parts = parts_of(updates, data or (), settings) if method == "gcwm-activations" else []
        if parts:
            keep_freed_memory()
            on_device = torch.device(devices[0])
            conflicts, checks = merge_parts(parts, settings, on_device, wanted, folder)
        else:
            if method == "gcwm-activations":
                merge_method = replace(merge_method, name="sum")
            plan = MergePlan(updates, method=merge_method, step=step, devices=devices)
            with progress_bar("merge") as update:
                conflicts = write_merge(plan, folder, wanted, update)
        for file, text in conflict_files(merge_method, step, conflicts, checks).items():
            (folder / file).write_text(text, encoding="utf-8")
    metrics = (f"{k} {v:.4g}" for k, v in summarize(conflicts).items() if v is not None)
    done = f"The merged model is in {out}, with conflicts.json and conflicts.svg"
    print(", ".join(metrics), done, sep="\n", file=result_stream())
