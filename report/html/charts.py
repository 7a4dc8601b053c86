"""The coordinates of line and bar charts, which the reports' templates draw."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

_WIDTH, _HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, _WIDTH - 22, 14, _HEIGHT - 40
_MAX_POINTS = 51
_TAG_SIZE = 13
_LEAST_RANGE = 0.04  # of an axis, as a share of its values, so that noise does not fill a chart

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    style: str  # its CSS classes
    dots: bool = False  # at each point
    tag: str = ""  # written at its end
    tag_y: float = 0  # in pixels, once the line is placed


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line] = field(default_factory=list)
    bars: dict[str, list[tuple[float, float, float, str]]] = field(default_factory=dict)
    marks: list[Point] = field(default_factory=list)  # the points that are ringed as the best
    note: str = ""
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT
    right: int = _RIGHT
    bottom: int = _BOTTOM


@dataclass(frozen=True)
class _Axis:
    """An axis between two multiples of a round step, from the pixel `first` to `last`."""

    step: float
    low: int  # in steps
    high: int
    first: int
    last: int

    @classmethod
    def over(cls, values: Sequence[float], first: int, last: int, finest: float = 0) -> "_Axis":
        least, most = min(values), max(values)
        extent = max(most - least, _LEAST_RANGE * max(most, -least))
        rough = max((extent if extent > 1e-12 else 1) / 5, finest)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough * (1 - 1e-9))
        low, high = math.floor(least / step + 1e-9), math.ceil(most / step - 1e-9)
        if low == high:  # a flat line lies between two ticks, but for one at zero
            low, high = low - bool(low), high + 1
        return cls(step, low, high, first, last)

    def at(self, value: float) -> float:
        share = (value / self.step - self.low) / (self.high - self.low)
        return round(self.first + share * (self.last - self.first), 1)

    def ticks(self, style: str) -> list[Tick]:
        values = (self.step * n for n in range(self.low, self.high + 1))
        return [(self.at(value), format(value, style)) for value in values]


def line_chart(
    title: str,
    x_title: str,
    lines: Sequence[Line],
    *,
    share: bool = False,
    marks: Sequence[Point] = (),
) -> Chart:
    """Lay out lines of finite points, on a vertical axis that fits them."""
    points = [*(point for line in lines for point in line.points), *marks]
    xs, ys = zip(*points or [(0, 0)], strict=True)
    x = _Axis.over([0, *xs], _LEFT, _RIGHT, finest=1)
    y = _Axis.over(ys, _BOTTOM, _TOP, finest=0.01 * share)
    if share:  # no tick above 100%
        y = replace(y, high=min(y.high, round(1 / y.step)))
    placed = [replace(line, points=[(x.at(a), y.at(b)) for a, b in line.points]) for line in lines]
    return Chart(
        title,
        x_title,
        x.ticks(",.0f"),
        y.ticks(".0%" if share else ",.6g"),
        lines=_with_tags_apart(placed),
        marks=[(x.at(a), y.at(b)) for a, b in marks],
    )


def _with_tags_apart(lines: Sequence[Line]) -> list[Line]:
    """Put each tag at the height of its line's end, or just below the tag above it."""
    placed: dict[int, Point] = {}
    for at in sorted(range(len(lines)), key=lambda at: lines[at].points[-1][1]):
        x, y = lines[at].points[-1]
        above = [b + _TAG_SIZE for a, b in placed.values() if abs(a - x) < _TAG_SIZE]
        placed[at] = x, max([y, *above])
    excess = max([0, *(y - _BOTTOM for _, y in placed.values())])
    return [replace(line, tag_y=placed[at][1] - excess) for at, line in enumerate(lines)]


def bar_chart(
    title: str, x_title: str, labels: Sequence[str], series: Mapping[str, Sequence[float]]
) -> Chart:
    """Lay out grouped bars, each as its left edge, its top, its width and its label."""
    y = _Axis.over([0, 1.1 * max(max(values) for values in series.values())], _BOTTOM, _TOP)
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
    count = min(len(points), _MAX_POINTS)
    chunks = (points[a:b] for a, b in pairwise(len(points) * n // count for n in range(count + 1)))
    return [(fmean(x for x, _ in chunk), fmean(y for _, y in chunk)) for chunk in chunks]
