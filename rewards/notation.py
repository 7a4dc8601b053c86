"""Removes what does not change an answer's value, and reads plain numbers and words."""

import re
from dataclasses import dataclass
from fractions import Fraction

SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}

# Units are open-ended ("apples"), so the list holds the words that do change a value.
_NOT_A_UNIT = re.compile(
    rf"\b(?:(?:{'|'.join(SCALES)}|third|quarter|fifth|tenth)(?:th)?s?|half|halves|percent"
    r"|or|and|not|more|less|fewer|least|most|plus|minus|negative|factorial"
    r"|pi|i|e|sqrt|sin|cos|tan|cot|log|ln|[ap]\.?m)\b|^\s*(?:squared|cubed)",
    re.IGNORECASE,
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\u2212", "-"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\(?:text(?:bf|it|rm|normal)|math(?:bf|rm)|mbox)\s*", r"\\text"),
        (r"\{,\}|,\\!\s*", ","),
        (r"(?<=\d)\\,(?=\d{3}(?!\d))", ","),
        (r"\\?[$€£]|(?<!\\)\\[()\[\]!]|\\displaystyle|\\(?:left|right)\b", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\s+", " "),
        (r"(?:\^ ?\\circ|\^\{\\circ\}|\\degree|°)(?: ?[CF]\b)?(?=[ .]*(?:$|,|\\text))", ""),
        (r"\\text\{([^{}]*\d[^{}]*|\s*)\}", r"\1"),
        (rf"\\text\{{ ?({'|'.join(SCALES)}|percent)\b ?([^{{}}]*)\}}", r" \1 \2"),
        (r" *(?:\\?%|\bpercent\b)", r"\\%"),
    ]
]
_TEXT_UNIT = re.compile(r"(?:\\text\{[A-Za-z ./-]+\}(?:\^\{?[23]\}?)?[ /]*+)++$")
# Outside \text a short run of letters is a product of variables, unless it is a common unit.
_BARE_UNIT = re.compile(
    rf"(?P<value>[-+\d.,/]++(?: +(?:{'|'.join(SCALES)}))?+) +"
    r"(?P<unit>(?:[A-Za-z]{3}|[ckm]m\b|[km]g\b|(?:ft|hr|lb|ml|oz|sq)\b)[A-Za-z /]*(?:\^[23])?)"
)
_DECIMAL = r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_QUANTITY = re.compile(
    rf"(?:(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?)"
    rf"(?: +(?P<scale>{'|'.join(SCALES)}))?(?P<percent>\\%)?"
)
_ASSIGNMENT = re.compile(rf"[A-Za-z] ?= ?{_DECIMAL}")
_FRAC = re.compile(r"\\frac\{(-?\d+)\}\{(\d+)\}")
_WORDS = re.compile(r"(?:\\text\{)?[ (]*+([A-Za-z][A-Za-z ]*+)[ ).]*+\}?")


@dataclass(frozen=True)
class Number:
    value: Fraction
    percent: bool

    def matches(self, other: "Number") -> bool:
        """Golds write 35% both as 35 and as 0.35, so a percentage matches either."""
        if self.percent == other.percent:
            return self.value == other.value
        percentage, plain = (self, other) if self.percent else (other, self)
        return percentage.value in (plain.value, plain.value * 100)


def is_unit(words: str) -> bool:
    """Whether `words` can be dropped from beside a number without changing its value."""
    return not _NOT_A_UNIT.search(words)


def normalize(answer: str) -> str:
    """`answer` without math delimiters, spacing, currency signs or a trailing unit."""
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    answer = answer.strip().removesuffix(".").strip()
    # math-verify would read x = 1,000 as a list of two.
    if _ASSIGNMENT.fullmatch(answer):
        return answer.replace(",", "")
    if (unit := _TEXT_UNIT.search(answer)) and is_unit(unit[0].replace("\\text{", " ")):
        value = answer[: unit.start()].strip()
        if re.search(r"\d|\\pi", value) and value[-1] not in ",=+-":
            return value
    if (bare := _BARE_UNIT.fullmatch(answer)) and is_unit(bare["unit"]):
        return bare["value"]
    return answer


def read_number(answer: str) -> Number | None:
    """The exact value of a normalized integer, decimal or fraction; None for anything else."""
    sign = -1 if answer.startswith("-\\frac") else 1
    if fraction := _FRAC.fullmatch(answer.removeprefix("-")):
        answer = f"{fraction[1]}/{fraction[2]}"
    match = _QUANTITY.fullmatch(answer)
    if not match:
        return None
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return None
    return Number(sign * top / bottom * SCALES.get(match["scale"], 1), bool(match["percent"]))


def read_words(answer: str) -> list[str] | None:
    r"""The lower-case words of an answer such as `\text{East}` or `(C)`; None for maths."""
    match = _WORDS.fullmatch(answer)
    return match[1].lower().split() if match else None
