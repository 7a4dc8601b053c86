"""Merging anyone's checkpoints by activations, one stage or expert after another."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch

from forkwise.configs.schema import Merge
from forkwise.console import console, progress_bar
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import UserError
from forkwise.launch.merging.given_data import generated_data, read_stage_data
from forkwise.launch.merging.protect import StageMerge, merge_by_activations
from forkwise.launch.merging.stage_data import StageData
from forkwise.merge.activations.fit import why_unsupported
from forkwise.merge.activations.memory import open_memory
from forkwise.merge.conflicts import Conflict
from forkwise.merge.embeddings import read_vocabulary
from forkwise.merge.io.checkpoint import Checkpoint, open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.merge import write_merge
from forkwise.merge.tensors import MergePlan, Merger
from forkwise.models.files import MOMENTS


@dataclass(frozen=True)
class Part:
    """Updates that were learned from the same data, and so are merged as one."""

    updates: Sequence[Update]
    data: StageData


def parts_of(updates: Sequence[Update], sources: Sequence[str], settings: Merge) -> list[Part]:
    """Pair the updates with their data. With none to be had, say so and return no part."""
    last, checked = updates[-1].end, settings.check.problems
    if len(sources) not in (0, 1, len(updates)):
        raise UserError(f"Give --data once for all, or once for each of the {len(updates)} stages.")
    template = Merger(MergePlan(updates)).template  # refuses checkpoints that do not match
    reason = why_unsupported(template)
    if not reason and read_vocabulary(template.folders) is None:
        reason = f"{template.name} has no tokenizer"
    if sources and reason:
        raise UserError(f"--data cannot be used, since {reason}. Give --method sum.")
    if sources:
        groups = [updates] if len(sources) == 1 else [[update] for update in updates]
        return [
            Part(group, read_stage_data(source, group[-1].end.folders[-1], checked))
            for group, source in zip(groups, sources, strict=True)
        ]
    names, data = generated_data(last.folders[-1], checked)
    are_experts = len({update.start for update in updates}) < len(updates)
    if data and not (reason or are_experts):
        tasks = ", ".join(names)
        console.print(f"With no --data, the merge reads the model's answers on the task {tasks}.")
        return [Part(updates, data)]
    why = f" ({reason})" if reason else ""
    console.print(f"With no --data, the merge is the plain `sum`, which protects nothing{why}.")
    return []


def merge_parts(
    parts: Sequence[Part],
    settings: Merge,
    device: torch.device,
    dtype: torch.dtype | None,
    out: Path,
) -> tuple[list[Conflict], list[dict[str, Any]]]:
    """Merge the parts in turn into the empty folder `out`, and return its rows and checks."""
    base = running = parts[0].updates[0].start
    conflicts, checks = list[Conflict](), list[dict[str, Any]]()
    with TemporaryDirectory(dir=out.parent) as scratch:
        for part in parts:
            work, fitted = (Path(mkdtemp(dir=scratch)) for _ in range(2))
            job = _job(part, running, settings, device, work)
            with progress_bar("merge") as progress:
                rows, details = merge_by_activations(job, fitted, progress)
            conflicts, checks = conflicts + rows, [*checks, {"stage": job.update.name, **details}]
            for folder in (work, *running.folders * (running is not base)):
                shutil.rmtree(folder)
            running = open_checkpoint(fitted, "the merged model")
        plan = MergePlan([Update(running.name, base, running)], step=settings.step)
        write_merge(plan, out, dtype, stands_for=[each for part in parts for each in part.updates])
        (running.folders[0] / MOMENTS).rename(out / MOMENTS)
    return conflicts, checks


def _job(
    part: Part, running: Checkpoint, settings: Merge, device: torch.device, work: Path
) -> StageMerge:
    """Put the part's updates on the running model, and give both models the same tokens."""
    first, name = part.updates[0].start, " + ".join(update.name for update in part.updates)
    updates = [*[Update(running.name, first, running)] * (running is not first), *part.updates]
    end = Merger(MergePlan(updates)).template
    is_chain = len({update.start for update in updates}) == len(updates)
    if not is_chain or len(end.folders) > 1:  # experts, or an adapter, have no folder to run
        end = _written(MergePlan(updates), work / "end", name)
    known, tokens = (read_vocabulary(each.folders) or {} for each in (running, end))
    start, shapes = (
        running,
        {(c.architecture.token_rows, c.architecture.tied) for c in (running, end)},
    )
    if known != tokens or len(shapes) > 1:
        plan = MergePlan([Update(name, running, end)], step=0)
        start = _written(plan, work / "start", running.name)
    return StageMerge(
        Update(name, start, end),
        part.data,
        open_memory(running.folders[0]),
        is_pretrained=True,
        whole_tokens=tokens.keys() - known.keys() if known else (),
        settings=settings,
        seed=0,
        device=device,
        load=Reasoner,
    )


def _written(plan: MergePlan, folder: Path, name: str) -> Checkpoint:
    folder.mkdir()
    write_merge(plan, folder, torch.float32)
    return open_checkpoint(folder, name)
