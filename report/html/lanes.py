"""A stored tree on a time axis: a lane for each thread, with the critical path marked."""

from dataclasses import dataclass, field

from forkwise.data.response import Row, children_of
from forkwise.data.trace import End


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


def lanes(tree: list[Row]) -> list[Lane]:
    """Lay out a lane for each thread of a tree, in reading order."""
    found: list[Lane] = []
    for bar in _lay_out(tree, Lane((), None), 0, found)[1]:
        bar.critical = True
    return found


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
