"""Reading a gold answer from a cell that holds it, or from a worked solution that ends in it."""

import math
import re
from decimal import Decimal
from typing import Any

from forkwise.data.answers.extraction import MAX_ANSWER_CHARS, Statement, standing, statements
from forkwise.data.answers.reply import reply_of
from forkwise.errors import UserError

_MAX_GOLD_WORDS = 3
_LEAD_IN = re.compile(r"(?!\s*assert\b)[A-Za-z ,*#]*")
_MISSING = re.compile(r"NA|N/A|NULL|NaN|nan|null|<NA>|#N/A|#[A-Z/0]+[!?]")


def is_missing_mark(text: str) -> bool:
    """Whether a text is what R, pandas, SQL or a spreadsheet writes for a missing value."""
    return bool(_MISSING.fullmatch(text))


def as_text(value: Any) -> str:
    """Write a cell as an answer. A list becomes its parts, and a missing value is empty."""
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
    """Split a worked solution into its stated answer, as the checker reads it, and its steps."""
    reply = reply_of(text)
    found = [each for each in statements(reply) if _is_gold(reply, each)]
    if not found:
        return None
    said = standing(reply, found)
    if said.kind == "hashes":
        # A short gold may be a name with a number in it.
        is_short = len(said.wording.split()) <= _MAX_GOLD_WORDS
        return said.wording if is_short else said.value, text.rpartition("####")[0].strip()
    if not said.value:
        return None
    is_after_hashes = "####" in reply[: said.start].rpartition("\n")[2]
    steps = (text.rpartition("####")[0] if is_after_hashes else text).strip()
    is_bare = text.strip(" $.\n") == reply[said.start : said.end]
    return said.value, "" if is_bare else steps


def _is_gold(reply: str, said: Statement) -> bool:
    """Whether a statement gives the gold. Prose and tests say "answer" too, so it must be last."""
    if said.kind != "marker":
        return True
    before = re.split(r"\n|\. ", reply[max(0, said.start - MAX_ANSWER_CHARS) : said.start])[-1]
    is_value = re.search(r"[\d\\]|\A\(?[A-Z]\)?\Z", said.value) or "####" in before
    return bool(is_value and _LEAD_IN.fullmatch(before)) and "\n" not in reply[said.end :].rstrip()
