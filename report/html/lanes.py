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
    path: tuple[int, ...]  # numbers of the children that lead to it, counted on over all forks
    end: str | None
    bars: list[Bar] = field(default_factory=list)


def lanes(tree: list[Row]) -> list[Lane]:
    """In reading order."""
    found: list[Lane] = []
    for bar in _place(tree, Lane((), None), 0, found)[1]:
        bar.critical = True
    return found


def _place(tree: list[Row], lane: Lane, now: int, found: list[Lane]) -> tuple[int, list[Bar]]:
    """Returns when the thread ends, and the bars on its longest path."""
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
                placed.append((wins, *_place(child, Lane((*lane.path, children), end), now, found)))
            _, now, bars = max(placed, key=lambda entry: entry[:2])
            longest += bars
    return now, longest
