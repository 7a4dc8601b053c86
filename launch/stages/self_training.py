"""Sampling a self-training stage's traces from the model that it starts from."""

from collections import Counter
from pathlib import Path

from forkwise.configs.schema import SftStage
from forkwise.console import progress_bar
from forkwise.data.tokenization import SftExample
from forkwise.launch.stages.context import RunContext
from forkwise.tasks.synthesis.rejection_sampling import sample_traces

BLOCK = 500  # the problems whose samples are stored together; an interruption loses one block


def block_count(run: RunContext, name: str) -> int:
    return -(-len(run.inputs.train[name]) // BLOCK)


def sample_own_traces(
    run: RunContext, name: str, stage: SftStage, start: Path, block: int = 0
) -> tuple[list[SftExample], Counter[str]]:
    """Return the samples that the stage `name` keeps of one block, and count the others."""
    (problem_set,), blocks = run.inputs.own[name].values(), block_count(run, name)
    with progress_bar(f"{name} samples" + f" {block + 1}/{blocks}" * (blocks > 1)) as update:

        def progress(done: int, total: int) -> None:
            run.begin()  # pauses, if the run was asked to
            update(done, total)

        return sample_traces(
            run.reasoner(start),
            problem_set.task,
            run.inputs.tokens.prompts(name)[0],  # the others were named when the run began
            stage,
            range(block * BLOCK, (block + 1) * BLOCK),
            batch_size=run.config.eval.batch_size,
            progress=progress,
            concurrency=run.config.reward.concurrency,
        )
