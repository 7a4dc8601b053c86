"""The plot of retention against accuracy, for smollm2.py."""

from collections.abc import Iterator, Mapping

from compare_merges import OURS, title
from experiment import Figures

_SIDE, _MARGIN, _TOP = 300, 56, 30  # pixels
_RIGHT = 1.2  # the share won back at a panel's right edge
_TEXTS = {"prose": "won_back/prose", "Python": "won_back/python"}
_CURVES = {"sum": "#64748b", "gcwm": "#d97706"}
_MARKS = {title(OURS): "#b91c1c", title("replay"): "#1d4ed8"}


def plot(points: Mapping[str, Figures]) -> str:
    """Draw a panel for each kind of text, as SVG. A name `METHOD at STEP` lies on a curve."""
    width, height = len(_TEXTS) * (_SIDE + _MARGIN) + 20, _TOP + _SIDE + 46
    shapes = [
        f'<g transform="translate({_MARGIN + n * (_SIDE + _MARGIN)} {_TOP})">\n'
        + "\n".join(_panel(text, key, points))
        + "\n</g>"
        for n, (text, key) in enumerate(_TEXTS.items())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _panel(text: str, key: str, points: Mapping[str, Figures]) -> Iterator[str]:
    def place(name: str) -> tuple[int, int]:
        point = points[name]
        return round(_SIDE * point[key] / _RIGHT), round(_SIDE * (1 - point["accuracy"]))

    for share in (0, 0.2, 0.4, 0.6, 0.8, 1):
        x, y = round(_SIDE * share / _RIGHT), round(_SIDE * (1 - share))
        yield f'<path d="M{x} 0V{_SIDE}M0 {y}H{_SIDE}" stroke="#e2e8f0"/>'
        yield _text(x, _SIDE + 16, f"{share:.0%}", "middle")
        yield _text(-8, y + 4, f"{share:.0%}", "end")
    yield _text(_SIDE // 2, _SIDE + 36, f"Won back on {text}", "middle")
    yield _text(-8, -14, "Accuracy", "end")
    for method, colour in _CURVES.items():
        names = [name for name in points if name.startswith(f"`{method}` at ")]
        places = [*map(place, [title("none")] * (method == "sum") + names)]
        line = " ".join(f"{x},{y}" for x, y in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}"/>'
        yield from (_dot(*each, 3, colour) for each in places)
    yield from (_dot(*place(name), 5, colour) for name, colour in _MARKS.items())
    legend = _MARKS | {f"{method}, step by step": colour for method, colour in _CURVES.items()}
    for row, (name, colour) in enumerate(legend.items()):
        yield _dot(14, y := _SIDE - 70 + 17 * row, 4, colour)
        yield _text(24, y + 4, name.strip("`"), "start")


def _dot(x: int, y: int, radius: int, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
