r"""Walks Countdown's search tree, alone or in races, and writes the walk down.

    71-40=31, left 31 12 9
    31+12=43, 43+9=52 no
    31-9=22, 22+12=34 yes

Time is counted in lines, so a race is decided in the same way under any tokenizer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from forkwise.configs.schema import Threads
from forkwise.data.markup import Branch, race
from forkwise.tasks.builtin.countdown.search import Node, Step


@dataclass(frozen=True)
class Walk:
    """The lines and races that one thread writes if nothing cancels it, and its solution."""

    events: tuple[str | _Race, ...]
    solution: str | None

    def time(self) -> int:
        return sum(1 if isinstance(event, str) else event.time() for event in self.events)

    def text(self, lines: int) -> str:
        """The text form of the walk, cut off after the time that `lines` lines take."""
        text = ""
        for event in self.events:
            if lines <= 0:
                break
            text += event if isinstance(event, str) else event.text(lines)
            lines -= 1 if isinstance(event, str) else event.time()
        return text


@dataclass(frozen=True)
class _Race:
    tasks: Sequence[str]
    walks: Sequence[Walk]

    def winner(self) -> Walk | None:
        return min((walk for walk in self.walks if walk.solution), key=Walk.time, default=None)

    def time(self) -> int:
        winner = self.winner()
        return winner.time() if winner else max(walk.time() for walk in self.walks)

    def text(self, lines: int) -> str:
        lines, winner = min(lines, self.time()), self.winner()
        branches = []
        for task, walk in zip(self.tasks, self.walks, strict=True):
            ended = walk.time() <= lines and (walk is winner or not walk.solution)
            result = walk.solution if ended else None
            work = walk.text(lines)
            branches.append(Branch(task, work, result, nested=True, cancelled=not ended))
        return race(branches)


def explore(nodes: Sequence[Node], rng: Random, limits: Threads, path: Sequence[Step] = ()) -> Walk:
    """Try the nodes in order until one leads to a solution. Each race has a random width."""
    events: list[str | _Race] = []
    while nodes:
        widest = min(limits.max_width, len(nodes)) if limits.max_depth else 1
        width = rng.randint(2, widest) if widest > 1 else 1
        tried, nodes = nodes[:width], nodes[width:]
        if width == 1:
            walk = _visit(tried[0], rng, limits, path)
        else:
            walk = _race(tried, rng, limits, path)
        events += walk.events
        if walk.solution:
            return Walk(tuple(events), walk.solution)
    return Walk(tuple(events), None)


def _visit(node: Node, rng: Random, limits: Threads, path: Sequence[Step]) -> Walk:
    if len(node.step.left) <= 2:
        calculations = f"{node.step}, {node.last}" if node.last else str(node.step)
        return Walk((f"{calculations} {'yes' if node.solution else 'no'}\n",), node.solution)
    left = " ".join(str(term.value) for term in node.step.left)
    below = explore(node.children, rng, limits, (*path, node.step))
    return Walk((f"{node.step}, left {left}\n", *below.events), below.solution)


def _race(nodes: Sequence[Node], rng: Random, limits: Threads, path: Sequence[Step]) -> Walk:
    # An isolated child must be told the steps so far. Any other has read them, and repeating them
    # in each task would lengthen the critical path.
    known = "".join(f"{step}, " for step in path) if limits.context == "isolated" else ""
    deeper = replace(limits, max_depth=limits.max_depth - 1)
    event = _Race(
        [known + node.step.calculation for node in nodes],
        [_visit(node, rng, deeper, path) for node in nodes],
    )
    winner = event.winner()
    return Walk((event,), winner.solution if winner else None)
