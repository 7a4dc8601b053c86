"""The coordinates of line and bar charts, which the report's template draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

WIDTH, HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, WIDTH - 22, 10, HEIGHT - 40
_MAX_POINTS = 75

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, list[Point]] = field(default_factory=dict)
    bars: dict[str, list[tuple[float, float, float, str]]] = field(default_factory=dict)
    left: int = _LEFT
    right: int = _RIGHT
    bottom: int = _BOTTOM


@dataclass(frozen=True)
class _Axis:
    """An axis from 0 to a round number, between the pixels `first` and `last`."""

    step: float
    count: int
    first: int
    last: int

    @classmethod
    def to(cls, largest: float, first: int, last: int, finest: float = 1e-6) -> "_Axis":
        rough = max((largest or 1) / 5, finest)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough - 1e-12)
        return cls(step, max(math.ceil(largest / step - 1e-9), 1), first, last)

    def at(self, value: float) -> float:
        return round(self.first + value / (self.step * self.count) * (self.last - self.first), 1)

    def ticks(self, style: str) -> list[Tick]:
        values = (self.step * n for n in range(self.count + 1))
        return [(self.at(value), format(value, style)) for value in values]


def line_chart(
    title: str, x_title: str, series: Mapping[str, Sequence[Point]], *, share: bool = False
) -> Chart:
    points = [point for line in series.values() for point in line]
    x = _Axis.to(max(x for x, _ in points), _LEFT, _RIGHT, finest=1)
    y = _Axis.to(1 if share else max(y for _, y in points), _BOTTOM, _TOP)
    lines = {name: [(x.at(a), y.at(b)) for a, b in line] for name, line in series.items()}
    return Chart(title, x_title, x.ticks(",.0f"), y.ticks(".0%" if share else "g"), lines=lines)


def bar_chart(
    title: str, x_title: str, labels: Sequence[str], series: Mapping[str, Sequence[float]]
) -> Chart:
    """Lay out grouped bars, each as its left edge, its top, its width and its label."""
    y = _Axis.to(1.1 * max(max(values) for values in series.values()), _BOTTOM, _TOP)
    slot = (_RIGHT - _LEFT) / len(labels)
    width = 0.76 * slot / len(series)
    bars = {
        name: [
            (_LEFT + (i + 0.12) * slot + number * width, y.at(value), width, f"{value:.1f}")
            for i, value in enumerate(values)
        ]
        for number, (name, values) in enumerate(series.items())
    }
    ticks = [(_LEFT + (i + 0.5) * slot, label) for i, label in enumerate(labels)]
    return Chart(title, x_title, ticks, y.ticks("g"), bars=bars)


def downsample(points: Sequence[Point]) -> list[Point]:
    """Average neighbouring points, so that a long curve stays small and legible."""
    size = math.ceil(len(points) / _MAX_POINTS)
    chunks = (points[i : i + size] for i in range(0, len(points), size))
    return [(fmean(x for x, _ in chunk), fmean(y for _, y in chunk)) for chunk in chunks]
