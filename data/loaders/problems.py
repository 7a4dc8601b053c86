"""Reading problems from a file, a folder, a glob or a Hub dataset."""

import logging
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forkwise.configs.schema import Columns
from forkwise.data.left_out import MAX_LISTED, list_places
from forkwise.data.loaders.cells import Row, column_name, find, list_columns
from forkwise.data.loaders.columns import answer_key, difficulty, known_names, read_problem, renamed
from forkwise.data.loaders.kept_columns import with_columns
from forkwise.data.loaders.rows import Source, read_rows
from forkwise.data.problems import Problem, RowReader
from forkwise.errors import UserError

_log = logging.getLogger(__name__)


def read_problems(
    source: Source,
    reader: RowReader | None = None,
    columns: Columns | None = None,
    *,
    need_gold: bool = False,
) -> list[Problem]:
    """Read the usable rows of a source as problems, and warn of the rows that are left out.

    A row with a response but no gold is kept, for SFT, unless the caller has to score it.
    """
    columns = columns or Columns()
    rows = deque(read_rows(source, known_names(columns)))
    _check_columns([(place, row) for place, row in rows if isinstance(row, dict)], columns)
    count = len(rows)
    key = answer_key(renamed(row, columns) for _, row in rows if isinstance(row, dict))
    problems: list[Problem] = []
    noted: dict[str, list[str]] = defaultdict(list)  # the places of each remark
    left_out: dict[str, list[str]] = defaultdict(list)
    while rows:
        place, cells = rows.popleft()  # a problem may hold a copy of its row's text
        if isinstance(cells, UserError):
            left_out[str(cells)].append(place)
            continue
        row = renamed(cells, columns)
        notes: list[str] = []
        try:
            from_task = reader(row) if reader else None
            problem = from_task or read_problem(row, columns, key, notes.append)
            if need_gold and not problem.answer:
                raise UserError("no gold answer to score by; task.columns.answer names its column")
        except UserError as error:
            left_out[str(error)].append(place)
            continue
        label = problem.difficulty or difficulty(row)
        problems.append(
            replace(with_columns(problem, cells, columns), source=place, difficulty=label)
        )
        for note in dict.fromkeys(notes):
            noted[note].append(place)
    if not problems:
        raise UserError(". ".join([f"{source}: holds no problems", *_remarks(left_out)]))
    for remark in (*_remarks(noted), *_remarks(left_out, "left out: ")):
        _log.warning("%s.", remark)
    if dropped := count - len(problems):
        _log.warning("%s: %d of %d rows are left out.", source, dropped, count)
    return problems


def _check_columns(rows: Sequence[tuple[str, Row]], columns: Columns) -> None:
    """Raise if a column that `task.columns` names is missing from every row."""
    for part, name in vars(columns).items():
        if name and rows and not any(find(row, [column_name(name)]) for _, row in rows):
            place, row = rows[0]
            raise UserError(
                f"{place}: task.columns.{part}: no column named {name} (found: {list_columns(row)})"
            )


def _remarks(places: Mapping[str, Sequence[str]], lead: str = "") -> list[str]:
    remarks = [f"{list_places(found)}: {lead}{text}" for text, found in places.items()]
    if rest := [place for found in list(places.values())[MAX_LISTED:] for place in found]:
        remarks[MAX_LISTED:] = [f"{list_places(rest)}: {lead}for other reasons"]
    return remarks
