"""Choices, picked by their letter, text or value. The verdicts here are model-labelled."""

import pytest

from forkwise.data.problems import Problem
from forkwise.rewards import is_correct
from forkwise.tasks.builtin.maths import Maths

PLANETS = ("Mars", "Jupiter", "Venus", "Earth")


def accepted(response, choices=()):
    def judge(letter):
        if not choices:
            return is_correct(response, letter)
        return Maths().is_correct(response, Problem("Which?", letter, choices=choices))

    return "".join(filter(judge, "ABCDE"[: len(choices) or 5]))


@pytest.mark.parametrize("choices", [(), PLANETS])
@pytest.mark.parametrize(
    "response",
    [
        "B",
        "(B)",
        "**B**",
        "b)",
        "B) Jupiter",
        "B: Jupiter",
        "B - Jupiter",
        "B. Jupiter\n\nA is wrong, for Mars is small.",
        "Option B",
        "Answer: B",
        "Answer B",
        "answer = B",
        "ANSWER: $B$",
        "The answer is (b).",
        "The answer is **B**.",
        "The answer is option B.",
        "The answer is B, not A.",
        "The answer is B because A and C are small.",
        "The answer is B. It cannot be A or C.",
        "The answer is B. A is wrong.",
        "The answer is (B). Options (A) and (C) are too small.",
        "It is a gas giant. Therefore, B.",
        "The answer is A. No, wait. The answer is B.",
        "The correct option is B.",
        "The correct answer is:\n\n**B. Jupiter**",
        "Final answer: The largest is Jupiter (B).",
        "Mars is small. B is the correct choice.",
        "A is too small, and so is C. I choose B.",
        "A planet must be large, so it is B.",
        "It is a gas giant.\nB",
        "A. Mars is small.\nB. Jupiter is large.\nC. Venus is small.\n\nAnswer: B",
        "Option A is wrong. Option C is not large. That leaves option B.",
        r"\boxed{B}",
        r"\boxed{\text{B}}",
        r"\boxed{\mathrm{(B)}\ \text{Jupiter}}",
        r"\boxed{\text{B. Jupiter}}",
        r"\boxed{11.2}, which is option B.",
        r"Answer: B. Its radius is \boxed{11.2} times ours.",
        r"<think>Answer: A</think>B",
        "#### B",
    ],
)
def test_the_usual_forms_of_a_letter(response, choices):
    assert accepted(response, choices) == "B"


@pytest.mark.parametrize("choices", [(), PLANETS])
@pytest.mark.parametrize(
    "response",
    [
        "A B C D",
        "A, B, C, D",
        "ABCD",
        "A/B",
        "A\nB\nC\nD",
        "A. Mars\nB. Jupiter\nC. Venus\nD. Earth",
        "A. Mars B. Jupiter C. Venus D. Earth",
        "(A) Mars (B) Jupiter",
        "Which is largest?\nA. Mars\nB. Jupiter\nC. Venus\nD. Earth",
        "Which is largest? A) Mars B) Jupiter C) Venus D) Earth",
        "Mars\nJupiter\nVenus\nEarth",
        "Answer:\n- A\n- B",
        "Answer: A or B",
        "Answer: (A) or (B)",
        "Answer: A and B",
        "Answer: A? B? C?",
        "The answer is A. The answer is B.",
        "Answer: A. B. C. D.",
        "Answer: A\nB\nC\nD",
        "Answer: A\nAnswer: B",
        "Answer: A\nOr maybe B.",
        "Answer: B, but it could be C.",
        "The answer is B. Or maybe C.",
        "The answer is either A or B.",
        "The answer is not B.",
        "The answer is B. No, the answer is not B.",
        "B is not correct.",
        "Option B is wrong.",
        "It is A or B.",
        "A or B is correct.",
        "A is correct. B is correct. C is correct. D is correct.",
        "Option A looks good, and so does option B.",
        "A planet is round.",
        "The answer is a planet.",
        "Answer: A large one",
        r"\boxed{A} \boxed{B}",
        r"\boxed{A} or B",
        r"\boxed{A, B}",
        r"\boxed{A + 1}",
        r"\boxed{A \cup B}",
        r"\boxed{C(5, 2)}",
        r"\boxed{P(B)}",
        "<think>Answer: B",
        "<think>Answer: B</think>I do not know.",
    ],
)
def test_hedged_or_absent_letters_earn_nothing(response, choices):
    assert accepted(response, choices) == ""


@pytest.mark.parametrize(
    ("response", "choices", "letters"),
    [
        ("jupiter.", PLANETS, "B"),
        ("The answer is Jupiter.", PLANETS, "B"),
        (r"\boxed{\text{Jupiter}}", PLANETS, "B"),
        ("Mars is small. The largest is Jupiter.", PLANETS, "B"),
        ("The answer is Jupiter, not Mars.", PLANETS, "B"),
        ("The answer is Jupiter or Mars.", PLANETS, ""),
        ("Answer: B or Mars", PLANETS, ""),
        ("Mars, Jupiter, Venus, Earth", PLANETS, ""),
        ("It is not Jupiter.", PLANETS, ""),
        ("Answer: (A) Jupiter", PLANETS, ""),
        (r"\boxed{7}", ("4", "6", "7", "9"), "C"),
        (r"\boxed{2}", ("4", "6", "7", "9"), ""),
        ("So it is 7.0.", ("4", "6", "7", "9"), "C"),
        ("It is 6 or 7.", ("4", "6", "7", "9"), ""),
        (r"\boxed{6} or \boxed{7}", ("4", "6", "7", "9"), ""),
        (r"\boxed{7} or 6", ("4", "6", "7", "9"), ""),
        (r"\boxed{5 + 5\sqrt3}", ("5(√3 + 1)", "7(√3 \u2013 1)"), "A"),
        (r"\boxed{750}", ("Rs. 697.50", "Rs. 750"), "B"),
        (r"\boxed{3}", ("3 hours", "3 minutes"), ""),
        (r"\boxed{3 \text{ min}}", ("3 hours", "3 minutes"), "B"),
        (r"\boxed{-30}", ("-30", "+30"), "A"),
        ("Answer: B cells", ("B cells", "T cells"), "A"),
        ("Answer: B", ("B", "A"), "B"),
        ("Answer: A crash", ("a boom", "a crash"), "B"),
        ("Answer: (C) Both A and B", ("one", "two", "Both A and B"), "C"),
        ("Answer: I and II", ("I only", "II only", "I and II"), "C"),
        ("Answer: Mars", ("Mars", "Venus", "Mars"), "AC"),
    ],
)
def test_a_choice_by_its_text_or_value(response, choices, letters):
    assert accepted(response, choices) == letters


@pytest.mark.parametrize(
    ("response", "correct"),
    [("Answer: C and A", True), (r"\boxed{A, C}", True), ("Answer: A or C", False), ("A", False)],
)
def test_a_gold_of_several_letters_needs_them_all(response, correct):
    assert is_correct(response, "A, C") is correct
