"""The order in which a stage goes through its data."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from forkwise.configs.schema import GrpoStage
from forkwise.data.stored import trace_lengths
from forkwise.rl.spec import StageSpec

_BATCHES_PER_WINDOW = 16


def step_indices(spec: StageSpec) -> list[list[int]]:
    """List each step's traces or problems by index. No world size can change this order.

    Each time that a stage's steps were raised, it went on in the order of a stage of that length,
    less what it had trained on. Where that was the order's beginning, the two stages are the same.
    """
    stage = spec.stage
    size = stage.prompts if isinstance(stage, GrpoStage) else stage.traces_per_step()
    order: list[int] = []
    for steps, done, available in [*spec.segments, (stage.steps, stage.steps, None)]:
        rest = _unseen(_planned(spec, steps * size, size, available), order)
        order += rest[: done * size - len(order)]
    return [order[start : start + size] for start in range(0, len(order), size)]


def _planned(spec: StageSpec, count: int, batch_size: int, available: int | None) -> list[int]:
    """List `count` indices into the stage's data, or into the first `available` rows of it."""
    rng = Random(f"{spec.seed}/{spec.name}/order")
    if isinstance(spec.stage, GrpoStage):
        return _epochs(available or len(spec.problems), count, rng)
    lengths = trace_lengths(spec.traces)
    return _by_length(_epochs(available or len(lengths), count, rng), lengths, batch_size, rng)


def _unseen(order: Sequence[int], seen: Sequence[int]) -> list[int]:
    """Leave out of `order` the first occurrences of each index, as often as it has been `seen`."""
    left, rest = Counter(seen), []
    for index in order:
        left[index] -= 1
        if left[index] < 0:
            rest.append(index)
    return rest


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
