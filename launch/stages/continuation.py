"""How a stage goes on once its `steps` have been raised: from which model, and with which data."""

from pathlib import Path
from typing import Any

from forkwise.configs.schema import SftStage
from forkwise.launch.run_folder.segments import read_segments, restart_model
from forkwise.launch.stages.context import RunContext


def continuation(run: RunContext, name: str, start: Path) -> dict[str, Any]:
    """Return the `start`, `reference` and `segments` of the spec of a stage that begins there."""
    segments, restart = read_segments(run.folder).get(name, []), restart_model(run.folder, name)
    return {
        "start": restart or start,
        "reference": start if restart else None,
        "segments": [(each.steps, each.done, _kept(run, name, each.problems)) for each in segments],
    }


def _kept(run: RunContext, name: str, count: int | None) -> int | None:
    """Count those of a stage's first `count` problems that fit the model, and so are trained on."""
    if count is None:
        return None
    if isinstance(run.config.stages[name], SftStage):
        budget = run.config.threads.max_total_tokens
        left_out = run.inputs.tokens.traces(name, budget, store=True)[0].skipped
    else:
        left_out = frozenset(run.inputs.tokens.prompt_faults(name))
    return count - sum(index < count for index in left_out)
