"""The checker against the golds of public sets, and against numbers whose value is known."""

import re
from decimal import Decimal
from fractions import Fraction
from itertools import permutations
from random import Random

import pytest

from forkwise.data.answers.golds import stated_answer
from forkwise.rewards import is_correct
from tests.rewards.math.test_answers import box, read_rows

FRAMES = [
    r"So it is $\boxed{{{}}}$.",
    r"<think>Maybe \boxed{{987654}}.</think>The answer is ${}$.",
    r"<answer>${}$</answer>",
    "After 987654 steps we stop.\n\n**Final Answer:** \\( {} \\)",
]
PROSE = ["So she has {} pears after 987654 days.", "Answer: {}", "#### {}", "It is **{}**."]
LETTERS = ["{0}", "({0})", "{0}. {1}", "Answer: {0}", "The answer is ({0}) {1}", r"\boxed{{{0}}}"]


def value_of(gold):
    """Python's reading of a gold that is a plain number, or else None."""
    gold = re.sub(r"^\\\$|,(?:\\! ?)?(?=\d{3})|\^\\circ$|\.(?=/)", "", gold)
    gold = re.sub(r"^(-?)\\d?frac ?\{?(\d+?)\}?\{?(\d+)\}?$", r"\1\2/\3", gold)
    try:
        return None if "_" in gold else Fraction(gold)
    except ValueError:
        return None


def spellings(gold):
    """A gold as it stands, and as a model would write its value."""
    yield gold
    if "\\frac" in gold:
        yield gold.replace("\\frac", "\\dfrac")
    if scientific := re.fullmatch(r"([\d.]+)e(-?\d+)", gold):
        yield r"{} \times 10^{{{}}}".format(*scientific.groups())
        yield f"{Decimal(gold):f}"
    if (value := value_of(gold)) is not None:
        yield str(value)
        yield f"x = {value}"
        if value.denominator == 1:
            yield f"{int(value):,}"


def maths_golds(folder, name):
    rows = read_rows(folder / name)
    return [row.get("answer") or stated_answer(row["solution"])[0] for row in rows]


def choice_rows(folder, name):
    for row in read_rows(folder / name):
        if "options" in row:
            yield row["correct"], [re.sub(r"^([A-E]\) ?)+", "", text) for text in row["options"]]
        else:
            yield "ABCD"[row["answer"]], row["choices"]


@pytest.mark.parametrize("name", ["minerva_math_test.jsonl", "math500_test.jsonl"])
def test_each_gold_accepts_its_spellings(real_problems, name):
    refused = [
        (response, gold)
        for gold in dict.fromkeys(maths_golds(real_problems, name))
        for spelling in spellings(gold)
        for frame in FRAMES
        if not is_correct(response := frame.format(" ".join(spelling.split())), gold)
    ]
    assert refused == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minerva_math_test.jsonl", "math500_test.jsonl"])
def test_each_number_refuses_the_other_rows_numbers(real_problems, name):
    values = {gold: value_of(gold) for gold in maths_golds(real_problems, name)}
    numbers = [gold for gold, value in values.items() if value is not None]
    assert len(numbers) > 150
    wrong = [
        (answer, gold)
        for answer, gold in permutations(numbers, 2)
        if values[answer] != values[gold] and is_correct(box(answer), gold)
    ]
    assert wrong == []


def test_math500_solutions_state_their_rows_golds(real_problems):
    rows = read_rows(real_problems / "math500_test.jsonl")
    assert [r["answer"] for r in rows if not is_correct(r["solution"], r["answer"])] == []
    golds = [(stated_answer(row["solution"])[0], row["answer"]) for row in rows]
    assert [pair for pair in golds if not is_correct(box(pair[0]), pair[1])] == []


@pytest.mark.parametrize("name", ["mmlu_stem_first60.jsonl", "aqua_first40.jsonl"])
def test_each_choice_is_right_only_for_its_own_letter(real_problems, name):
    wrong = []
    for gold, choices in choice_rows(real_problems, name):
        for letter, text in zip("ABCDE", choices, strict=False):
            by_letter = [frame.format(letter, text) for frame in LETTERS]
            for response in [*by_letter, text, f"The answer is {text}", box(rf"\text{{{text}}}")]:
                if is_correct(response, gold, choices) != (letter == gold):
                    wrong.append((response, gold))
            wrong += [(r, gold) for r in by_letter if is_correct(r, gold) != (letter == gold)]
    assert wrong == []


def random_number(rng):
    """A value, and one of its spellings that suits prose as well as a box."""
    whole, top = rng.randint(1, 10 ** rng.randint(1, 7)), rng.randint(1, 8)
    bottom, exponent = rng.randint(top + 1, 16), rng.randint(-12, 12)
    decimal = f"{whole}.{rng.randint(1, 999):03}"
    value, text = rng.choice(
        [
            (whole, str(whole)),
            (whole, f"{whole:,}".replace(",", rng.choice([",", " ", "\u00a0", "{,}", "\\,"]))),
            (Fraction(decimal), decimal),
            (Fraction(whole, bottom), f"{whole}/{bottom}"),
            (Fraction(whole, bottom), rf"\frac{{{whole}}}{{{bottom}}}"),
            (whole + Fraction(top, bottom), f"{whole} {top}/{bottom}"),
            (whole + Fraction(top, bottom), rf"{whole}\frac{{{top}}}{{{bottom}}}"),
            (Fraction(f"{decimal}e{exponent}"), f"{decimal}e{exponent}"),
            (Fraction(f"{decimal}e{exponent}"), rf"{decimal} \times 10^{{{exponent}}}"),
            (Fraction(f"{decimal}e{exponent}"), f"{decimal} x 10^{exponent}"),
            (Fraction(decimal) * 10**6, f"{decimal} million"),
        ]
    )
    return (Fraction(value), text) if rng.random() < 0.7 else (-Fraction(value), f"-{text}")


def test_no_wrong_number_is_accepted():
    rng = Random(0)
    for _ in range(400):
        value, text = random_number(rng)
        response = rng.choice(FRAMES + PROSE).format(text)
        assert is_correct(response, str(value)), response
        fragments = re.findall(r"\d+\.\d+|\d+/\d+|\d+", response) + re.findall(r"\d+", text)
        near = [-value, value + 1, value * 10, value / 10, 1 / value, value + Fraction(1, 10**30)]
        for wrong in {*map(Fraction, fragments), *near, random_number(rng)[0]} - {value}:
            assert not is_correct(response, str(wrong)), (response, wrong)
