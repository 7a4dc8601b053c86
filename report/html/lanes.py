"""A stored tree on a time axis: a lane for each thread, with the critical path marked."""

from dataclasses import dataclass, field, replace

from forkwise.data.response import Row, children_of
from forkwise.data.trace import End
from forkwise.report.rendering import shorten

_MAX_LANES = 48
_MAX_CHARACTERS = 16_000  # of all the threads of one tree


@dataclass
class Bar:
    start: int  # in sampled tokens, with a worker for every thread
    length: int
    text: str
    critical: bool = False


@dataclass
class Lane:
    path: tuple[int, ...]  # its child numbers from the root, counted across all of a thread's forks
    end: str | None
    bars: list[Bar] = field(default_factory=list)


@dataclass(frozen=True)
class Drawing:
    lanes: list[tuple[Lane, str]]  # each with its text
    left_out: int  # threads
    end: int  # the time of its last token


def lanes(tree: list[Row]) -> list[Lane]:
    """Lay out a lane for each thread of a tree, in reading order."""
    found: list[Lane] = []
    for bar in _lay_out(tree, Lane((), None), 0, found)[1]:
        bar.critical = True
    return found


def drawing(tree: list[Row]) -> Drawing:
    """Lay out as much of a tree as a page has room for, however large the tree is."""
    found = lanes(tree)
    shown = [replace(lane, bars=lane.bars[:_MAX_LANES]) for lane in found[:_MAX_LANES]]
    texts = ["\n".join(bar.text.strip() for bar in lane.bars) for lane in found[:_MAX_LANES]]
    # The longest texts share the room that the shorter ones leave.
    room, lengths = _MAX_CHARACTERS, sorted(map(len, texts), reverse=True)
    while len(lengths) > 1 and lengths[-1] * len(lengths) <= room:
        room -= lengths.pop()
    return Drawing(
        [
            (lane, shorten(text, room // len(lengths)))
            for lane, text in zip(shown, texts, strict=True)
        ],
        len(found) - len(shown),
        max((bar.start + bar.length for lane in found for bar in lane.bars), default=1),
    )


def _lay_out(tree: list[Row], lane: Lane, now: int, found: list[Lane]) -> tuple[int, list[Bar]]:
    """Add a thread's lanes to `found`. Returns its end time and the bars on its longest path."""
    found.append(lane)
    longest, children = [], 0
    for part in tree:
        if "sampled" in part:
            lane.bars.append(Bar(now, len(part["sampled"]), part["text"]))
            longest.append(lane.bars[-1])
            now += len(part["sampled"])
        elif "ends" in part:
            placed = []
            for child, end in children_of(part):
                children += 1
                wins = "race" in part and end == End.RETURNED
                child_lane = Lane((*lane.path, children), end)
                placed.append((wins, *_lay_out(child, child_lane, now, found)))
            _, now, bars = max(placed, key=lambda entry: entry[:2])
            longest += bars
    return now, longest
