"""95% confidence intervals from a bootstrap over problems. A repeated prompt counts as one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter, sub
from statistics import fmean
from typing import Any, cast

import numpy as np

from forkwise.data.problems import Turn
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout

_RESAMPLES = 10_000
_BATCH_ENTRIES = 2**20  # how many resampled values are in memory at once

_Column = tuple[Sequence[Rollout], str]  # rollouts, and the attribute to read from each


def mean_interval(rollouts: Sequence[Rollout], key: str) -> list[float] | None:
    """Estimate the interval of the mean of the attribute `key`, if there are enough problems."""
    return cast(list[float] | None, _estimate(lambda mean: mean, (rollouts, key))["interval"])


def compare(ours: Sequence[Rollout], theirs: Sequence[Rollout]) -> dict[str, Row]:
    """Compare two sets of rollouts, paired by question. A higher value favours `ours`.

    `speed_up` is the product of `shortening` and `parallelism`.
    """

    def both(key: str) -> list[_Column]:
        return [(ours, key), (theirs, key)]

    def ratio(key: str) -> Row:
        return _estimate(lambda a, b: b / a, *both(key))

    return {
        "accuracy": _estimate(sub, *both("correct")),
        "speed_up": ratio("response.critical_path"),
        "shortening": ratio("response.total_tokens"),
        "parallelism": _estimate(
            lambda a, b, path_a, path_b: (a / path_a) / (b / path_b),
            *both("response.total_tokens"),
            *both("response.critical_path"),
        ),
        "latency": ratio("response.latency"),
        **({"seconds": ratio("response.seconds")} if ours[0].response.seconds else {}),
    }


def differences(ours: Sequence[Rollout], theirs: Sequence[Rollout]) -> dict[str, Row]:
    """Estimate by how much the means of `ours` exceed those of `theirs`, paired by question."""
    keys = {
        "accuracy": "correct",
        "critical_path": "response.critical_path",
        "total_tokens": "response.total_tokens",
    }
    return {name: _estimate(sub, (ours, key), (theirs, key)) for name, key in keys.items()}


def _estimate(metric: Callable[..., Any], *columns: _Column) -> Row:
    """Estimate a function of the columns' means. The first column weights the questions."""
    from scipy.stats import bootstrap

    counts = {question: len(values) for question, values in _by_question(*columns[0]).items()}
    if not counts:
        return {"value": None, "interval": None}
    weights = np.array([*counts.values()], dtype=float)
    grouped = [_by_question(*column) for column in columns]
    totals = [weights * [fmean(values[question]) for question in counts] for values in grouped]

    def statistic(weights: Any, *totals: Any, axis: int = -1) -> Any:
        return metric(*(total.sum(axis) / weights.sum(axis) for total in totals))

    value = float(statistic(weights, *totals))
    if len(counts) < 2:
        return {"value": value, "interval": None}
    result = bootstrap(
        (weights, *totals),
        statistic,
        n_resamples=_RESAMPLES,
        batch=max(_BATCH_ENTRIES // len(counts), 1),
        paired=True,
        method="percentile",
        rng=0,
    )
    return {"value": value, "interval": list(map(float, result.confidence_interval))}


def _by_question(rollouts: Sequence[Rollout], key: str) -> dict[tuple[Turn, ...], list[float]]:
    values = defaultdict(list)
    for rollout in rollouts:
        if (value := attrgetter(key)(rollout)) is not None:  # `correct` is None with no gold
            values[rollout.problem.turns()].append(value)
    return values
