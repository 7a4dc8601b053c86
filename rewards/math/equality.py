"""Deciding whether two answers are equal, with the cheap comparisons before the symbolic one."""

import re

from forkwise.data.answers.extraction import MAX_ANSWER_CHARS
from forkwise.data.answers.units import Unit, is_measure
from forkwise.rewards.math.notation import normalize, read_number, read_words, split_unit
from forkwise.rewards.math.symbolic_client import symbolically_equal

_MAX_SPELLINGS = 3
_RELATION = re.compile(r"[=<>]|\\(?:[lgn]eq?|in)(?![A-Za-z])")
_SEPARATOR = re.compile(r"(?:, |; ?| ?\\text\{ ?(?:or|and) ?\} ?| (?:or|and) )+")
_INDEX = re.compile(r"[_^]\{[^{}]*\}|_\w|(?<=[A-Za-z'])\(-?\d+\)")
_SPACE_BY_SIGN = re.compile(r" (?=\W)|(?<=\W) ")
_LETTERS = re.compile("[A-Za-z]+")
_TIME = re.compile(r"\d\d?:\d\d")
# The parser would multiply the parts of "1 2 3" and of "1.2.3".
_ADJACENT_NUMBERS = re.compile(r"(?<![\d_])\d+ +\.?\d|\.\d+\.\d")


def equal(answer: str, gold: str, answer_unit: Unit | None = None) -> bool:
    """Whether two answers have one value, in units that agree.

    `answer_unit` is one that stood outside the answer's box.
    """
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARS:
        return False
    answer, gold = normalize(answer), normalize(gold)
    if not answer or not gold:
        return False
    if answer == gold and not answer_unit:
        return True
    # A reply may state one answer several times, each in another spelling.
    first, *others = dict.fromkeys(_SEPARATOR.split(answer))
    may_repeat = 0 < len(others) < _MAX_SPELLINGS and _shape(answer) != "(" and not _shape(gold)
    if may_repeat and all(_equal(each, gold, answer_unit) for each in (first, *others)):
        return True
    return _equal(answer, gold, answer_unit)


def _equal(answer: str, gold: str, answer_unit: Unit | None) -> bool:
    if not _RELATION.search(gold):
        answer = _result(answer)
    elif not _RELATION.search(answer):
        gold = _result(gold)
    parts, gold_parts = _SEPARATOR.split(answer), _SEPARATOR.split(gold)
    if not all(read_number(split_unit(part)[0]) for part in (*parts, *gold_parts)):
        parts, gold_parts = [answer], [gold]
    # A list of numbers is a set, of which no member may be missing and none added.
    parts, gold_parts = list(dict.fromkeys(parts)), list(dict.fromkeys(gold_parts))
    return all(
        any(_equal_quantities(part, other, answer_unit) for other in gold_parts) for part in parts
    ) and all(
        any(_equal_quantities(part, other, answer_unit) for part in parts) for other in gold_parts
    )


def _result(answer: str) -> str:
    """The last side of `x = 3 + 4 = 7`. An equation such as `2x + y = 0` is left whole."""
    *earlier, last = (side.strip() for side in answer.split("="))
    if not earlier or any(_RELATION.search(side) for side in (*earlier, last)):
        return answer
    if any(_SEPARATOR.search(re.sub(r"\([^()]*\)", "", side)) for side in earlier):
        return answer
    name = re.sub(r"\\text\{[^{}]*\}|\\[A-Za-z]+", " ", _INDEX.sub("", earlier[0]))
    is_sum_of_terms = re.search(r"\d", name) or (re.search("[-+]", name) and last == "0")
    has_variable = any(len(word) == 1 or not is_measure(word) for word in _LETTERS.findall(name))
    is_worked_out = not _LETTERS.search(re.sub(r"\\[A-Za-z]+", "", earlier[-1]))
    if has_variable and is_sum_of_terms and not is_worked_out:
        return answer
    # "8 = 9" offers two numbers, where "2 hours = 120 minutes" gives one in two units.
    value, unit = split_unit(last)
    for side, side_unit in map(split_unit, earlier):
        first, second = read_number(side), read_number(value)
        if first and second and side_unit.agrees(unit) and not first.matches(second):
            return answer
    return last


def _equal_quantities(answer: str, gold: str, answer_unit: Unit | None) -> bool:
    value, unit = split_unit(answer, expected=bool(split_unit(gold)[1]))
    gold_value, gold_unit = split_unit(gold, expected=bool(unit))
    return (unit or answer_unit or unit).agrees(gold_unit) and _equal_values(value, gold_value)


def _equal_values(answer: str, gold: str) -> bool:
    if _letters_and_signs(answer) == _letters_and_signs(gold):
        return True
    if (number := read_number(answer)) and (gold_number := read_number(gold)):
        return number.matches(gold_number)
    # As products of variables, "seat" and "east" would be equal.
    if (words := read_words(answer)) and (gold_words := read_words(gold)):
        are_variables = len(answer) == len(gold) == 1
        return not are_variables and words.casefold() == gold_words.casefold()
    # As ratios, 4:30 and 2:15 would be equal.
    if _TIME.fullmatch(answer) and _TIME.fullmatch(gold):
        return answer.lstrip("0") == gold.lstrip("0")
    if _ADJACENT_NUMBERS.search(f"{answer},{gold}") or {*map(_shape, (answer, gold))} == {"(", ","}:
        return False
    return symbolically_equal(_for_parser(answer), _for_parser(gold))


def _letters_and_signs(answer: str) -> str:
    plain = re.sub(r" ?\\text\{ ?([^{}]*)\}", r" \1", answer).strip().rstrip(".")
    return _SPACE_BY_SIGN.sub("", plain)


def _for_parser(answer: str) -> str:
    """Spell out a number's value, since the parser knows no scale words or thousands commas."""
    number = read_number(answer)
    return str(number.value) if number and not number.percent else answer


def _shape(answer: str) -> str:
    """Classify an answer: "(" for a point or interval, "," for an unordered list, or else empty."""
    outside = answer
    while (shorter := re.sub(r"[(\[{][^()\[\]{}]*[)\]}]", "", outside)) != outside:
        outside = shorter
    if not outside and "," in answer:
        return "("
    return "," if "," in outside and "=" not in outside else ""
