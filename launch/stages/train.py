"""Training one stage of a run, and logging its steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from forkwise.configs.schema import GrpoStage, SftStage
from forkwise.console import console, progress_bar
from forkwise.data.problems import Problem
from forkwise.data.stored import without
from forkwise.data.trace import Trace
from forkwise.launch.distributed.supervisor import train_on_ranks
from forkwise.launch.inputs.collect import accept_traces
from forkwise.launch.run_folder.history import keeps_checkpoint
from forkwise.launch.stages.context import RunContext
from forkwise.launch.stages.continuation import continuation
from forkwise.launch.stages.samples import stored_samples
from forkwise.rl.alarms import Alarms
from forkwise.rl.checkpoint import best_step, prune_checkpoints, read_progress
from forkwise.rl.samples import SampleStore
from forkwise.rl.spec import Checkpointing, StageSpec
from forkwise.storage.files import flush
from forkwise.tasks.synthesis.synthesize import Synthesis

_PROGRESS_METRICS = {"sft": {"loss": "loss"}, "grpo": {"accuracy": "right", "spawn_rate": "spawns"}}


def run_training(run: RunContext, name: str, start: Path) -> None:
    stage, began = run.config.stages[name], run.begin()
    traces: Sequence[Trace] = ()
    problems: Sequence[Problem] = ()
    counts: dict[str, Any] = {}
    if not isinstance(stage, SftStage):
        problems = run.inputs.tokens.prompts(name)[0]  # the others were named when the run began
    elif stage.traces == "self":
        traces, counts = stored_samples(run, name, stage, start)
    else:
        traces, counts = _written_traces(run, name)
    checkpoints, digest = run.folder.checkpoints(name), run.inputs.digest(name)
    minutes, keep_last = run.config.run.checkpoint_minutes, keeps_checkpoint(run.config, name)
    saving = Checkpointing(checkpoints, minutes, run.folder.stop, digest, keep_last)
    prune_checkpoints(checkpoints)
    past = read_progress(checkpoints).metrics
    with progress_bar(name) as update, run.folder.output(run.model(name)).folder() as out:
        spec = StageSpec.of(
            run.config,
            name,
            out=out,
            **continuation(run, name, start),
            traces=traces,
            problems=problems,
            validation=[own.validation for own in run.inputs.own[name].values()],
            checkpointing=saving,
            samples=SampleStore(run.folder.samples(name), 10**6 * run.config.run.samples_mb),
        )
        alarms, raised_alarms = Alarms(spec), list[str]()
        rows: list[dict[str, float]] = []

        def log(step: int, metrics: dict[str, float]) -> None:
            if "validation/accuracy" in metrics and (step > len(past) or not past):
                console.print(_validation_line(name, step, metrics))
            if step == 0:  # only the validation before the first step
                run.tracker.log_step(name, step, metrics, {})
                return
            rows.append(metrics)
            if not metrics:  # a step before a raise, whose row the user has deleted
                return
            new = dict(alarms.observe(metrics)) if isinstance(stage, GrpoStage) else {}
            run.tracker.log_step(name, step, metrics, new, again=step <= len(past))
            raised_alarms.extend(new)
            shown = _PROGRESS_METRICS[stage.kind].items()
            note = " ".join(f"{label} {metrics[key]:.3f}" for key, label in shown)
            update(step, stage.steps, note if step > len(past) else "")

        for step, metrics in enumerate(past, 1):
            log(step, metrics)
        run.stop_sampling()
        sizes = train_on_ranks(spec, log, run.cluster)
    flush(run.folder.metrics)
    details: dict[str, Any] = {"traces": counts} if counts else {"alarms": raised_alarms}
    if stage.keep_best:
        details["best_step"] = best_step(rows)
        console.print(f"{name} keeps the model of step {details['best_step']}")
    run.record(name, stage.kind, began, sharding=asdict(sizes), data=digest, **details)
    run.inputs.tokens.remove(name)


def _validation_line(name: str, step: int, metrics: dict[str, float]) -> str:
    return (
        f"{name}, step {step}: validation accuracy {metrics['validation/accuracy']:.1%}, "
        f"critical path {metrics['validation/critical_path']:.1f}"
    )


def _written_traces(run: RunContext, name: str) -> tuple[Sequence[Trace], dict[str, Any]]:
    """Return the tokens of a stage's traces, and count those kept and dropped."""
    inputs = run.inputs
    # With no stored budget, either all traces fit the default or the run began without one.
    traces, left_out = inputs.tokens.traces(name, run.config.threads.max_total_tokens, store=True)
    left_out.refuse_most_of(inputs.train[name], "the traces")
    # A teacher's traces are read back from their file once the stage has a checkpoint.
    earlier = inputs.syntheses[name].dropped if name in inputs.syntheses else Counter[str]()
    kept = without(inputs.train[name], traces.skipped)
    synthesis = Synthesis(kept, sum(traces.column("forked")), earlier + left_out.report())
    if synthesis.dropped != earlier:
        accept_traces(name, synthesis)
    return traces, synthesis.counts()
