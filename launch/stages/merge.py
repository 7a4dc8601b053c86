"""A run's merge of one stage into the running model."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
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
from forkwise.report.html.heatmap import write_report

_TAGS = [tag.value for tag in Tag]


def run_merge(run: RunContext, stage: str, history: Sequence[tuple[str, Path, Path]]) -> None:
    """`history` has the name, the start and the end of each stage so far."""
    name, began, settings = merge_name(stage), run.begin(), run.config.merge
    _, start, end = history[-1]
    wanted = run.config.step_of(stage)
    searches = wanted == AUTO and bool(retained_measures(run.config, stage, run.inputs))
    step = 1.0 if wanted == AUTO else float(wanted)
    method = Method(settings.method, settings.memory, settings.max_correction)
    if run.config.model.name is None:  # random weights hold nothing: the first stage is the base
        method, history = (method, history[1:]) if history[1:] else (Method("sum"), history)
    updates = [Update(n, open_checkpoint(a), open_checkpoint(b)) for n, a, b in history]
    plan = MergePlan(updates, len(updates) - 1, method, step, _TAGS, best_device().type)
    model = run.folder.output(run.model(name))
    whole = run.folder.output(run.folder.stage(name) / ".forkwise-whole")
    with progress_bar(name) as update, (whole if searches else model).folder() as partial:
        conflicts = write_merge(plan, partial, progress=update)

    details: dict[str, Any] = {}
    if searches:
        # The result is linear in the step, so the method itself runs only once.
        line = MergePlan(
            [replace(updates[-1], end=open_checkpoint(whole.path))], whole_tokens=_TAGS
        )

        def write(step: float) -> Path:
            run.begin()
            with model.folder() as partial:
                write_merge(replace(line, step=step), partial)
            return run.model(name)

        def load(wanted: Candidate) -> Reasoner:
            return run.reasoner(wanted if isinstance(wanted, Path) else write(wanted))

        step, details["auto"] = StepSearch(run.config, stage, run.inputs, load).choose(start, end)
        console.print(f"{stage} is merged at a step of {step:g}")
        write(step)
    whole.remove()

    with TemporaryDirectory() as scratch:
        write_report(Path(scratch), method, step, conflicts)
        for path in run.folder.conflict_report(name):
            run.folder.output(path).write_text(Path(scratch, path.name).read_text(encoding="utf-8"))
    run.tracker.log_conflicts(stage, [asdict(conflict) for conflict in conflicts])
    found = {"method": method.name, "step": step, **summarize(conflicts), **details}
    run.record(name, "merge", began, merge=found)
