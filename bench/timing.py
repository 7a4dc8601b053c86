"""Running the sides of a comparison in turn, and holding them to the same result."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

from forkwise.bench.subject import Subject

Name = TypeVar("Name")
Side = Callable[[], tuple[float, Tensor]]  # a figure, and what was computed

# Of the norm. Rounding stays well below these, and a wrong mask or position does not.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class Mismatch(RuntimeError):
    """The two sides did not compute the same thing, so their times say nothing."""


@dataclass(frozen=True)
class Result:
    """Medians. A spread is the range of the repeats, as a share of their median."""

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
    """With `costs`, less is better."""
    ratio = (median(ours) / median(baseline)) ** (-1 if costs else 1)
    spreads = [(max(side) - min(side)) / median(side) for side in (ours, baseline)]
    return Result(median(ours), median(baseline), ratio, unit, spreads[0], spreads[1], details)


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def in_turn(
    subject: Subject, sides: Mapping[Name, Side]
) -> tuple[dict[Name, list[float]], dict[Name, Tensor]]:
    """Each side's figures, and what it last computed. A GPU gets one more round, to compile."""
    unused = int(torch.cuda.is_available())
    figures: dict[Name, list[float]] = {name: [] for name in sides}
    computed: dict[Name, Tensor] = {}
    turns = [*sides] * (unused + subject.repeats)
    for done, name in enumerate(turns, 1):
        figure, computed[name] = sides[name]()
        figures[name].append(figure)
        subject.progress(done, len(turns))
    return {name: values[unused:] for name, values in figures.items()}, computed


def race(subject: Subject, ours: Side, baseline: Side) -> Result:
    """Of two sides that give their seconds."""
    seconds, computed = in_turn(subject, {"ours": ours, "baseline": baseline})
    check_same(computed["ours"], computed["baseline"], subject.dtype)
    return result(seconds["ours"], seconds["baseline"], "seconds", costs=True)


def check_count(ours: Tensor, baseline: Tensor) -> None:
    if ours.shape != baseline.shape:
        raise Mismatch(f"forkwise computed {ours.numel()} values, its baseline {baseline.numel()}")


def check_same(ours: Tensor, baseline: Tensor, dtype: torch.dtype, tolerance: float = 0) -> None:
    """Around the mean: a random model's log-probabilities are all near that of a guess."""
    check_count(ours, baseline)
    ours, baseline = ours.cpu().double(), baseline.cpu().double()
    error = float((ours - baseline).norm() / (baseline - baseline.mean()).norm())
    if not error <= (tolerance or _TOLERANCES[dtype]):
        raise Mismatch(f"forkwise and its baseline differ by {error:.2g} of the result's size")
