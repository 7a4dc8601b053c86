"""Reading problems from a file or a Hub dataset."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Columns
from forkwise.data.columns import NoGold, difficulty, known_names, read_problem, renamed
from forkwise.data.problems import Problem, Reader
from forkwise.data.rows import read_rows

_NAMED = 10  # rows in one message

_log = logging.getLogger(__name__)


def read_problems(
    source: str | Path,
    reader: Reader | None = None,
    columns: Columns | None = None,
    *,
    need_gold: bool = False,
) -> list[Problem]:
    """A row with no gold is named and left out. Any other bad row is an error."""
    columns = columns or Columns()
    problems: list[Problem] = []
    noted: dict[str, list[str]] = defaultdict(list)  # the places of each remark
    bad: dict[str, UserError] = {}
    for place, row in read_rows(source, known_names(columns)):
        notes: list[str] = []
        try:
            cells = renamed(row, columns)
            problem = (reader(cells) if reader else None) or read_problem(cells, notes.append)
            if need_gold and not problem.answer:
                raise NoGold("no gold answer to score by")
            label = problem.difficulty or difficulty(cells)
            problems.append(replace(problem, source=place, difficulty=label))
        except NoGold as error:
            notes = [f"left out: {error}"]
        except UserError as error:
            bad[place] = error
        for note in notes:
            noted[note].append(place)
    if bad:
        first, *others = bad
        also = f". Also bad: {list_places(others).removeprefix(f'{source}, ')}" if others else ""
        raise UserError(f"{first}: {bad[first]}{also}")
    remarks = [f"{list_places(places)}: {note}" for note, places in noted.items()]
    if not problems:
        raise UserError(f"{source}: holds no problems{''.join(f'. {r}' for r in remarks)}")
    for remark in remarks:
        _log.warning("%s.", remark)
    return problems


def list_places(places: Sequence[str]) -> str:
    """Of one file: `a.csv, line 3, line 8 and 20 more`."""
    rest = "".join(f", {place.rpartition(', ')[2]}" for place in places[1:_NAMED])
    return places[0] + rest + (f" and {len(places) - _NAMED} more" if places[_NAMED:] else "")
