"""The `eval` object: how well, and how soon, a model answered."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from forkwise.data.response import Row
from forkwise.data.trace import Status
from forkwise.evals.bootstrap import mean_interval

_MOST_LEVELS = 10  # more distinct numbers than these are a scale, which is cut into quarters
_BUDGETS = 10
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)")


def summarize(rows: Sequence[Row], beside: Sequence[Row] = ()) -> Row:
    """The budgets span the rows `beside` too, so that several models share them."""
    samples = 1 + max(row["sample"] for row in rows)
    paths = sorted(row["critical_path"] for row in rows)
    judged = with_verdicts(rows)
    budgets = _budgets([*rows, *beside]) if judged else []
    return {
        **_means(rows, samples),
        "samples": samples,
        "pass_at": pass_at(judged, samples) if judged else {},
        "critical_path_median": float(median(paths)),
        "critical_path_p95": float(paths[math.ceil(len(paths) * 95 / 100) - 1]),
        "latency": fmean(row["latency"] for row in rows),
        "peak_context": max(row["peak_context"] for row in rows),
        "mean_peak_context": fmean(row["peak_context"] for row in rows),
        "nested_rate": fmean(row["depth"] > 1 for row in rows),
        **endings(rows),
        "intervals": {
            "accuracy": mean_interval(rows, "correct"),
            "critical_path": mean_interval(rows, "critical_path"),
        },
        "by_difficulty": {level: _means(r, samples) for level, r in by_difficulty(rows).items()},
        "budgets": [[budget, accuracy_within(rows, budget)] for budget in budgets],
    }


def endings(rows: Sequence[Row]) -> Row:
    """How the answers ended: a count of each status, and the shares complete and truncated."""
    counts = {"statuses": dict(Counter(str(row["status"]) for row in rows))}
    return counts | {
        "complete_rate": complete_share(counts),
        "truncation_rate": truncated_share(counts),
    }


def with_verdicts(rows: Iterable[Row]) -> list[Row]:
    """The answers that were judged, which leaves out those to rows with no gold."""
    return [row for row in rows if row["correct"] is not None]


def accuracy(rows: Iterable[Row]) -> float | None:
    judged = with_verdicts(rows)
    return fmean(row["correct"] for row in judged) if judged else None


def pass_at(rows: Sequence[Row], samples: int) -> dict[str, float]:
    """The chance that one of k samples is right, without bias (Chen et al., arXiv 2107.03374)."""
    right = [sum(r["correct"] for r in rows[i : i + samples]) for i in range(0, len(rows), samples)]
    return {
        str(k): fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in right)
        for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
    }


def accuracy_within(rows: Sequence[Row], budget: float) -> float:
    return fmean(row["correct"] and row["latency"] <= budget for row in with_verdicts(rows))


def slowest_right(rows: Iterable[Row]) -> float:
    return float(max((row["latency"] for row in rows if row["correct"]), default=1))


def _budgets(rows: Sequence[Row]) -> list[int]:
    """Evenly spaced latencies, up to that of the slowest right answer."""
    slowest = slowest_right(rows)
    return sorted({math.ceil(slowest * n / _BUDGETS) for n in range(1, _BUDGETS + 1)})


def by_difficulty(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Where the problems have no difficulty, the length of the question stands for it."""
    labels = [row["difficulty"] for row in rows]
    if not any(labels):
        labels = _quarters([len(row["question"]) for row in rows], " characters")
    elif len(set(labels)) > _MOST_LEVELS and all(map(_NUMBER.fullmatch, filter(None, labels))):
        quarters = iter(_quarters([float(label) for label in labels if label], ""))
        labels = [label and next(quarters) for label in labels]
    groups = defaultdict(list)
    for label, row in zip(labels, rows, strict=True):
        groups[label or "unknown"].append(row)
    return {label: groups[label] for label in sorted(groups, key=_natural)}


def _means(rows: Sequence[Row], samples: int) -> Row:
    forks = [width for row in rows for width in row["widths"]]
    return {
        "problems": len(rows) // samples,
        "accuracy": accuracy(rows),
        "critical_path": fmean(row["critical_path"] for row in rows),
        "total_tokens": fmean(row["total_tokens"] for row in rows),
        "spawn_rate": fmean(bool(row["widths"]) for row in rows),
        "mean_width": fmean(forks) if forks else 0.0,
        "mean_depth": fmean(row["depth"] for row in rows),
    }


def _quarters(values: Sequence[float], unit: str) -> list[str]:
    ordered = sorted(values)
    tops = [ordered[math.ceil(len(ordered) * quarter / 4) - 1] for quarter in range(1, 5)]
    return [f"up to {tops[bisect_left(tops, value)]:g}{unit}" for value in values]


def _natural(label: str) -> list[str | float]:
    return [float(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(label))]


def complete_share(figures: Mapping[str, Any]) -> float:
    """The share of an evaluation's answers that are well formed and ended by themselves."""
    return _share(figures["statuses"], Status.COMPLETE)


def truncated_share(figures: Mapping[str, Any]) -> float:
    """The share of an evaluation's answers that the token limit or the context cut short."""
    return _share(figures["statuses"], Status.TRUNCATED, Status.CONTEXT_FULL)


def malformed_share(figures: Mapping[str, Any]) -> float:
    """The share of an evaluation's answers that broke the grammar or the limits of forks."""
    return _share(figures["statuses"], Status.MALFORMED, Status.TOO_WIDE, Status.TOO_DEEP)


def _share(statuses: Mapping[str, int], *counted: Status) -> float:
    return sum(statuses.get(status, 0) for status in counted) / sum(statuses.values())
