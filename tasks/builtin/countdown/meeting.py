"""Countdown's search for a small model: meet in the middle, with a thread for each pair of numbers.

A thread combines its pair. It then works back from the target through the other two numbers, until
a value comes up that the pair gave. For 96 from 86 28 13 31:

     86 ±28 114 58            the pair's sum and difference
     96 ±13 109 83            what the other three numbers would have to make
     109 ±31 140 78  83 ±31 114: 13+(( 86+ 28)- 31)

A small product follows as `prod 91`, and a whole quotient as `quot 7`. The order is fixed, so there
is no ranking to learn, and each number is one token, which is the same wherever it stands.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

from forkwise.data.markup import Branch, race

NUMBERS, PAIRS = 4, 6
_LEADS = {"+": "", "-": "", "*": " prod", "/": " quot"}


def meeting_trace(numbers: Sequence[int], target: int, largest: int, width: int) -> str | None:
    """Write the search over four numbers, with no product above `largest`, or None if it fails.

    It races if `width` allows a thread for each pair. Every thread is written to its end, so that
    the model learns to give up, and to state a solution.
    """
    searches = [_search(*each, target, largest) for each in _pairs(numbers)]
    solved = [index for index, (_, solution) in enumerate(searches) if solution]
    if not solved:
        return None
    if width < PAIRS:
        work = "\n".join(work for work, _ in searches[: solved[0] + 1])
        return f"{work}:{searches[solved[0]][1]}"
    winner = min(solved, key=lambda index: len(searches[index][0].split()))
    # An empty task is the shortest, and the runtime tells each thread its number.
    return race(
        [
            Branch("", work, solution, cancelled=index in solved and index != winner)
            for index, (work, solution) in enumerate(searches)
        ]
    )


def _pairs(numbers: Sequence[int]) -> Iterator[tuple[list[int], list[int], bool]]:
    """Yield each pair, the other two numbers, and whether no earlier pair was those two."""
    for indices in combinations(range(NUMBERS), 2):
        others = [number for index, number in enumerate(numbers) if index not in indices]
        yield [numbers[index] for index in indices], others, 0 in indices


def _search(
    pair: Sequence[int], others: Sequence[int], pairs_others: bool, target: int, largest: int
) -> tuple[str, str | None]:
    """Return the work of one thread, and the expression that it finds, if any."""
    (a, b), (c, d) = pair, others
    made = _combine(a, b, largest)
    work = _line(a, b, made)
    routes = [(target, c, d), (target, d, c), (c, d, target)][: 2 + pairs_others]
    for route, (left, right, middle) in enumerate(routes):
        work += _line(left, right, steps := _combine(left, right, largest))
        for sign, value in steps:
            needed = _combine(value, middle, largest)
            for count, (last_sign, met) in enumerate(needed, 1):
                if pair_sign := next((s for s, own in made if own == met), None):
                    term = f"({_forward(a, b, pair_sign)})"
                    if route == 2:  # the two pairs make the target
                        rest = f"({_forward(c, d, sign)})"
                        solution = _undone(target, value, last_sign, term, rest)
                    else:
                        rest = f"({_undone(value, middle, last_sign, term, f' {middle}')})"
                        solution = _undone(target, right, sign, rest, f" {right}")
                    return work + _line(value, middle, needed[:count]), solution
            work += _line(value, middle, needed)
    return work, None


def _combine(a: int, b: int, largest: int) -> list[tuple[str, int]]:
    """List what two numbers make, each with its sign. The larger is taken first."""
    low, high = sorted((a, b))
    made = [("+", high + low), ("-", high - low)]
    if 0 < low * high <= largest:
        made.append(("*", high * low))
    if low > 1 and high % low == 0:
        made.append(("/", high // low))
    return made


def _line(a: int, b: int, made: Sequence[tuple[str, int]]) -> str:
    return f" {a} ±{b}" + "".join(f"{_LEADS[sign]} {value}" for sign, value in made)


def _forward(a: int, b: int, sign: str) -> str:
    return f" {b}{sign} {a}" if b > a and sign in "-/" else f" {a}{sign} {b}"


def _undone(wanted: int, known: int, sign: str, made: str, spelled: str) -> str:
    """Write `wanted` from two expressions: `made`, which `sign` gave, and that of `known`."""
    if sign in "+*":
        return made + {"+": "-", "*": "/"}[sign] + spelled
    return spelled + ({"-": "+", "/": "*"}[sign] if wanted >= known else sign) + made
