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

_NARROWEST = 20  # columns; a wider fork goes on in a further row
_FRAME = 4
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
    across = max(min(len(children), width // _NARROWEST), 1)
    each = max(width // across, _FRAME + 1)
    panels = [
        Panel(
            side_by_side(child, each - _FRAME),
            box.ROUNDED,
            title=f"{number} {end or ''}".replace("_", " ").strip(),
            title_align="left",
            border_style=_BORDERS[end],
            width=each,
        )
        for number, (child, end) in enumerate(children, 1)
    ]
    for start in range(0, len(panels), across):
        (row := Table.grid()).add_row(*panels[start : start + across])
        yield row


def _text(text: str) -> Text:
    shown = Text(printable(text.strip()), overflow="fold")
    shown.highlight_regex(r"</?(spawn|race|task|return|thread)>", "cyan")
    return shown
