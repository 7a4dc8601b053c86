"""Brings the spellings of an answer to one form of LaTeX, and reads numbers, units and words."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from forkwise.data.answers import units
from forkwise.data.answers.units import Unit, changes_value, is_measure, read_unit

_SCALE = "|".join(units.SCALES)
_SHORT_SCALES = {"K": "thousand", "M": "million", "B": "billion"}
_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2010", "-"),
        **dict.fromkeys("\u00b7\u22c5\u2217", r"\cdot "),
        **dict.fromkeys("\u200b\u2060\ufeff", ""),
        **{"\u00d7": r"\times ", "\u00f7": r"\div ", "\u2044": "/", "\u222a": r"\cup "},
        **{"√": r"\sqrt", "∛": r"\sqrt[3]", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "},
        **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx "},
    }
)
_FUNCTIONS = r"sqrt|pi|(?:arc)?(?:sin|cos|tan)|cot|log|ln|exp"
_IN_BRACKETS = r"\(((?:[^()]|\([^()]*+\))*+)\)"
_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Markup and spacing
    (r"\\[dt]frac", r"\\frac"),
    (r"\\(?:boxed|fbox)\b|^\*\*|\*\*$|\\(?:begin|end)\{aligned\}|(?:\\\\\s*)?&(?= ?=)", ""),
    (r"\\operatorname\{([a-z]+)\}", r"\\\1 "),
    (r"\{\\rm ", r"\\text{"),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm)|mbox)\s*\{", r"\\text{"),
    (r"(?<=\d)\{,\}(?=\d\d?(?!\d))", "."),
    (r"\{,\}|,\\!\s*", ","),
    (r"\\\$|^\$(?=[^$]*$)|^\$(?=[\d.,]+(?:$| ))(?!.*\$(?!\d))", "\uff04"),
    (r"\$|(?<!\\)\\[()\[\]!]|\\displaystyle|\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])", ""),
    (r"\uff04", "$"),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\{ *\}(?=\^)", " "),
    (r"\s+", " "),
    (r"\^ ?\\circ|\^\{ ?\\circ ?\}|\\degree", "°"),
    (r"\\mu ?\\text\{ ?|\\text\{ ?\\mu ?", r"\\text{μ"),
    (r"\\text\{ ?\\AA ?\}|\\AA\b", r"\\text{Å}"),
    (r"\\text\{ ?([kM]?) ?\} ?\\Omega|(?<=\d) \\Omega$", r"\\text{\1Ω}"),
    (r"\\frac\{(\\text\{[^{}]*\})\}\{(\\text\{[^{}]*\}(?:\^\d)?)\}", r"\1/\2"),
    (r"\\text\{([\W_]*?|[ei]|[^{}]*\d[^{}]*)\}", r"\1"),
    (r"(?i)^ ?(?:\\text\{)? ?(?:the |final )*answer(?: is)?:? ?\}?", ""),
    (rf"(?i)\\text\{{ ?({_SCALE}|percent)\b ?([^{{}}]*)\}}", r" \1 \\text{\2}"),
    (r"\\text\{\}", ""),
    (rf"(?i)(?<=\d) *({_SCALE})\b", lambda scale: f" {scale[1].lower()}"),
    (r" *(?:\\?%|\bper ?cent\b)", r"\\%"),
    # Plain text and Python
    (r"\b(?:np|numpy|math)\.", ""),
    (rf"(?<![A-Za-z\\{{])({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
    (r"\*\*", "^"),
    (r"(?<=[\d)]) x (?=[\d(])|(?<=\d)x(?=\d)|(?<=\d) ?[xX] ?(?=10\^)", r"\\times "),
    (rf"(\\sqrt(?:\[\d\])?|\^) ?{_IN_BRACKETS}", r"\1{\2}"),
    (r"(\\sqrt(?:\[\d\])?) ?(\d+(?:\.\d+)?|[A-Za-z])", r"\1{\2}"),
    (r"\^ ?([-+]?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"\\frac ?(?:(\d)|\{([^{}]*)\}) ?(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
    # Numbers
    (r"(?<![\d.}_])(\d+) (\d+)/(\d+)(?![\d.^])", r"\1\\frac{\2}{\3}"),
    (r"(?<![\d._])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}", r"(\1+\\frac{\2}{\3})"),
    (r"(?<![\d._])(?<!\d )[1-9]\d{0,2}(?: \d{3})++(?! ?\d)", lambda n: n[0].replace(" ", "")),
    (r"(?<=\.\d{3})(?: \d{3})*(?: \d{1,3})(?!\d)", lambda n: n[0].replace(" ", "")),
    (r"(?<=\d)\.(?![\d.])", ""),
    (r"(?<=\d) ?\\text\{E\} ?(?=[-+]?\d)", "e"),
    (r"^(\$[\d.,]+) ?([kKMB])$", lambda sum_: f"{sum_[1]} {_SHORT_SCALES[sum_[2].upper()]}"),
    (r"(?<![\d.])(\d*)\.(\d*)\\overline\{(\d{1,99})\}", lambda n: _repeating(*n.groups())),
    # An exact value comes before its approximation, and a name before its value.
    (r"^([^=,]*(?:\d|\\pi)[^=,]*|[^,]*=[^=,]+)\\approx[^,=]*$", r"\1"),
    (r"^ ?\\approx", ""),
    (r"\\approx", "="),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _SPELLINGS]

_CURRENCY = re.compile(r"(?<![A-Za-z])(?:\\text\{ ?)?([$€£¥₹]|Rs)\.? ?\}? ?(?=[-\d.\\(])")
_POWER = r"(?:\^\{-?\d\})?"
_TEXT_UNIT = re.compile(
    rf"(?:(?:\\text\{{(?:[^\W\d_]|[ ./-]|\\cdot|\^\{{-?\d\}})++\}}|°(?: ?[CFK]\b)?){_POWER}"
    r"(?:[ /]|\\cdot)*+)++$"
)
_DECIMAL = (
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d+)(?:\.\d+)?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3})?"
)
_POWER_OF_TEN = r"10\^\{ ?(?P<exponent>[-+]?\d{1,3}) ?\}"
_QUANTITY = re.compile(
    rf"(?:(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?"
    rf"|(?P<minus>- ?)?\\frac\{{(?P<over>{_DECIMAL})\}}\{{(?P<under>{_DECIMAL})\}}"
    r"|(?P<negative>- ?)?\((?P<whole>\d+)\+\\frac\{(?P<part>\d+)\}\{(?P<parts>\d+)\}\))"
    rf"(?: ?(?:\\times|\\cdot|\*) ?{_POWER_OF_TEN})?"
    rf"(?P<scales>(?: +(?:{_SCALE}))*)(?P<percent>\\%)?"
)
_BARE_UNIT = re.compile(r"(?P<gap> *)(?P<unit>[^\W\d_](?:[^\W\d_]|[ /]|\^\{-?\d\})*+)")
_SHORT_UNIT = re.compile(r"[ckmn]m|kg|ft|hrs?|lbs?|m[lL]|oz|sq|[kMG]?Hz|eV|mph|k[JW]")
_ANGLE = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc) ?\d+°$")
_ORDINAL = re.compile(r"(\d+)(?:st|nd|rd|th)")
_WORDS = re.compile(
    r"(?:\\text\{)?[ (]*+([^\W\d_](?:[^\W\d_]|[ '\u2019-](?=[^\W\d_]{2}))*+)[ ).]*+\}?"
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    percent: bool

    def matches(self, other: "Number") -> bool:
        """Whether two numbers are equal. Golds write 35% as 35 or as 0.35, so it matches both."""
        if self.percent == other.percent:
            return self.value == other.value
        percentage, plain = (self, other) if self.percent else (other, self)
        return percentage.value in (plain.value, plain.value * 100)


# The rollouts of one problem share its gold, and tend to repeat a few answers.
@lru_cache(maxsize=4096)
def normalize(answer: str) -> str:
    """Rewrite an answer as plain LaTeX, without delimiters and spacing that change no value."""
    answer = _SUPERSCRIPTS.sub(r"^{\g<0>}", _VULGAR_FRACTION.sub(r" \g<0>", answer))
    answer = unicodedata.normalize("NFKC", answer.replace("º", "°")).translate(_SYMBOLS).strip()
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def split_unit(answer: str, *, expected: bool = False) -> tuple[str, Unit]:
    """Split a normalized answer into its value and its unit.

    The m of `2 m` is a variable, unless a unit is `expected` because the other side has one.
    """
    words = " ".join(units.CURRENCIES[sign] for sign in _CURRENCY.findall(answer)[:1])
    answer = _CURRENCY.sub("", answer).strip()
    if ordinal := _ORDINAL.fullmatch(answer):
        return ordinal[1], Unit()
    if (found := _TEXT_UNIT.search(answer)) and not (found[0] == "°" and _ANGLE.search(answer)):
        value = answer[: found.start()].strip()
        unit = re.sub(r"\\text\{|\\cdot|(?<!\d)\}", " ", found[0])
        is_variable = len(unit.strip()) == 1 and not is_measure(unit.strip())
        if is_variable:
            answer = f"{value} {unit.strip()}"
        elif re.search(r"\d|\\pi", value) and value[-1] not in ",=+-" and not changes_value(unit):
            return value, read_unit(f"{words} {unit}")
    number = _QUANTITY.match(answer)
    bare = number and _BARE_UNIT.fullmatch(answer, number.end())
    if number and bare and _is_bare_unit(bare["unit"], bool(bare["gap"]), expected):
        return number[0], read_unit(f"{words} {bare['unit']}")
    return answer, read_unit(words)


def _is_bare_unit(text: str, is_spaced: bool, expected: bool) -> bool:
    r"""Whether letters outside \text are a unit, and not a product of variables."""
    first, *others = re.findall(r"[^\W\d_]+", text)
    if changes_value(text):
        return False
    if _SHORT_UNIT.fullmatch(first) or (is_spaced and first == "mg"):
        return True
    if is_measure(first) and all(map(is_measure, others)):
        return expected or len(first) > 3 or (is_spaced and (len(first) > 2 or "/" in text))
    is_word = len(first) > 2 and re.search("[aeiou]", first) and first not in "abcdef"
    return is_spaced and bool(is_word)


def read_number(answer: str) -> Number | None:
    """The exact value of a normalized decimal, fraction or mixed number; None for anything else."""
    if not (match := _QUANTITY.fullmatch(answer)):
        return None
    top = match["top"] or match["over"] or match["part"]
    bottom = match["bottom"] or match["under"] or match["parts"] or "1"
    divisor = Fraction(bottom.replace(",", ""))
    # In 1/2 \times 10^{3} the power may belong to either part of the fraction.
    if not divisor or (match["bottom"] and match["exponent"]):
        return None
    value = int(match["whole"] or 0) + Fraction(top.replace(",", "")) / divisor
    value *= Fraction(10) ** int(match["exponent"] or 0)
    for scale in match["scales"].split():
        value *= units.SCALES[scale]
    return Number(-value if match["minus"] or match["negative"] else value, bool(match["percent"]))


def read_words(answer: str) -> str | None:
    r"""The words of an answer such as `\text{East}` or `(C)`; None for maths."""
    match = _WORDS.fullmatch(answer)
    return match[1] if match else None


def _repeating(whole: str, fixed: str, period: str) -> str:
    """Write a repeating decimal as a LaTeX fraction."""
    start = int(whole + fixed or 0)
    top = int(f"{start}{period}") - start
    return rf"\frac{{{top}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"
