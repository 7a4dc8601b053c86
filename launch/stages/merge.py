"""Merging one trained stage into the running model."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forkwise.configs.schema import AUTO
from forkwise.console import console, progress_bar
from forkwise.data.trace import Tag
from forkwise.engine.reasoner import Reasoner
from forkwise.launch.run_folder.folder import merge_name
from forkwise.launch.stages.auto_step import Candidate, StepSearch, retained_measures
from forkwise.launch.stages.context import RunContext
from forkwise.merge.conflicts import summarize
from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.merge import write_merge
from forkwise.merge.methods.continual import Method
from forkwise.merge.tensors import MergePlan
from forkwise.models.precision import best_device
from forkwise.report.html.heatmap import conflict_files

_TAGS = [tag.value for tag in Tag]


def run_merge(run: RunContext, stage: str, history: Sequence[tuple[str, Path, Path]]) -> None:
    """Merge the last stage of `history`, which has each stage's name, start and end models."""
    name, began, settings = merge_name(stage), run.begin(), run.config.merge
    _, start, end = history[-1]
    requested = run.config.step_of(stage)
    search = requested == AUTO and bool(retained_measures(run.config, stage, run.inputs))
    step = 1.0 if requested == AUTO else float(requested)
    method = Method(settings.method, settings.memory, settings.max_correction)
    if run.config.model.name is None:  # random weights hold nothing, so the first stage is the base
        method, history = (method, history[1:]) if history[1:] else (Method("sum"), history)
    updates = [Update(n, open_checkpoint(a), open_checkpoint(b)) for n, a, b in history]
    plan = MergePlan(updates, len(updates) - 1, method, step, _TAGS, best_device().type)
    model = run.folder.output(run.model(name))
    full_step = run.folder.output(run.folder.stage(name) / ".forkwise-whole")
    with progress_bar(name) as update, (full_step if search else model).folder() as draft:
        conflicts = write_merge(plan, draft, progress=update)

    details: dict[str, Any] = {}
    if search:
        # The result is linear in the step, so the method itself runs only once.
        merged = replace(updates[-1], end=open_checkpoint(full_step.path))

        def write(step: float) -> Path:
            run.begin()
            with model.folder() as draft:
                write_merge(MergePlan([merged], step=step, whole_tokens=_TAGS), draft)
            return run.model(name)

        def load(candidate: Candidate) -> Reasoner:
            return run.reasoner(candidate if isinstance(candidate, Path) else write(candidate))

        step, details["auto"] = StepSearch(run.config, stage, run.inputs, load).choose(start, end)
        console.print(f"{stage} is merged at a step of {step:g}")
        write(step)
    full_step.remove()

    for file, text in conflict_files(method, step, conflicts).items():
        run.folder.output(run.folder.stage(name) / file).write_text(text)
    run.tracker.log_conflicts(stage, [asdict(conflict) for conflict in conflicts])
    summary = {"method": method.name, "step": step, **summarize(conflicts), **details}
    run.record(name, "merge", began, merge=summary)
