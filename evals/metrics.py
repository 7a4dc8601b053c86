"""The metrics of an evaluation: accuracy, latency, use of threads, and how the answers ended."""

import logging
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

_MAX_LEVELS = 10  # with more numeric difficulties than this, they are grouped into quartiles
_BUDGETS = 10  # how many latency budgets accuracy is reported at
_MAX_INCOMPLETE = 0.1  # a comparison warns if a larger share of a side's answers is incomplete
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)")

_log = logging.getLogger(__name__)


def summarize(rollouts: Sequence[Rollout], others: Sequence[Rollout] = ()) -> Row:
    """Compute the `eval` object. Its budgets also span `others`, so that models can share them."""
    samples = 1 + max(rollout.sample for rollout in rollouts)
    responses = [rollout.response for rollout in rollouts]
    paths = sorted(response.critical_path for response in responses)
    judged, levels = with_verdicts(rollouts), by_difficulty(rollouts)
    budgets = _budgets([*rollouts, *others]) if judged else []
    return {
        **_means(rollouts, samples),
        "samples": samples,
        "pass_at": pass_at(judged, samples) if judged else {},
        "critical_path_median": float(median(paths)),
        "critical_path_p95": float(paths[math.ceil(len(paths) * 95 / 100) - 1]),
        "latency": fmean(response.latency for response in responses),
        "peak_context": max(response.peak_context for response in responses),
        "mean_peak_context": fmean(response.peak_context for response in responses),
        "nested_rate": fmean(response.depth > 1 for response in responses),
        **endings(rollouts),
        "intervals": {
            "accuracy": mean_interval(rollouts, "correct"),
            "critical_path": mean_interval(rollouts, "response.critical_path"),
        },
        "by_difficulty": {level: _means(group, samples) for level, group in levels.items()},
        "budgets": [[budget, accuracy_within(rollouts, budget)] for budget in budgets],
    }


def endings(rollouts: Sequence[Rollout]) -> Row:
    """Count the answers of each status, and the shares that are complete and truncated."""
    counts = {"statuses": dict(Counter(str(rollout.response.status) for rollout in rollouts))}
    return counts | {
        "complete_rate": complete_share(counts),
        "truncation_rate": truncated_share(counts),
    }


def warn_if_incomplete(title: str, metrics: Mapping[str, Any]) -> None:
    """Warn of one side of a comparison, if many of its answers did not end by themselves."""
    if (share := 1 - complete_share(metrics)) > _MAX_INCOMPLETE:
        _log.warning(
            "%s: %.0f%% of the answers did not complete, so their lengths and any speed-up "
            "against them mean little.",
            *(title, 100 * share),
        )


def with_verdicts(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """Keep the rollouts that were judged, which are those whose problem has a gold answer."""
    return [rollout for rollout in rollouts if rollout.correct is not None]


def accuracy(rollouts: Iterable[Rollout]) -> float | None:
    judged = with_verdicts(rollouts)
    return fmean(bool(rollout.correct) for rollout in judged) if judged else None


def pass_at(rollouts: Sequence[Rollout], samples: int) -> dict[str, float]:
    """Estimate pass@k without bias, for k up to `samples` (Chen et al., arXiv 2107.03374)."""
    groups = (rollouts[start : start + samples] for start in range(0, len(rollouts), samples))
    right = [sum(bool(rollout.correct) for rollout in group) for group in groups]
    return {
        str(k): fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in right)
        for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
    }


def accuracy_within(rollouts: Sequence[Rollout], budget: float) -> float:
    judged = with_verdicts(rollouts)
    return fmean(bool(rollout.correct) and rollout.response.latency <= budget for rollout in judged)


def slowest_correct(rollouts: Iterable[Rollout]) -> float:
    return float(max((each.response.latency for each in rollouts if each.correct), default=1))


def _budgets(rollouts: Sequence[Rollout]) -> list[int]:
    """Space latency budgets evenly, up to the latency of the slowest correct answer."""
    slowest = slowest_correct(rollouts)
    return sorted({math.ceil(slowest * n / _BUDGETS) for n in range(1, _BUDGETS + 1)})


def by_difficulty(rollouts: Sequence[Rollout]) -> dict[str, list[Rollout]]:
    """Group rollouts by difficulty, or by the question's length if no problem has one."""
    labels = [rollout.problem.difficulty for rollout in rollouts]
    if not any(labels):
        labels = _quartiles([len(rollout.response.question) for rollout in rollouts], " characters")
    elif len(set(labels)) > _MAX_LEVELS and all(map(_NUMBER.fullmatch, filter(None, labels))):
        quartiles = iter(_quartiles([float(label) for label in labels if label], ""))
        labels = [label and next(quartiles) for label in labels]
    groups = defaultdict(list)
    for label, rollout in zip(labels, rollouts, strict=True):
        groups[label or "unknown"].append(rollout)
    return {label: groups[label] for label in sorted(groups, key=_natural_key)}


def _means(rollouts: Sequence[Rollout], samples: int) -> Row:
    responses = [rollout.response for rollout in rollouts]
    forks = [width for response in responses for width in response.widths]
    return {
        "problems": len(rollouts) // samples,
        "accuracy": accuracy(rollouts),
        "critical_path": fmean(response.critical_path for response in responses),
        "total_tokens": fmean(response.total_tokens for response in responses),
        "spawn_rate": fmean(bool(response.widths) for response in responses),
        "mean_width": fmean(forks) if forks else 0.0,
        "mean_depth": fmean(response.depth for response in responses),
    }


def _quartiles(values: Sequence[float], unit: str) -> list[str]:
    ordered = sorted(values)
    tops = [ordered[math.ceil(len(ordered) * quarter / 4) - 1] for quarter in range(1, 5)]
    return [f"up to {tops[bisect_left(tops, value)]:g}{unit}" for value in values]


def _natural_key(label: str) -> list[str | float]:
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
