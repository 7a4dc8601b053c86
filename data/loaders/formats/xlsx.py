"""The rows of an Excel workbook."""

import warnings
from collections.abc import Collection, Iterator
from decimal import Decimal
from textwrap import shorten
from typing import IO, Any

from forkwise.data.loaders.cells import Cells, column_name
from forkwise.data.loaders.formats.csv import Record, below_header, header_score, named_cells
from forkwise.errors import UserError

_MAX_CELLS = 20_000_000


def sheet_rows(
    content: IO[bytes], name: str, title: str, known: Collection[str]
) -> Iterator[tuple[str, Cells]]:
    """Yield each row with its location, from the sheet `title`, or else the one with problems."""
    sheets = {sheet.title: sheet for sheet in _workbook(content, name).worksheets}
    if title and title not in sheets:
        raise UserError(f"{name} has no sheet named {title} (found: {', '.join(sheets)})")
    shown = [title] if title else [t for t, s in sheets.items() if s.sheet_state == "visible"]
    tables = {}
    for each in shown:
        records, dated = _records(sheets[each], name)
        header = max(records, key=lambda record: header_score(record, known), default=None)
        if header and any((score := header_score(header, known))[:2]):
            tables[each] = min(score[0], 2), header, records, dated
    if not tables:
        raise UserError(f"{name}: no header that names the columns, such as question and answer")
    most = max(table[0] for table in tables.values())
    chosen, *others = (each for each, table in tables.items() if table[0] == most)
    if others:
        choices = " or ".join(f"'{name}:{each}'" for each in (chosen, *others))
        raise UserError(f"{name} has several sheets of rows: name {choices}")
    _, header, records, dated = tables[chosen]
    names = list(map(column_name, header[1]))
    for line, cells in below_header(records, header, f"{name}, row"):
        found: Cells = named_cells(names, cells)
        for index, column in enumerate(names):
            if (line, index) in dated and column in known:
                found = UserError(
                    f"the column {column} holds a date or a time, which is what a spreadsheet "
                    "makes of 1/2 or 3:4; format the cell as text, and type it again"
                )
        yield f"{name}, row {line}", found


def _workbook(content: IO[bytes], name: str) -> Any:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it skips
            return load_workbook(content, data_only=True, keep_links=False)
    except Exception as error:  # it fails in many ways, with no common base class
        raise UserError(f"{name}: not a readable workbook ({shorten(str(error), 300)})") from None


def _records(sheet: Any, name: str) -> tuple[list[Record], set[tuple[int, int]]]:
    """The rows that are not empty, and the row and column of each date in them."""
    if sheet.max_row * sheet.max_column > _MAX_CELLS:
        raise UserError(f"{name}: the sheet {sheet.title} spans over {_MAX_CELLS:,} cells")
    rows, dated = [], set()
    for line, cells in enumerate(sheet.iter_rows(), 1):
        rows.append([_shown(cell) for cell in cells])
        dated |= {(line, i) for i, c in enumerate(cells) if c.value is not None and c.is_date}
    for merged in sheet.merged_cells.ranges:  # a passage may stand beside all its questions
        for row in rows[merged.min_row : merged.max_row]:
            if any(row):
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return [(line, row) for line, row in enumerate(rows, 1) if any(map(str.strip, row))], dated


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return ""
    if type(cell.value) not in (int, float):
        return unescape(str(cell.value)).replace("\r\n", "\n")
    number = Decimal(f"{cell.value:.15g}")  # a spreadsheet shows 0.1 + 0.2 as 0.3
    if cell.number_format.endswith("%") and not cell.number_format.endswith("\\%"):
        return f"{(100 * number).normalize():f}%"
    return f"{number:f}"
