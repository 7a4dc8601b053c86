"""95% intervals from a bootstrap over problems. A prompt that repeats is one problem."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from forkwise.data.problems import Turn, stored_turns
from forkwise.data.response import Row

_RESAMPLES = 10_000
_AT_ONCE = 2**20  # entries of the resamples in memory


def mean_interval(rows: Sequence[Row], key: str) -> list[float] | None:
    interval: list[float] | None = _estimate(lambda mean: mean, rows, (rows, key))["interval"]
    return interval


def compare(ours: Sequence[Row], theirs: Sequence[Row]) -> dict[str, Row]:
    """Paired by question. More favours ours, and `speed_up` is `shortening` times `parallelism`."""

    def both(key: str) -> list[tuple[Sequence[Row], str]]:
        return [(ours, key), (theirs, key)]

    def times_less(key: str) -> Row:
        return _estimate(lambda a, b: b / a, ours, *both(key))

    return {
        "accuracy": _estimate(lambda a, b: a - b, ours, *both("correct")),
        "speed_up": times_less("critical_path"),
        "shortening": times_less("total_tokens"),
        "parallelism": _estimate(
            lambda a, b, path_a, path_b: (a / path_a) / (b / path_b),
            ours,
            *both("total_tokens"),
            *both("critical_path"),
        ),
        **{key: times_less(key) for key in ("latency", "seconds") if key in ours[0]},
    }


def _estimate(
    figure: Callable[..., Any], drawn: Sequence[Row], *columns: tuple[Sequence[Row], str]
) -> Row:
    """Of a `figure` of the columns' means. A question weighs as much as it does in `drawn`."""
    from scipy.stats import bootstrap

    _, first_key = columns[0]  # a verdict is None where there is no gold
    counts = Counter(stored_turns(row) for row in drawn if row[first_key] is not None)
    if not counts:
        return {"value": None, "interval": None}
    weights = np.array([*counts.values()], dtype=float)
    totals = [weights * _by_question(rows, key, [*counts]) for rows, key in columns]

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
    rows: Sequence[Row], key: str, questions: Sequence[tuple[Turn, ...]]
) -> np.ndarray:
    values = defaultdict(list)
    for row in rows:
        if row[key] is not None:
            values[stored_turns(row)].append(row[key])
    return np.array([fmean(values[question]) for question in questions])
