"""Choosing a merge's step: the one that retains most while the stage keeps its own gain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

# A measure's value at a step, on validation data. More is better.
Scorer = Callable[[float, str], float]

# Half a point of accuracy, or half a percent of perplexity: not worth any of the stage's gain.
_TIE = 0.005


@dataclass(frozen=True)
class Choice:
    step: float
    missed: str | None  # the floor that no step reached, if any
    scores: dict[float, dict[str, float]]  # all that was measured


def choose_step(
    steps: Sequence[float], scorer: Scorer, retained: Sequence[str], floors: Mapping[str, float]
) -> Choice:
    """Choose the step with the best mean of `retained` among those that reach all `floors`.

    Floors are measured in their order and only as far as needed, so list cheap ones first.
    """
    scores = {step: {name: scorer(step, name) for name in retained} for step in steps}
    left = {step: fmean(found.values()) for step, found in scores.items()}
    misses: dict[float, tuple[int, float, str]] = {}
    while left:
        level = max(left.values()) - _TIE
        step = min((s for s, value in left.items() if value >= level), key=lambda s: abs(s - 1))
        del left[step]
        for reached, (name, floor) in enumerate(floors.items()):
            if name not in scores[step]:
                scores[step][name] = scorer(step, name)
            if scores[step][name] < floor:
                misses[step] = reached, scores[step][name], name
                break
        else:
            return Choice(step, None, scores)
    nearest = max(misses, key=misses.__getitem__)
    return Choice(nearest, misses[nearest][2], scores)
