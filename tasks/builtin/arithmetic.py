r"""`arithmetic`: a total in plain English, easy enough for a small pretrained model.

    Mia has 7 pens. Mia had 4 cups, then found 3, lost 2 and bought 2 packs of 4.
    How many things does Mia have in all?

    pens: 7
    cups: 4+3=7, 7-2=5, 2*4=8, 5+8=13
    Total: 7+13=20
    \boxed{20}

Quantities do not depend on each other, so those with many changes are worth a thread each.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from forkwise.configs.schema import Threads
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards import is_correct
from forkwise.tasks.builtin.common import check_range, check_share, random_cuts, split_at

_PEOPLE = ("Ana", "Ben", "Eva", "Kim", "Leo", "Max", "Mia", "Omar", "Sam", "Zoe")
_THINGS = ("apples", "beads", "books", "cards", "coins", "cups", "eggs", "keys", "pens", "shells")
_GAINS = ("bought", "found", "got", "won")
_LOSSES = ("gave away", "lost", "sold")

_HEAVY_SHARES = (0.0, 0.5, 1.0, 1.0)
_MAX_CHANGES = 50
_FULL = 15  # above this a count only falls, which keeps the numbers small
_MAX_SLIP = 2  # no count falls below this, so that no slip leads to a negative number

_QUANTITY = re.compile(r"\bha[sd] (\d{1,3}) ([a-z]+)([^.]*)")
_CHANGE = re.compile(rf"({'|'.join(_GAINS + _LOSSES)}) (?:(\d) packs of )?(\d{{1,3}})")


@dataclass(frozen=True)
class _Change:
    sign: str
    size: int
    packs: int = 1


@dataclass(frozen=True)
class _Quantity:
    name: str
    changes: tuple[_Change, ...]  # the first is the count at the start


@dataclass
class _Sheet:
    """A worksheet of equations as they are written. A slip carries into all that follows it."""

    slip_at: int | None = None  # an index into `equations`
    slip_by: int = 0
    text: str = ""
    equations: list[str] = field(default_factory=list)

    def line(self, label: str, changes: Sequence[_Change]) -> int:
        """Apply the changes in turn, starting from the first."""
        written = len(self.equations)
        total = self._amount(changes[0])
        for change in changes[1:]:
            total = self._calculate(total, change.sign, self._amount(change))
        self.text += f"{label}: {', '.join(self.equations[written:]) or total}\n"
        return total

    def add(self, values: Sequence[int]) -> int:
        return self.line("Total", [_Change("+", v) for v in values]) if values[1:] else values[0]

    def _amount(self, change: _Change) -> int:
        return change.size if change.packs == 1 else self._calculate(change.packs, "*", change.size)

    def _calculate(self, a: int, sign: str, b: int) -> int:
        result = {"+": a + b, "-": a - b, "*": a * b}[sign]
        if len(self.equations) == self.slip_at:
            result += self.slip_by
        self.equations.append(f"{a}{sign}{b}={result}")
        return result


def _kind_by_kind(sheet: _Sheet, quantities: Sequence[_Quantity]) -> int:
    return sheet.add([sheet.line(quantity.name, quantity.changes) for quantity in quantities])


def _running_count(sheet: _Sheet, quantities: Sequence[_Quantity]) -> int:
    return sheet.line("Count", [change for quantity in quantities for change in quantity.changes])


def _in_minus_out(sheet: _Sheet, quantities: Sequence[_Quantity]) -> int:
    changes = [change for quantity in quantities for change in quantity.changes]
    gained = sheet.line("In", [change for change in changes if change.sign == "+"])
    losses = [_Change("+", change.size, change.packs) for change in changes if change.sign == "-"]
    if not losses:
        return gained
    return sheet.line("Left", [_Change("+", gained), _Change("-", sheet.line("Out", losses))])


_APPROACHES: dict[str, Callable[[_Sheet, Sequence[_Quantity]], int]] = {
    "count each kind, then add": _kind_by_kind,
    "keep one running count": _running_count,
    "all in minus all out": _in_minus_out,
}


@dataclass(frozen=True)
class Arithmetic:
    quantities: Sequence[int] = (1, 4)  # an inclusive range, as are `light` and `heavy`
    light: Sequence[int] = (0, 1)  # changes to a quantity
    heavy: Sequence[int] = (5, 7)
    largest: int | None = None  # if given, no count passes it, and nothing comes in packs
    approaches_share: float = 0.2  # of the traces that may fork: those that try several approaches
    slip_share: float = 0.3  # of those: the ones in which a thread slips

    def __post_init__(self) -> None:
        check_range("quantities", self.quantities, 1, len(_THINGS))
        check_range("light", self.light, 0, _MAX_CHANGES)
        check_range("heavy", self.heavy, 0, _MAX_CHANGES)
        largest = self.largest
        if largest is not None and (type(largest) is not int or not 3 <= largest <= 99):
            raise UserError("task.options.largest must be a whole number from 3 to 99")
        check_share("approaches_share", self.approaches_share)
        check_share("slip_share", self.slip_share)

    def draw(self, rng: Random) -> Problem:
        person, heavy_share = rng.choice(_PEOPLE), rng.choice(_HEAVY_SHARES)
        question, total, heavy = "", 0, 0
        for thing in rng.sample(_THINGS, rng.randint(*self.quantities)):
            changes = rng.randint(*(self.heavy if rng.random() < heavy_share else self.light))
            story, count = _story(thing, changes, self.largest, rng)
            question += f"{person} {story}. "
            total += count
            heavy += changes > self.light[1]
        question += f"How many things does {person} have in all?"
        return Problem(question, str(total), difficulty=f"{heavy} heavy")

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        """Write a trace whose fork width and grouping ignore how heavy the quantities are."""
        quantities = _quantities(problem.question)
        if not quantities or str(_kind_by_kind(_Sheet(), quantities)) != problem.answer:
            return None
        max_width = limits.max_width if limits.max_depth else 1
        approaches = _distinct_approaches(quantities)
        if min(max_width, len(approaches)) > 1 and rng.random() < self.approaches_share:
            chosen = rng.sample(approaches, rng.randint(2, min(max_width, len(approaches))))
            work = _compare(quantities, chosen, rng, slip=rng.random() < self.slip_share)
        elif (widest := min(max_width, len(quantities))) > 1:
            work = _split(quantities, random_cuts(len(quantities), widest, rng))
        else:
            work = _in_sequence(quantities)
        return f"{work}\\boxed{{{problem.answer}}}"

    def is_correct(self, response: str, problem: Problem) -> bool:
        return is_correct(response, problem.answer)


def _story(thing: str, changes: int, largest: int | None, rng: Random) -> tuple[str, int]:
    """Sample what happens to one kind of thing. Returns the text, and how many are left."""
    start = count = rng.randint(_MAX_SLIP, largest or 9)
    events = []
    for _ in range(changes):
        if largest:
            amount = rng.choice([n for n in range(_MAX_SLIP, largest + 1) if n != count]) - count
            events.append(f"{rng.choice(_GAINS if amount > 0 else _LOSSES)} {abs(amount)}")
        elif count > _FULL or (count > _MAX_SLIP and rng.random() < 0.4):
            amount = -rng.randint(1, min(9, count - _MAX_SLIP))
            events.append(f"{rng.choice(_LOSSES)} {-amount}")
        elif rng.random() < 0.25:
            packs, size = rng.randint(2, 3), rng.randint(2, 5)
            amount = packs * size
            events.append(f"{rng.choice(_GAINS)} {packs} packs of {size}")
        else:
            amount = rng.randint(1, 9)
            events.append(f"{rng.choice(_GAINS)} {amount}")
        count += amount
    if not events:
        return f"has {start} {thing}", count
    return f"had {start} {thing}, then {_listed(events)}", count


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else items[0]


def _quantities(question: str) -> list[_Quantity]:
    quantities = []
    for start, name, story in _QUANTITY.findall(question):
        changes = [
            _Change("+" if verb in _GAINS else "-", int(size), int(packs or 1))
            for verb, packs, size in _CHANGE.findall(story)
        ]
        quantities.append(_Quantity(name, (_Change("+", int(start)), *changes)))
    return quantities


def _in_sequence(quantities: Sequence[_Quantity]) -> str:
    _kind_by_kind(sheet := _Sheet(), quantities)
    return sheet.text


def _split(quantities: Sequence[_Quantity], cuts: Sequence[int]) -> str:
    """Write a fork with one thread for each group of quantities between two cuts."""
    branches, totals = [], []
    for group in split_at(quantities, cuts):
        totals.append(_kind_by_kind(sheet := _Sheet(), group))
        task = "count " + _listed([quantity.name for quantity in group])
        branches.append(Branch(task, sheet.text, str(totals[-1])))
    (parent := _Sheet()).add(totals)
    return spawn(branches) + parent.text


def _distinct_approaches(quantities: Sequence[_Quantity]) -> list[str]:
    """The approaches that give different equations. On a simple problem several coincide."""
    names: dict[frozenset[str], str] = {}
    for name, approach in _APPROACHES.items():
        approach(sheet := _Sheet(), quantities)
        names.setdefault(frozenset(sheet.equations), name)
    return list(names.values())


def _compare(quantities: Sequence[_Quantity], names: Sequence[str], rng: Random, slip: bool) -> str:
    """Write a fork with one thread per approach, then the parent's verdict on their totals."""
    slipping = rng.choice(names) if slip else None
    branches, totals = [], []
    for name in names:
        total = _APPROACHES[name](sheet := _Sheet(), quantities)
        if name == slipping:
            error = rng.choice((-1, 1)) * rng.randint(1, _MAX_SLIP)
            sheet = _Sheet(rng.randrange(len(sheet.equations)), error)
            total = _APPROACHES[name](sheet, quantities)
        totals.append(str(total))
        branches.append(Branch(name, sheet.text, str(total)))
    if not slip:
        verdict = "they agree.\n"
    elif len(totals) > 2:
        verdict = f"they differ, but two say {max(totals, key=totals.count)}.\n"
    else:
        verdict = f"they differ, so check again.\n{_in_sequence(quantities)}"
    return f"{spawn(branches)}Got {_listed(totals)}: {verdict}"
