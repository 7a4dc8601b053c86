"""Timing the sides of a comparison in turn, and checking that they compute the same result."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

from forkwise.bench.subject import Subject

Name = TypeVar("Name")
Side = Callable[[], tuple[float, Tensor]]  # returns a measurement, and what it computed

# Relative errors. Rounding stays well below these, and a wrong mask or position does not.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class Mismatch(RuntimeError):
    """The two sides did not compute the same thing, so their times say nothing."""


@dataclass(frozen=True)
class Result:
    """The medians of both sides. A spread is the range of the repeats, over their median."""

    ours: float
    baseline: float
    ratio: float  # above 1 favours forkwise
    unit: str
    ours_spread: float
    baseline_spread: float
    details: dict[str, float] = field(default_factory=dict)


def result(
    ours: Sequence[float], baseline: Sequence[float], unit: str, *, costs: bool, **details: float
) -> Result:
    """Summarize both sides' measurements. With `costs`, less is better."""
    ratio = (median(ours) / median(baseline)) ** (-1 if costs else 1)
    spreads = [(max(side) - min(side)) / median(side) for side in (ours, baseline)]
    return Result(median(ours), median(baseline), ratio, unit, spreads[0], spreads[1], details)


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def run_in_turn(
    subject: Subject, sides: Mapping[Name, Side]
) -> tuple[dict[Name, list[float]], dict[Name, Tensor]]:
    """Return each side's measurements and last output. A GPU gets a warm-up round, to compile."""
    warmup = int(torch.cuda.is_available())
    measurements: dict[Name, list[float]] = {name: [] for name in sides}
    computed: dict[Name, Tensor] = {}
    turns = [*sides] * (warmup + subject.repeats)
    for done, name in enumerate(turns, 1):
        measurement, computed[name] = sides[name]()
        measurements[name].append(measurement)
        subject.progress(done, len(turns))
    return {name: values[warmup:] for name, values in measurements.items()}, computed


def compare_times(subject: Subject, ours: Side, baseline: Side) -> Result:
    """Time two sides that return their seconds, and check that they compute the same."""
    seconds, computed = run_in_turn(subject, {"ours": ours, "baseline": baseline})
    check_same(computed["ours"], computed["baseline"], subject.dtype)
    return result(seconds["ours"], seconds["baseline"], "seconds", costs=True)


def check_count(ours: Tensor, baseline: Tensor) -> None:
    if ours.shape != baseline.shape:
        raise Mismatch(f"forkwise computed {ours.numel()} values, its baseline {baseline.numel()}")


def check_same(ours: Tensor, baseline: Tensor, dtype: torch.dtype, tolerance: float = 0) -> None:
    """Compare outputs relative to their spread, as a random model's logprobs are all alike."""
    check_count(ours, baseline)
    ours, baseline = ours.cpu().double(), baseline.cpu().double()
    error = float((ours - baseline).norm() / (baseline - baseline.mean()).norm())
    if not error <= (tolerance or _TOLERANCES[dtype]):
        raise Mismatch(f"forkwise and its baseline differ by {error:.2g} of the result's size")
