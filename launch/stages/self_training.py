"""Sampling a self-training stage's traces from the model that it starts from."""

from collections import Counter
from pathlib import Path

from forkwise.configs.schema import SftStage
from forkwise.console import progress_bar
from forkwise.data.tokenization import SftExample
from forkwise.launch.stages.context import RunContext
from forkwise.tasks.synthesis.rejection_sampling import sample_traces


def sample_own_traces(
    run: RunContext, name: str, stage: SftStage, start: Path
) -> tuple[list[SftExample], Counter[str]]:
    """Return the samples that the stage `name` keeps, and count those dropped by reason."""
    (problem_set,) = run.inputs.own[name].values()
    with progress_bar(f"{name} samples") as update:
        return sample_traces(
            run.reasoner(start),
            problem_set.task,
            run.inputs.train[name],
            stage,
            batch_size=run.config.eval.batch_size,
            progress=update,
        )
