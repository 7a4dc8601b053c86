"""`search`: which walk reaches the goal? Small enough for a model that starts from nothing.

    Goal =9 A @14 +3 B @5 +2
     A =14 +3 =17 +3 =20 +3 =0 no B =5 +2 =7 +2 =9 yes so B

A walk starts somewhere on a ring of 23 places and keeps its stride. It ends on the goal, or on 0,
a dead end, or on 1, a door that leads on to two walks of its own: `a` and `b` behind A, `c` and
`d` behind B. Walks behind a door that is never reached do not count, even if they hit the goal.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random

from forkwise.configs.schema import Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.markup import Branch, race
from forkwise.data.problems import Problem
from forkwise.tasks.builtin.common import check_range, check_share

_RING, _DEAD_END, _DOOR = 23, 0, 1
_STRIDES = range(2, 6)
_BEHIND = {"A": "ab", "B": "cd", "C": "ef", "D": "gh"}
# Steps of a walk, by how it ends. Dead ends are long, which is what makes cancelling them pay.
_TO_GOAL, _TO_DOOR, _TO_DEAD_END = (1, 5), (1, 3), (9, 14)
_GOAL = re.compile(r"Goal =(\d\d?)\b")
_WALK = re.compile(r"([A-Da-h]) @(\d\d?) \+(\d)\b")


@dataclass(frozen=True)
class Search:
    """The search task. In `deep_share` of its problems, the goal is behind a door."""

    walks: Sequence[int] = (3, 4)  # an inclusive range
    deep_share: float = 0.4

    def __post_init__(self) -> None:
        check_range("walks", self.walks, 2, len(_BEHIND))
        check_share("deep_share", self.deep_share)

    def draw(self, rng: Random) -> Problem:
        # Some places lie in the way of nearly every long dead end.
        goal = rng.choice([g for g in range(_DOOR + 1, _RING) if len(_walks_to(_DEAD_END, g)) > 2])
        labels = list(_BEHIND)[: rng.randint(*self.walks)]
        ends = dict.fromkeys(labels, _DEAD_END)
        answer = rng.choice(labels)
        if rng.random() < self.deep_share:
            ends |= dict.fromkeys("".join(_BEHIND[label] for label in labels), _DEAD_END)
            other, *rest = rng.sample([x for x in labels if x != answer], len(labels) - 1)
            ends[answer] = ends[other] = _DOOR
            for label in rest:  # a decoy, so that the walks behind the doors cannot go first
                ends[rng.choice(_BEHIND[label])] = goal
            answer = rng.choice(_BEHIND[answer])
        ends[answer] = goal
        walks = " ".join(f"{x} {rng.choice(_walks_to(end, goal))}" for x, end in ends.items())
        level = "depth 1" if answer in labels else "depth 2"
        return Problem(f"Goal ={goal} {walks}", answer, difficulty=level)

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        if not (goal := _GOAL.match(problem.question)):
            return None
        walks = {x: (int(at), int(by)) for x, at, by in _WALK.findall(problem.question)}
        maze = _Maze(int(goal[1]), walks, limits.max_width)
        text, found = maze.explore([x for x in walks if x in _BEHIND], limits.max_depth)
        return f"{text} so {found}" if found else None

    def is_correct(self, response: str, problem: Problem) -> bool:
        return self.final_answer(response) == problem.answer

    def final_answer(self, response: str) -> str:
        return "".join(reply_of(response).split()[-1:])


@dataclass(frozen=True)
class _Maze:
    goal: int
    walks: Mapping[str, tuple[int, int]]  # start and stride
    max_width: int

    def explore(self, labels: Sequence[str], depth: int) -> tuple[str, str | None]:
        """Follow these walks, and return the text and the winner. Losers are written in full."""
        width = self.max_width if depth else 1
        text, found = "", None
        while labels and not found:
            group, labels = labels[:width], labels[width:]
            if len(group) == 1:
                work, found = self._follow(group[0], depth)
                text += work
                continue
            branches = []
            for label in group:
                work, end = self._follow(label, depth - 1)
                late = bool(found and end)  # only in a hand-written problem
                branches.append(
                    Branch(f" {label}", work, end and f" {end}", nested=True, cancelled=late)
                )
                found = found or end
            text += race(branches)
        return text, found

    def _follow(self, label: str, depth: int) -> tuple[str, str | None]:
        start, stride = self.walks[label]
        places = _places(start, stride, self.goal)
        text = f" {label} ={start}" + "".join(f" +{stride} ={place}" for place in places)
        if places[-1] == self.goal:
            return f"{text} yes", label
        behind = [x for x in _BEHIND.get(label, "") if x in self.walks]
        if places[-1] == _DOOR and behind:
            work, found = self.explore(behind, depth)
            return f"{text} door{work}", found
        return f"{text} no", None


def _places(start: int, stride: int, goal: int) -> list[int]:
    """The place after each step of a walk, up to the first place that ends it."""
    places = [(start + stride) % _RING]
    while places[-1] not in (goal, _DEAD_END, _DOOR) and len(places) < _RING:
        places.append((places[-1] + stride) % _RING)
    return places


@cache
def _walks_to(end: int, goal: int) -> list[str]:
    """Every walk that ends on `end`, and has the right length for that kind of ending."""
    low, high = {goal: _TO_GOAL, _DOOR: _TO_DOOR, _DEAD_END: _TO_DEAD_END}[end]
    return [
        f"@{start} +{stride}"
        for start, stride in product(range(_DOOR + 1, _RING), _STRIDES)
        if (places := _places(start, stride, goal))[-1] == end
        and low <= len(places) <= high
        and start != goal
    ]
