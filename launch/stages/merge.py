"""Merging one trained stage into the running model."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forkwise.configs.schema import AUTO, MergeMethod
from forkwise.console import console, progress_bar
from forkwise.data.trace import Tag
from forkwise.engine.reasoner import Reasoner
from forkwise.launch.merging.protect import StageMerge, merge_by_activations
from forkwise.launch.merging.stage_data import data_of_stage
from forkwise.launch.run_folder.copies import link_files, linked_model, remove_model
from forkwise.launch.run_folder.folder import merge_name
from forkwise.launch.run_folder.history import (
    merge_method,
    merged_stages,
    remembered_merge,
    starting_model,
)
from forkwise.launch.run_folder.segments import restart_model
from forkwise.launch.stages.auto_step import Candidate, StepSearch, retained_measures
from forkwise.launch.stages.context import RunContext
from forkwise.merge.activations.fit import why_unsupported
from forkwise.merge.activations.memory import open_memory
from forkwise.merge.conflicts import Conflict, summarize
from forkwise.merge.devices import merge_devices
from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.merge import Progress, update_sizes, write_merge
from forkwise.merge.methods.continual import Method
from forkwise.merge.tensors import MergePlan
from forkwise.models.files import is_moment
from forkwise.models.precision import best_device, release_device
from forkwise.report.html.heatmap import conflict_files

_TAGS = [tag.value for tag in Tag]

_log = logging.getLogger(__name__)


def start_of(run: RunContext, stage: str) -> Path:
    """Locate the model that a stage starts from or, if that is removed, that it went on from."""
    name = starting_model(run.config, stage)
    if name in run.folder.pruned() and (restart := restart_model(run.folder, stage)):
        return restart
    return run.model(name) if name else run.folder.initial_model


def run_merge(run: RunContext, stage: str) -> None:
    """Merge a trained stage into the model that it started from, and record the result."""
    name, began, settings = merge_name(stage), run.begin(), run.config.merge
    start, end = start_of(run, stage), run.model(stage)
    requested = run.config.step_of(stage)
    search = requested == AUTO and bool(retained_measures(run.config, stage, run.inputs))
    step = 1.0 if requested == AUTO else float(requested)
    updates = [
        Update(each, open_checkpoint(start_of(run, each)), open_checkpoint(run.model(each)))
        for each in merged_stages(run.config, stage)
    ]
    method = Method(_method(run, updates[-1]), settings.memory, settings.max_correction)
    job = _job(run, updates[-1]) if method.name == "gcwm-activations" else None
    corrected = job.protects() if job else method.name != "sum"
    model, full_step = run.folder.output(run.model(name)), run.folder.full_step(name)
    # The result is linear in the step, so the method itself runs once, and into `full_step`.
    merged, is_final = updates[-1], corrected and step == 1 and not search
    output, details = model if is_final else full_step, dict[str, Any]()

    def write(step: float) -> Path:
        run.begin()
        remove_model(run.folder, model.path)  # an earlier candidate, to make room on the disk
        is_linked = step == 1 and not corrected
        with linked_model(run.folder, end, model.path) if is_linked else model.folder() as draft:
            if not is_linked:
                write_merge(MergePlan([merged], step=step, whole_tokens=_TAGS), draft)
            link_files(full_step.path, [*filter(is_moment, full_step.written())], draft)
        return model.path

    def load(candidate: Candidate) -> Reasoner:
        return run.reasoner(candidate if isinstance(candidate, Path) else write(candidate))

    if method.name == "sum":
        conflicts = update_sizes(merged)
    else:
        with progress_bar(name) as progress, output.folder() as draft:
            if job:
                conflicts, details = merge_by_activations(job, draft, progress)
            else:
                conflicts = _merge_by_weights(run, updates, method, draft, progress)
        if corrected:
            merged = replace(merged, end=open_checkpoint(output.path))

    if search:
        step, details["auto"] = StepSearch(run.config, stage, run.inputs, load).choose(start, end)
        console.print(f"{stage} is merged at a step of {step:g}")
    if not is_final:
        write(step)
    with model.relinking():
        full_step.remove()

    for file, text in conflict_files(method, step, conflicts).items():
        run.folder.output(run.folder.stage(name) / file).write_text(text)
    run.tracker.log_conflicts(stage, [asdict(conflict) for conflict in conflicts])
    summary = {"method": method.name, "step": step, **summarize(conflicts), **details}
    run.record(name, "merge", began, merge=summary)


def _method(run: RunContext, update: Update) -> MergeMethod:
    method = merge_method(run.config, update.name)
    if method == "gcwm-activations" and (reason := why_unsupported(update.end)):
        _log.warning("%s is merged by `sum`, which protects nothing: %s.", update.name, reason)
        return "sum"
    return method


def _merge_by_weights(
    run: RunContext, updates: Sequence[Update], method: Method, out: Path, progress: Progress
) -> list[Conflict]:
    run.stop_sampling()  # vLLM would hold the GPUs' memory
    devices = merge_devices(run.config.launch.ranks)
    plan = MergePlan(updates, len(updates) - 1, method, 1.0, _TAGS, devices)
    conflicts = write_merge(plan, out, progress=progress)
    release_device()
    return conflicts


def _job(run: RunContext, update: Update) -> StageMerge:
    config, earlier = run.config, remembered_merge(run.config, update.name)
    memory = open_memory(run.model(earlier)) if earlier else None
    if earlier and not memory:
        _log.warning("%s holds no moments, so its tasks are not protected.", run.model(earlier))
    return StageMerge(
        update,
        data_of_stage(config, run.inputs, update.name),
        memory,
        is_pretrained=config.model.name is not None,
        whole_tokens=_TAGS,
        settings=config.merge,
        seed=config.seed,
        device=best_device(),
        load=run.reasoner,
        stop_sampling=run.stop_sampling,
    )
