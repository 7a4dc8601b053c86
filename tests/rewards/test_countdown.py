import operator
import time
from fractions import Fraction
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.rewards.countdown import reaches

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def expressions(numbers):
    """Every bracketing and choice of operators. A division by zero has no value."""
    if len(numbers) == 1:
        yield str(numbers[0]), Fraction(numbers[0])
    for cut in range(1, len(numbers)):
        for left, a in expressions(numbers[:cut]):
            for right, b in expressions(numbers[cut:]):
                for sign, apply in OPERATORS.items():
                    undefined = a is None or b is None or (sign == "/" and b == 0)
                    yield f"({left}{sign}{right})", None if undefined else apply(a, b)


@pytest.mark.parametrize(("numbers", "target"), [((3, 3, 8, 8), 24), ((2, 6, 12), 4)])
def test_the_verdicts_of_brute_force(numbers, target):
    every = [found for order in set(permutations(numbers)) for found in expressions(order)]
    assert any(value == target for _, value in every)
    for text, value in every:
        assert reaches(text, numbers, target) is (value == target), text
        if value is not None and value.denominator == 1:
            assert reaches(rf"\boxed{{{text}}}", numbers, int(value)), text


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{2+3*8/4}",
        r"\boxed{8/4*3+2 = 2*3+2 = 8}",
        r"\boxed{8 = 2 + 3 \times 8 \div 4}",
        r"So $\boxed{\left(\frac{8}{4}\right) \cdot 3 + 2}$, since 2*3 = 6.",
        r"\[ \boxed{\dfrac{3 \times 8}{4}\,+\,2} \]",
        r"We get \(2+3*8/4 = \boxed{8}\).",
        "<answer>\n2 + [3 \u00d7 8] \u00f7 4\n</answer>",
        r"<answer>\boxed{2+3*8/4}</answer>",
        r"<answer>2+3*8/4 = \boxed{8}</answer>",
        "8 \u2212 4 \u2212 2 is too small.\nAnswer: 2 + 3 x 8 / 4",
        "The answer is 2 + 3*8/4 = 8. That uses all 4 numbers.",
        "The expression is **2+3*8/4**.",
        r"\boxed{8+4+3+2} is wrong. \boxed{2+3*8/4}",
    ],
)
def test_what_models_write_is_accepted(response):
    assert reaches(response, [2, 3, 4, 8], 8)


@pytest.mark.parametrize(
    ("answer", "numbers", "target"),
    [
        ("6", [2, 3], 6),
        ("2*3", [2, 3, 1], 6),
        ("2*3*1", [2, 3], 6),
        ("2+2+3", [2, 3, 3], 7),
        ("2*3 = 7", [2, 3], 6),
        ("2+3 = 6", [2, 3], 6),
        ("2**3", [2, 3], 8),
        ("2**3", [2, 3], 6),
        ("2^3+4", [3, 4], 7),
        ("7//2", [7, 2], 3),
        ("abs(3-2)", [2, 3], 1),
        ("__import__('os')+2+3", [2, 3], 5),
        ("-2+3", [2, 3], 1),
        ("3--2", [2, 3], 5),
        ("3*+2", [2, 3], 6),
        ("3!+2", [2, 3], 5),
        ("12+3", [1, 2, 3], 15),
        ("1 2+3", [1, 2, 3], 15),
        ("02+3", [2, 3], 5),
        ("1.2+3", [2, 3], 5),
        ("\u0662+3", [2, 3], 5),
        ("2(3+4)", [2, 3, 4], 14),
        ("4/(2-2)", [2, 2, 4], 0),
        (r"\frac{4}{2-2}", [2, 2, 4], 0),
        ("(2+3]", [2, 3], 5),
        ("(2+3", [2, 3], 5),
        ("2+3+", [2, 3], 5),
        ("", [2, 3], 5),
    ],
)
@pytest.mark.parametrize("form", ["%s", r"\boxed{%s}", "<answer>%s</answer>"])
def test_what_breaks_the_rules_is_refused(form, answer, numbers, target):
    assert not reaches(form % answer, numbers, target)


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{2*3} or \boxed{2+3}",
        r"\boxed{2*3} <answer>2+3</answer>",
        r"\boxed{2+3, 2*3}",
        r"\boxed{2+3 = 2*3}",
        r"\boxed{2*3} or rather \boxed{2*3",
        "<answer>2*3",
        "2*3 or 2+3",
    ],
)
def test_only_the_last_answer_counts(response):
    assert not reaches(response, [2, 3], 6)


@pytest.mark.parametrize("piece", ["(", "9", "1 ", "1+", "1)", "a", " ", r"\boxed{", r"\frac{"])
def test_huge_input_is_refused_quickly(piece):
    start = time.process_time()
    for size in (80, 450, 20_000):
        assert not reaches(piece * size + "2*3", [2, 3], 7)
        assert not reaches(rf"\boxed{{{piece * size}2*3}}", [2, 3], 7)
    assert time.process_time() - start < 2


def test_nesting_is_limited():
    assert reaches("(" * 20 + "2*3" + ")" * 20, [2, 3], 6)
    assert not reaches("(" * 240 + "2*3" + ")" * 240, [2, 3], 6)


@given(st.lists(st.sampled_from([*"023+-*/()={} .x", r"\frac", r"\boxed{", "<answer>"])))
def test_any_text_gets_a_verdict(pieces):
    assert reaches("".join(pieces), [2, 3], 7) is False
