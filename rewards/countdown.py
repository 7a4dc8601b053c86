"""Judges an arithmetic expression that must reach a target from given numbers.

A model writes the text, so it is read by a small grammar of its own and never run.
"""

import re
from collections import deque
from collections.abc import Iterable
from fractions import Fraction

from forkwise.data.answers.latex import closing_brace

MAX_CHARACTERS = 500
MAX_NESTING = 20

_MARKER = re.compile(r"\\(?:boxed|fbox)\s*+\{|<answer>")
_SPELLINGS = {
    " ": re.compile(r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])|\\[ ,;:!()\[\]]|[$`]"),
    "*": re.compile(r"\\(?:times|cdot)(?![a-zA-Z])|[\u00d7\u00b7\u22c5]|(?<=[\d) ])x(?=[ ]?[\d(])"),
    "/": re.compile(r"\\div(?![a-zA-Z])|\u00f7"),
    "-": re.compile(r"[\u2212\u2013]"),
}
# A word that touches maths stays with it, so that `abs(3-5)` is refused and not read as `(3-5)`.
_PROSE = re.compile(r"(?<!\S)[A-Za-z][A-Za-z']*+[.,!?]?(?!\S)|[\n:;]|[.,](?!\S)")
_CALCULATION = re.compile(r"\d[ )\]}]*+[-+*/^{]")
_TOKEN = re.compile(r"[0-9]+|\\[dt]?frac|\S")
_NUMBER = re.compile(r"0|[1-9][0-9]*")
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class _Refused(Exception):
    """The text is outside the grammar."""


def reaches(response: str, numbers: Iterable[int], target: int) -> bool:
    """Whether the last answer given makes `target` from `numbers`, using each exactly once.

    It may be a chain such as `2*(3+4) = 2*7 = 14`, of which every side must equal the target.
    """
    answer = _last_answer(response)
    if len(answer) > MAX_CHARACTERS:
        return False
    try:
        sides = [_Expression(side) for side in answer.split("=")]
    except (_Refused, ZeroDivisionError):
        return False
    given = sorted(numbers)
    return all(s.value == target for s in sides) and any(sorted(s.used) == given for s in sides)


def outcome(response: str) -> str:
    """Describe the last answer's value and the numbers it uses. Empty if it is no expression."""
    answer = _last_answer(response)
    try:
        made = _Expression(answer.partition("=")[0] if len(answer) <= MAX_CHARACTERS else "")
    except (_Refused, ZeroDivisionError):
        return ""
    return f"{made.value} from {sorted(made.used)}"


def _last_answer(response: str) -> str:
    """The last box or answer tag, else the last calculation. One that is cut off gives ""."""
    for plain, spelling in _SPELLINGS.items():
        response = spelling.sub(plain, response)
    markers = deque(_MARKER.finditer(response), maxlen=1)
    if not markers:
        calculations = filter(_CALCULATION.search, reversed(_PROSE.split(response)))
        return next(calculations, "").strip().removeprefix("**").removesuffix("**")
    before, after = response[: markers[0].start()], response[markers[0].end() :]
    if markers[0][0] == "<answer>":
        content, closed, _ = after.partition("</answer>")
        return content if closed else ""
    content = after[: closing_brace(after, 0, MAX_CHARACTERS + 1) or 0]
    # In `3+4 = \boxed{7}` the box holds the target, and the expression stands before it.
    if content.strip().isdigit() and before.rstrip().endswith("="):
        return _PROSE.split(before.rpartition("<answer>")[2].rstrip())[-1] + content
    return content


class _Expression:
    """The exact value of whole numbers joined by + - * / and brackets, and the numbers used."""

    def __init__(self, text: str) -> None:
        self._tokens = deque([*_TOKEN.findall(text), ""])
        self.used: list[int] = []
        self.value = self._sum(closing="", depth=0)

    def _sum(self, closing: str, depth: int) -> Fraction:
        value = self._product(depth)
        while (token := self._tokens.popleft()) in ("+", "-"):
            term = self._product(depth)
            value += term if token == "+" else -term
        if token != closing:
            raise _Refused
        return value

    def _product(self, depth: int) -> Fraction:
        value = self._factor(depth)
        while self._tokens[0] in ("*", "/"):
            multiply = self._tokens.popleft() == "*"
            factor = self._factor(depth)
            value = value * factor if multiply else value / factor
        return value

    def _factor(self, depth: int) -> Fraction:
        token = self._tokens.popleft()
        if depth > MAX_NESTING:
            raise _Refused
        if _NUMBER.fullmatch(token):
            self.used.append(int(token))
            return Fraction(token)
        if token in _CLOSING:
            return self._sum(_CLOSING[token], depth + 1)
        if token.endswith("frac"):
            return self._argument(depth) / self._argument(depth)
        raise _Refused

    def _argument(self, depth: int) -> Fraction:
        if self._tokens[0] != "{":
            raise _Refused
        return self._factor(depth)
