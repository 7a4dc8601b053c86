"""Counting and reporting the problems that training cannot use, and so leaves out."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Self

from forkwise.data.problems import Problem
from forkwise.errors import UserError

MAX_LISTED = 10  # rows in one message, and messages of one kind

_log = logging.getLogger(__name__)


class LeftOut:
    def __init__(self) -> None:
        self._sources: dict[str, list[str]] = defaultdict(list)  # by reason; "" if not from a file

    @classmethod
    def of(cls, problems: Sequence[Problem], reasons: Mapping[int, str]) -> Self:
        """Record the problems at these indices, each with its reason."""
        left_out = cls()
        for index, reason in sorted(reasons.items()):
            left_out.add(problems[index], reason)
        return left_out

    def add(self, problem: Problem, reason: str) -> None:
        """Record one dropped problem. The reason completes the words "dropped 3 ..."."""
        self._sources[reason].append(problem.source)

    def report(self) -> Counter[str]:
        """Name the rows of files in a warning, and count all problems by reason."""
        for finding in self._findings():
            _log.warning("%s.", finding)
        return Counter({reason: len(sources) for reason, sources in self._sources.items()})

    def refuse_most_of(self, problems: Sequence[Problem], name: str) -> None:
        """Raise if more than half of the rows that came from files are left out."""
        lost = sum(bool(source) for sources in self._sources.values() for source in sources)
        if lost and 2 * lost > (rows := sum(bool(problem.source) for problem in problems)):
            findings = "; ".join(self._findings())
            raise UserError(f"{name}: {lost} of {rows} rows cannot be trained on. {findings}")

    def _findings(self) -> list[str]:
        return [
            f"{list_places(rows)}: dropped {len(rows)} {reason}"
            for reason, sources in self._sources.items()
            if (rows := list(filter(None, sources)))
        ]


def list_places(places: Sequence[str]) -> str:
    """Name a few rows, and each file once: `a.csv, line 3, line 8, b.csv, line 2 and 20 more`."""
    named = places[:1]
    for before, place in pairwise(places[:MAX_LISTED]):
        file, _, row = place.rpartition(", ")
        named = [*named, row if file == before.rpartition(", ")[0] else place]
    more = len(places) - MAX_LISTED
    return ", ".join(named) + (f" and {more} more" if more > 0 else "")
