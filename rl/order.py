"""The order in which a stage goes through its data."""

from collections.abc import Sequence
from random import Random

from forkwise.configs.schema import GrpoStage
from forkwise.data.stored import trace_lengths
from forkwise.rl.spec import StageSpec

_BATCHES_PER_WINDOW = 16


def step_indices(spec: StageSpec) -> list[list[int]]:
    """List each step's traces or problems by index. No world size can change this order."""
    stage, rng = spec.stage, Random(f"{spec.seed}/{spec.name}/order")
    if isinstance(stage, GrpoStage):
        size = stage.prompts
        order = _epochs(len(spec.problems), stage.steps * size, rng)
    else:
        size = stage.traces_per_step()
        lengths = trace_lengths(spec.traces)
        order = _by_length(_epochs(len(lengths), stage.steps * size, rng), lengths, size, rng)
    return [order[start : start + size] for start in range(0, len(order), size)]


def _epochs(size: int, count: int, rng: Random) -> list[int]:
    """List `count` indices below `size`, in as many shuffled epochs as that takes."""
    order: list[int] = []
    while len(order) < count:
        order += rng.sample(range(size), size)
    return order[:count]


def _by_length(
    order: Sequence[int], lengths: Sequence[int], batch_size: int, rng: Random
) -> list[int]:
    """Regroup neighbours into batches of similar length, which are easy to share out evenly."""
    regrouped: list[int] = []
    window = batch_size * _BATCHES_PER_WINDOW
    for start in range(0, len(order), window):
        near = sorted(order[start : start + window], key=lengths.__getitem__)
        batches = [near[i : i + batch_size] for i in range(0, len(near), batch_size)]
        rng.shuffle(batches)
        regrouped += [index for batch in batches for index in batch]
    return regrouped
