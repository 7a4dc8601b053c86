"""Training one stage of a run, and logging its steps."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

from forkwise.configs.schema import GrpoStage, SftStage
from forkwise.console import progress_bar
from forkwise.data.tokenization import SftExample
from forkwise.data.trace import Trace, forks
from forkwise.errors import UserError
from forkwise.launch.distributed.supervisor import train_on_ranks
from forkwise.launch.inputs.gather import accept_traces
from forkwise.launch.stages.context import RunContext
from forkwise.launch.stages.self_training import sample_own_traces
from forkwise.rl.alarms import Alarms
from forkwise.rl.checkpoint import latest_checkpoint, prune_checkpoints, read_progress
from forkwise.rl.spec import Checkpointing, StageSpec
from forkwise.storage.files import flush
from forkwise.tasks.synthesis.synthesize import Synthesis

_PROGRESS_METRICS = {"sft": {"loss": "loss"}, "grpo": {"accuracy": "right", "spawn_rate": "spawns"}}


def run_training(run: RunContext, name: str, start: Path) -> None:
    stage, began = run.config.stages[name], run.begin()
    synthesis: Synthesis | None = None
    traces: list[Trace] = []
    if isinstance(stage, SftStage):
        synthesis, traces = _sft_traces(run, name, stage, start)
    problems = [] if traces else run.inputs.train[name]
    checkpoints, digest = run.folder.checkpoints(name), run.inputs.digest(name)
    saving = Checkpointing(checkpoints, run.config.run.checkpoint_minutes, run.folder.stop, digest)
    prune_checkpoints(checkpoints)
    past = read_progress(checkpoints).metrics
    with progress_bar(name) as update, run.folder.output(run.model(name)).folder() as out:
        spec = StageSpec.of(
            run.config, name, start, out, traces=traces, problems=problems, checkpointing=saving
        )
        alarms, raised_alarms = Alarms(spec), list[str]()

        def log(step: int, metrics: dict[str, float]) -> None:
            new = dict(alarms.observe(metrics)) if isinstance(stage, GrpoStage) else {}
            run.tracker.log_step(name, step, metrics, new, again=step <= len(past))
            raised_alarms.extend(new)
            shown = _PROGRESS_METRICS[stage.kind].items()
            note = " ".join(f"{label} {metrics[key]:.3f}" for key, label in shown)
            update(step, stage.steps, note if step > len(past) else "")

        for step, metrics in enumerate(past, 1):
            log(step, metrics)
        sizes = train_on_ranks(spec, log, run.cluster)
    flush(run.folder.metrics)
    details = {"traces": synthesis.counts()} if synthesis else {"alarms": raised_alarms}
    run.record(name, stage.kind, began, sharding=asdict(sizes), data=digest, **details)


def _sft_traces(
    run: RunContext, name: str, stage: SftStage, start: Path
) -> tuple[Synthesis, list[Trace]]:
    """Tokenize an SFT stage's traces, or sample them from the model for self-training."""
    inputs, folder = run.inputs, run.folder
    if stage.traces != "self":
        examples, left_out = inputs.tokenizer().examples(inputs.train[name], "the traces")
        inputs.tokenizer().forget(inputs.train[name])
        # A teacher's traces are read back from their file once the stage has a checkpoint.
        earlier = inputs.syntheses[name].dropped if name in inputs.syntheses else Counter[str]()
        synthesis = _as_synthesis(examples, earlier + left_out.report())
        if synthesis.dropped != earlier:
            accept_traces(name, synthesis)
        return synthesis, [example.trace for example in examples]
    examples, dropped = sample_own_traces(run, name, stage, start)
    synthesis = _as_synthesis(examples, dropped)
    if not latest_checkpoint(checkpoints := folder.checkpoints(name)):
        folder.write_traces(name, accept_traces(name, synthesis))
    elif [p.text for p in synthesis.traces] != folder.trace_texts(name):
        raise UserError(
            f"stages.{name}: the model's samples are not those of the checkpoint, as other "
            f"engine settings or hardware can cause. Go back to those, or delete {checkpoints}"
        )
    return synthesis, [example.trace for example in examples]


def _as_synthesis(examples: list[SftExample], dropped: Counter[str]) -> Synthesis:
    forked = sum(bool(forks(example.trace.root)) for example in examples)
    return Synthesis([example.problem for example in examples], forked, dropped)
