"""A response in a terminal, with its threads side by side."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from forkwise.console import printable
from forkwise.data.response import Row, children_of
from forkwise.data.trace import End

_MIN_WIDTH = 20  # columns for one thread; threads that do not fit wrap to another row
_FRAME = 4  # columns that a panel's border and padding take
_BORDERS = {None: "yellow", End.RETURNED: "green", End.GAVE_UP: "red", End.CANCELLED: "dim"}


def side_by_side(tree: Sequence[Row], width: int) -> Group:
    return Group(*_blocks(tree, width))


def _blocks(tree: Sequence[Row], width: int) -> Iterator[RenderableType]:
    text = ""
    for part in tree:
        text += part.get("text", "")
        if "ends" in part:
            yield _text(text)
            yield from _fork(part, width)
            text = ""
    if text:
        yield _text(text)


def _fork(fork: Row, width: int) -> Iterator[Table]:
    children = children_of(fork)
    per_row = max(min(len(children), width // _MIN_WIDTH), 1)
    panel_width = max(width // per_row, _FRAME + 1)
    panels = [
        Panel(
            side_by_side(child, panel_width - _FRAME),
            box.ROUNDED,
            title=f"{number} {end or ''}".replace("_", " ").strip(),
            title_align="left",
            border_style=_BORDERS[end],
            width=panel_width,
        )
        for number, (child, end) in enumerate(children, 1)
    ]
    for start in range(0, len(panels), per_row):
        (row := Table.grid()).add_row(*panels[start : start + per_row])
        yield row


def _text(text: str) -> Text:
    shown = Text(printable(text.strip()), overflow="fold")
    shown.highlight_regex(r"</?(spawn|race|task|return|thread)>", "cyan")
    return shown
