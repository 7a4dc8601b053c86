"""The `eval` object: how well, and how soon, a model answered."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from forkwise.data.response import Row
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status
from forkwise.evals.bootstrap import mean_interval

_MOST_LEVELS = 10  # more distinct numbers than these are a scale, which is cut into quarters
_BUDGETS = 10
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)")


def summarize(rollouts: Sequence[Rollout], beside: Sequence[Rollout] = ()) -> Row:
    """The budgets span the rollouts `beside` too, so that several models share them."""
    samples = 1 + max(r.sample for r in rollouts)
    paths = sorted(r.response.critical_path for r in rollouts)
    judged = with_verdicts(rollouts)
    budgets = _budgets([*rollouts, *beside]) if judged else []
    return {
        **_means(rollouts, samples),
        "samples": samples,
        "pass_at": pass_at(judged, samples) if judged else {},
        "critical_path_median": float(median(paths)),
        "critical_path_p95": float(paths[math.ceil(len(paths) * 95 / 100) - 1]),
        "latency": fmean(r.response.latency for r in rollouts),
        "peak_context": max(r.response.peak_context for r in rollouts),
        "mean_peak_context": fmean(r.response.peak_context for r in rollouts),
        "nested_rate": fmean(r.response.depth > 1 for r in rollouts),
        **endings(rollouts),
        "intervals": {
            "accuracy": mean_interval(rollouts, "correct"),
            "critical_path": mean_interval(rollouts, "response.critical_path"),
        },
        "by_difficulty": {
            level: _means(r, samples) for level, r in by_difficulty(rollouts).items()
        },
        "budgets": [[budget, accuracy_within(rollouts, budget)] for budget in budgets],
    }


def endings(rollouts: Sequence[Rollout]) -> Row:
    """How the answers ended: a count of each status, and the shares complete and truncated."""
    counts = {"statuses": dict(Counter(str(r.response.status) for r in rollouts))}
    return counts | {
        "complete_rate": complete_share(counts),
        "truncation_rate": truncated_share(counts),
    }


def with_verdicts(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """The answers that were judged, which leaves out those to problems with no gold."""
    return [r for r in rollouts if r.correct is not None]


def accuracy(rollouts: Iterable[Rollout]) -> float | None:
    judged = with_verdicts(rollouts)
    return fmean(bool(r.correct) for r in judged) if judged else None


def pass_at(rollouts: Sequence[Rollout], samples: int) -> dict[str, float]:
    """The chance that one of k samples is right, without bias (Chen et al., arXiv 2107.03374)."""
    right = [
        sum(bool(r.correct) for r in rollouts[i : i + samples])
        for i in range(0, len(rollouts), samples)
    ]
    return {
        str(k): fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in right)
        for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
    }


def accuracy_within(rollouts: Sequence[Rollout], budget: float) -> float:
    return fmean(bool(r.correct) and r.response.latency <= budget for r in with_verdicts(rollouts))


def slowest_right(rollouts: Iterable[Rollout]) -> float:
    return float(max((r.response.latency for r in rollouts if r.correct), default=1))


def _budgets(rollouts: Sequence[Rollout]) -> list[int]:
    """Evenly spaced latencies, up to that of the slowest right answer."""
    slowest = slowest_right(rollouts)
    return sorted({math.ceil(slowest * n / _BUDGETS) for n in range(1, _BUDGETS + 1)})


def by_difficulty(rollouts: Sequence[Rollout]) -> dict[str, list[Rollout]]:
    """Where the problems have no difficulty, the length of the question stands for it."""
    labels = [r.problem.difficulty for r in rollouts]
    if not any(labels):
        labels = _quarters([len(r.response.question) for r in rollouts], " characters")
    elif len(set(labels)) > _MOST_LEVELS and all(map(_NUMBER.fullmatch, filter(None, labels))):
        quarters = iter(_quarters([float(label) for label in labels if label], ""))
        labels = [label and next(quarters) for label in labels]
    groups = defaultdict(list)
    for label, r in zip(labels, rollouts, strict=True):
        groups[label or "unknown"].append(r)
    return {label: groups[label] for label in sorted(groups, key=_natural)}


def _means(rollouts: Sequence[Rollout], samples: int) -> Row:
    forks = [width for r in rollouts for width in r.response.widths]
    return {
        "problems": len(rollouts) // samples,
        "accuracy": accuracy(rollouts),
        "critical_path": fmean(r.response.critical_path for r in rollouts),
        "total_tokens": fmean(r.response.total_tokens for r in rollouts),
        "spawn_rate": fmean(bool(r.response.widths) for r in rollouts),
        "mean_width": fmean(forks) if forks else 0.0,
        "mean_depth": fmean(r.response.depth for r in rollouts),
    }


def _quarters(values: Sequence[float], unit: str) -> list[str]:
    ordered = sorted(values)
    tops = [ordered[math.ceil(len(ordered) * quarter / 4) - 1] for quarter in range(1, 5)]
    return [f"up to {tops[bisect_left(tops, value)]:g}{unit}" for value in values]


def _natural(label: str) -> list[str | float]:
    return [float(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(label))]


def complete_share(metrics: Mapping[str, Any]) -> float:
    """The share of an evaluation's answers that are well formed and ended by themselves."""
    return _share(metrics["statuses"], Status.COMPLETE)


def truncated_share(metrics: Mapping[str, Any]) -> float:
    """The share of an evaluation's answers that the token limit or the context cut short."""
    return _share(metrics["statuses"], Status.TRUNCATED, Status.CONTEXT_FULL)


def malformed_share(metrics: Mapping[str, Any]) -> float:
    """The share of an evaluation's answers that broke the grammar or the limits of forks."""
    return _share(metrics["statuses"], Status.MALFORMED, Status.TOO_WIDE, Status.TOO_DEEP)


def _share(statuses: Mapping[str, int], *counted: Status) -> float:
    return sum(statuses.get(status, 0) for status in counted) / sum(statuses.values())
