"""The rows of a CSV or TSV file, as a spreadsheet or a script saves it."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice, pairwise, product

from forkwise.data.loaders.cells import Cells, column_name
from forkwise.errors import UserError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_NAME = re.compile(r"[^\W\d][\w .()/-]{0,40}")
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")  # under the header of a Markdown table
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"-?[\d,]*\.\d+")
_UNSURE = re.compile(r"-?\d+,\d{3}")
_IN_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:[.,]\d{3})+")

_log = logging.getLogger(__name__)

Record = tuple[int, list[str]]  # its first line, and its cells


def table_rows(text: str, name: str, known: Collection[str]) -> Iterator[tuple[str, Cells]]:
    """Yield each row with its file and line. The `known` column names identify the header."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if not (found := _find_header(text, known)):
        if text.strip():
            raise UserError(f"{name}: no header that names the columns, such as question,answer")
        return
    separator, padded, titles = found
    header = list(map(column_name, titles[1]))
    records = below_header(_records(text, name, separator, padded), titles, f"{name}, line")
    if separator == ";":
        _read_decimal_commas(records, header, name)
    width = max(index for index, title in enumerate(header, 1) if title)
    for (line, cells), (after, _) in pairwise(records):
        # Leaving it out would keep the second half of a question as a row.
        if len(cells) == 1 < width and after == line + 1:
            raise UserError(
                f"{name}, line {line}: one cell, where the header has {width}; "
                "put a cell that holds a line break in double quotes"
            )
    too_wide = UserError(
        f"more cells than the header's {width}; "
        f"put a cell that holds {separator!r} in double quotes"
    )
    for line, cells in records:
        spills = any(map(str.strip, cells[width:]))
        yield f"{name}, line {line}", too_wide if spills else named_cells(header, cells)


def header_score(record: Record, known: Collection[str]) -> tuple[int, bool, int]:
    """Rank a row as the header: by its known names, then by holding only names, then earliest."""
    line, cells = record
    titles = [cell.strip() for cell in cells if cell.strip()]
    names = len(titles) > 1 and all(map(_NAME.fullmatch, titles))
    return sum(title in known for title in {*map(column_name, titles)}), names, -line


def below_header(records: Iterable[Record], header: Record, place: str) -> list[Record]:
    """The data records below the header. `place` goes before a record's number in a message."""
    named = list(filter(None, map(column_name, header[1])))
    named_set, below = set(named), []
    for line, cells in records:
        names = [column_name(cell) for cell in cells if cell.strip()]
        if line <= header[0] or all(map(_RULE.fullmatch, cells)):
            continue
        if set(names) != named_set:
            below.append((line, cells))
        elif names != named:  # files that were joined repeat the header
            raise UserError(f"{place} {line}: a second header, with another order of columns")
    if below[1:] and _is_total(below[-1][1]):
        _log.warning("%s %d: passed over, as the sum of the rows above.", place, below.pop()[0])
    return below


def _is_total(cells: list[str]) -> bool:
    label, *numbers = filter(None, map(str.strip, cells))
    return bool(_TOTAL.fullmatch(label)) and not any(map(str.isalpha, "".join(numbers)))


def named_cells(header: list[str], cells: list[str]) -> list[tuple[str, str]]:
    # A trace's first space is one of its tokens.
    return [(k, v if k == "text" else v.strip()) for k, v in zip(header, cells, strict=False) if k]


def _records(
    text: str, name: str, separator: str, padded: bool, strict: bool = True
) -> Iterator[Record]:
    reader = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=padded, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: a quoted cell does not end where it should ({error}); "
            "inside such a cell, write a quote twice"
        ) from None


def _find_header(text: str, known: Collection[str]) -> tuple[str, bool, Record] | None:
    """Detect the separator, whether spaces pad it, and the header row."""
    best, found = (0, False, 0), None
    for separator, padded in product(_SEPARATORS, (True, False)):
        with suppress(UserError):
            for line, cells in islice(_records(text, "", separator, padded, False), _HEADER_WITHIN):
                score = header_score((line, cells), known)
                # Spaces after a separator are padding only in a file whose header has them.
                if score > best or (score == best and not any(c[:1] == " " for c in cells)):
                    best, found = score, (separator, padded, (line, cells))
    return found


def _read_decimal_commas(records: list[Record], header: list[str], name: str) -> None:
    """Rewrite 3,5 as 3.5 in a file with semicolons, unless every comma may mark thousands."""
    for index, title in enumerate(header):
        rows = [cells for _, cells in records if index < len(cells)]
        telling = [row[index] for row in rows if not _IN_THOUSANDS.fullmatch(row[index])]
        comma = next(filter(_DECIMAL_COMMA.fullmatch, telling), None)
        if any(map(_DECIMAL_POINT.fullmatch, telling)):
            continue
        where = f"{name}: in the column {title}"
        if comma:
            _log.warning("%s, %s is read as a decimal.", where, comma)
            for row in rows:
                if _DECIMAL_COMMA.fullmatch(row[index]) or _IN_THOUSANDS.fullmatch(row[index]):
                    row[index] = row[index].replace(".", "").replace(",", ".")
        elif unsure := next(filter(_UNSURE.fullmatch, (row[index] for row in rows)), None):
            _log.warning("%s, the comma of %s marks thousands.", where, unsure)
