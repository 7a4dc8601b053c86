"""Merging one trained stage into the running model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forkwise.configs.schema import AUTO
from forkwise.console import console, progress_bar
from forkwise.data.trace import Tag
from forkwise.engine.reasoner import Reasoner
from forkwise.launch.run_folder.copies import link_model, remove_model
from forkwise.launch.run_folder.folder import merge_name
from forkwise.launch.run_folder.history import merge_method, merged_stages, starting_model
from forkwise.launch.run_folder.segments import restart_model
from forkwise.launch.stages.auto_step import Candidate, StepSearch, retained_measures
from forkwise.launch.stages.context import RunContext
from forkwise.merge.conflicts import summarize
from forkwise.merge.devices import merge_devices
from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.merge import update_sizes, write_merge
from forkwise.merge.methods.continual import Method
from forkwise.merge.tensors import MergePlan
from forkwise.models.precision import release_device
from forkwise.report.html.heatmap import conflict_files

_TAGS = [tag.value for tag in Tag]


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
    method = Method(merge_method(run.config, stage), settings.memory, settings.max_correction)
    updates = [
        Update(each, open_checkpoint(start_of(run, each)), open_checkpoint(run.model(each)))
        for each in merged_stages(run.config, stage)
    ]
    model, full_step = run.folder.output(run.model(name)), run.folder.full_step(name)
    # The result is linear in the step, so a search runs the method itself only once.
    merged = updates[-1]

    def write(step: float) -> Path:
        run.begin()
        remove_model(run.folder, model.path)  # an earlier candidate, to make room on the disk
        if method.name == "sum" and step == 1:
            link_model(run.folder, end, model.path)
        else:
            with model.folder() as draft:
                write_merge(MergePlan([merged], step=step, whole_tokens=_TAGS), draft)
        return model.path

    def load(candidate: Candidate) -> Reasoner:
        return run.reasoner(candidate if isinstance(candidate, Path) else write(candidate))

    if method.name == "sum":
        conflicts = update_sizes(merged)
    else:
        run.stop_sampling()  # vLLM would hold the GPUs' memory
        devices = merge_devices(run.config.launch.ranks)
        plan = MergePlan(updates, len(updates) - 1, method, step, _TAGS, devices)
        with progress_bar(name) as update, (full_step if search else model).folder() as draft:
            conflicts = write_merge(plan, draft, progress=update)
        release_device()
        if search:
            merged = replace(merged, end=open_checkpoint(full_step.path))

    details: dict[str, Any] = {}
    if search:
        step, details["auto"] = StepSearch(run.config, stage, run.inputs, load).choose(start, end)
        console.print(f"{stage} is merged at a step of {step:g}")
    if search or method.name == "sum":
        write(step)
    full_step.remove()

    for file, text in conflict_files(method, step, conflicts).items():
        run.folder.output(run.folder.stage(name) / file).write_text(text)
    run.tracker.log_conflicts(stage, [asdict(conflict) for conflict in conflicts])
    summary = {"method": method.name, "step": step, **summarize(conflicts), **details}
    run.record(name, "merge", began, merge=summary)
