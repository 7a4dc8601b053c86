"""95% intervals from a bootstrap over problems. A prompt that repeats is one problem."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np

from forkwise.data.problems import Turn
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout

_RESAMPLES = 10_000
_AT_ONCE = 2**20  # entries of the resamples in memory


def mean_interval(rollouts: Sequence[Rollout], key: str) -> list[float] | None:
    interval: list[float] | None = _estimate(lambda mean: mean, rollouts, (rollouts, key))[
        "interval"
    ]
    return interval


def compare(ours: Sequence[Rollout], theirs: Sequence[Rollout]) -> dict[str, Row]:
    """Paired by question. More favours ours, and `speed_up` is `shortening` times `parallelism`."""

    def both(key: str) -> list[tuple[Sequence[Rollout], str]]:
        return [(ours, key), (theirs, key)]

    def times_less(key: str) -> Row:
        return _estimate(lambda a, b: b / a, ours, *both(key))

    return {
        "accuracy": _estimate(lambda a, b: a - b, ours, *both("correct")),
        "speed_up": times_less("response.critical_path"),
        "shortening": times_less("response.total_tokens"),
        "parallelism": _estimate(
            lambda a, b, path_a, path_b: (a / path_a) / (b / path_b),
            ours,
            *both("response.total_tokens"),
            *both("response.critical_path"),
        ),
        "latency": times_less("response.latency"),
        **({"seconds": times_less("response.seconds")} if ours[0].response.seconds else {}),
    }


def _estimate(
    figure: Callable[..., Any], drawn: Sequence[Rollout], *columns: tuple[Sequence[Rollout], str]
) -> Row:
    """Of a `figure` of the columns' means. A question weighs as much as it does in `drawn`."""
    from scipy.stats import bootstrap

    _, first_key = columns[0]  # a verdict is None where there is no gold
    counts = Counter(r.problem.turns() for r in drawn if attrgetter(first_key)(r) is not None)
    if not counts:
        return {"value": None, "interval": None}
    weights = np.array([*counts.values()], dtype=float)
    totals = [weights * _by_question(rollouts, key, [*counts]) for rollouts, key in columns]

    def statistic(weights: Any, *totals: Any, axis: int = -1) -> Any:
        return figure(*(total.sum(axis) / weights.sum(axis) for total in totals))

    value = float(statistic(weights, *totals))
    if len(counts) < 2:
        return {"value": value, "interval": None}
    found = bootstrap(
        (weights, *totals),
        statistic,
        n_resamples=_RESAMPLES,
        batch=max(_AT_ONCE // len(counts), 1),
        paired=True,
        method="percentile",
        rng=0,
    )
    return {"value": value, "interval": list(map(float, found.confidence_interval))}


def _by_question(
    rollouts: Sequence[Rollout], key: str, questions: Sequence[tuple[Turn, ...]]
) -> np.ndarray:
    values = defaultdict(list)
    for r in rollouts:
        if (value := attrgetter(key)(r)) is not None:
            values[r.problem.turns()].append(value)
    return np.array([fmean(values[question]) for question in questions])
