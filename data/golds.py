"""A gold answer, from a cell that holds it or a worked solution that ends in it."""

import math
import re
from decimal import Decimal
from typing import Any

from forkwise.configs.errors import UserError
from forkwise.data.braces import closing_brace

_LEAD = re.compile(r"\A\s*(?:final |the )*answer(?: is)?\b:?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_MISSING = re.compile(r"NA|N/A|NULL|NaN|nan|null|<NA>|#N/A|#[A-Z/0]+[!?]")


def is_missing_mark(text: str) -> bool:
    """What R, pandas, SQL or a spreadsheet writes for a value that it does not have."""
    return bool(_MISSING.fullmatch(text))


def as_text(value: Any) -> str:
    """A list of several is an answer in several parts. A missing value is empty."""
    match value:
        case None:
            return ""
        case list() if not any(isinstance(part, list) for part in value):
            return ", ".join(map(as_text, value))
        case float():
            return "" if math.isnan(value) else as_text(Decimal(str(value)))
        case Decimal() if value.is_finite() and abs(value.adjusted()) < 100:
            return f"{value:f}".removesuffix(".0")
        case str() | int():
            return str(value)
    raise UserError(f"the answer must be text, a number or a list of those, not {str(value)[:40]}")


def stated_answer(text: str) -> tuple[str, str] | None:
    """The answer after a last line's `####` or in the last box, and the working before it."""
    steps, mark, answer = text.rpartition("####")
    first, _, rest = _LEAD.sub("", answer).strip().partition("\n")
    # With more lines it may be a heading, or a comment in unit tests.
    if mark and (not rest or (_NUMBER.fullmatch(first.strip()) and not last_box(rest))):
        return last_box(first) or first.strip(), steps.strip()
    if answer := last_box(text):
        return answer, "" if text.strip(" $.\n") == f"\\boxed{{{answer}}}" else text.strip()
    return None


def last_box(text: str) -> str:
    _, box, rest = text.rpartition("\\boxed")
    if not box or not (rest := rest.lstrip()).startswith("{"):
        return ""
    return rest[1 : closing_brace(rest, 1, len(rest)) or 0].strip()
