"""Which answer a reply gives, and what it equals. The verdicts here are model-labelled."""

from pathlib import Path

import pytest

from forkwise.data.answers.golds import stated_answer
from forkwise.rewards import is_correct
from tests.rewards.math.test_answers import box, read_rows

ANALYSIS = r"<|channel|>analysis<|message|>It may be \boxed{8}."
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


def accepted(response, golds):
    return [gold for gold in golds if is_correct(response, gold)]


@pytest.mark.parametrize(
    "case", read_rows(Path(__file__).with_name("reply_cases.jsonl")), ids=lambda case: case["kind"]
)
def test_labelled_case(case):
    assert is_correct(case["response"], case["gold"]) is case["correct"]


@pytest.mark.parametrize(
    "response",
    [
        "So \\boxed{8}? No.\n</think>\n\nIt is 9.",
        r"<Think>\boxed{8}</Think>9",
        r"[THINK]\boxed{8}[/THINK]9",
        r"<think>\boxed{7}</think>\boxed{8}<think>No.</think>9",
        f"{ANALYSIS}{FINAL}It is 9.<|return|>",
        f"so \\boxed{{8}}{FINAL}9",
        r"\boxed{8}. Wait, that is wrong. Final answer: 9",
        r"\boxed{8}. No, the answer is 9, not 8.",
        r"\boxed{9}, not \boxed{8}",
        r"\boxed{9}. This answer is consistent with all 8 checks.",
        r"\boxed{9}. Check: the answer is greater than 8.",
        r"\boxed{8} or rather \boxed{9}",
        r"The answer is 8. Let me check again. So it is \boxed{9}.",
        r"\boxed{9} hours, or 540 minutes",
        r"It is $\boxed 9$.",
        r"<answer>8</answer> No, that missed one. <answer>It is \boxed{9}.</answer>",
        "<answer>\n9\n</answer> That took 8 steps.",
        "She has 9 pears after 8 days.",
        "Final answer: She has 9 pears after 8 days.",
        "Final answer: 8 days later she has 9 pears.",
        "Final answer: In 2008, the 7 boxes had **9** pears.",
        "Answer: Each of the 8 children gets 9 sweets.",
        "The answer is 9 (8 plus 1).",
        "The answer is 9, which is 8 + 1.",
        "The answer is 9 because 8 + 1 = 9.",
        "The answer is 9!",
        "The answer should be 9.\nThat took 8 steps.",
        "Answer: She has 9 more apples than Tom.",
        "Since x = 8, y = 9.",
        "Step 8: 4 + 5 = 9",
        "Total = 8 apples + 1 apple = 9 apples",
        "So 3 x 3 = 9.",
        "7 + 1 = 8 and one is left over, so 9",
        "It costs $8 at first, and now it is $9.",
        "So she has 9 pears. This answer is correct.",
        "It is 9 m.",
        "It takes 9 hours to fill 8 tanks.",
        "He has 8, and buys one more, leaving him with 8 + 1 = 9 sweets.",
        "The number of the 8 teams' players who do not play is 9.",
        "Final answer: The value of $x$ when $y = 8$ is 9.",
        r"So \boxed{9}. We may check our answer: $9 - 1 = 8$.",
        r"The answer is $8! / 7! + 1 = \boxed{9}$.",
        '{"answer": 9}',
        "It is 9, not 8.",
        "It is **9**.",
        "它是9。",
        "Il a 9 pommes.",
        "### Final Answer\n\n$$\nx = 9\n$$",
    ],
)
def test_the_answer_is_nine_and_no_other_number(response):
    assert accepted(response, [1, 7, 8, 9, 540]) == [9]


@pytest.mark.parametrize(
    "response",
    [
        ANALYSIS,
        f"{ANALYSIS}{FINAL}",
        f"{FINAL}9<|end|><|start|>assistant{ANALYSIS}",
        r"\boxed{9}<think>",
        r"<think>\boxed{9}</think>",
        "<think>a</think>9<think>or 8",
        r"\boxed{8} or 9",
        r"$\boxed{8}$ (or maybe 9)",
        r"It is either 8 or \boxed{9}.",
        r"\boxed{8}. But it could also be \boxed{9}.",
        r"\boxed{8}. Alternatively, if turning the whole necklace over gives a new one, \boxed{9}.",
        "Guess 1: \\boxed{8}\nGuess 2: \\boxed{9}",
        r"\boxed{8 \text{ or } \boxed{9}}",
        r"\boxed{8 = 9}",
        r"\boxed{8 \quad 9}",
        r"\boxed{x = 8, x = 9}",
        r"\boxed{9 \text{ or more}}",
        r"\boxed{2x + y = 9}",
        r"\boxed{9}. But this answer is wrong.",
        r"\boxed{8}. Or the answer is 9.",
        r"The answer is not \boxed{9}.",
        "<answer>8</answer><answer>9</answer>",
        "<answer>8 or 9</answer>",
        "<answer>9",
        "Answer: 8\nAnswer: 9",
        "The answer is 8. The answer is 9.",
        "Answer: 8 or answer: 9",
        "The answer is 8, but it could be 9.",
        "The answer is 8. Or maybe 9.",
        "The answer is 9 or more.",
        "The answer is 9 and a half.",
        "The answer is at least 9.",
        "The answer is between 8 and 9.",
        "The answer is the square root of 9.",
        "The answer is 9 squared.",
        "The answer is negative 9.",
        "The answer is 8 hours 9 minutes.",
        "It is 8 or 9.",
        "It is 8. Or maybe 9.",
        "It is 8 to 9.",
        "It is 8-9.",
        "It is not 9.",
        "It is more than 9.",
        "It is 7, 8, 9",
        "7 8 9",
        "7\n8\n9",
        "It is 2^9.",
        "It is 9π.",
        "It is 9x.",
        "It is 9 pi.",
        "It is sqrt(9).",
        "It is 8:9.",
        "So x < 9.",
        "So it is (8, 9).",
        r"So it is $\frac{8}{x + 9}$.",
        "It is 9²",
        "Total: 4+5",
        "It is 9 divided by 8.",
        "It is 8 to the power of 9.",
        "It is alpha + 9",
        "It is $9M.",
        "The answer is - 9",
        "Answer:\n- 8\n- 9",
        r"\boxed{8} if it is even, and \boxed{9} if it is odd",
    ],
)
def test_a_hedge_or_a_fragment_earns_nothing(response):
    assert accepted(response, [8, 9]) == []


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("1234", "1\u00a0234"),
        ("1\u202f234\u202f567.5", "1,234,567.5"),
        (r"1\,234", "1234"),
        ("1,00,000", "100000"),
        ("3{,}5", "3.5"),
        (r"2.5 \cdot 10^{-6}", "2.5e-6"),
        ("2.5 \u00d7 10⁻⁶", "2.5E-06"),
        ("2.5 x 10^12", "2.5e12"),
        ("2.5*10**6", "2.5e6"),
        ("10^{11}", "1e11"),
        (r"\frac{5}{2} \times 10^6", "2.5e6"),
        (r"(2.5 \times 10^{6}, 1)", "(2.5e6, 1)"),
        (r"4.5 \times 10^{33} \mathrm{~erg} \, \mathrm{s}^{-1}", "4.5e33"),
        (r"-\frac{1}{3}", "-1./3"),
        (r"\arcsin\frac{10}{13}", "np.arcsin(10/13)"),
        ("3½", "3.5"),
        ("-3 1/2", "-3.5"),
        (r"-3\tfrac12", "-7/2"),
        (r"0.1\overline{6}", "1/6"),
        ("2(3)", "6"),
        ("2^{10}", "1,024"),
        (r"\sin 30^\circ", "0.5"),
        (r"9.6\,\text{\AA}", "9.6"),
        (r"2\ \mathrm{kg \cdot m/s}", "2"),
        (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}"),
        ("sqrt(12)", r"2\sqrt3"),
        ("√12", r"2\sqrt3"),
        ("2π", r"2\pi"),
        (r"x \approx 4.5", "4.5"),
        (r"\frac13 \approx 0.33", "1/3"),
        ("a + b = 7", "7"),
        ("f(2) = 7", "7"),
        ("5", "x=5"),
        (r"3 \text{ hrs}", "3 hours"),
        (r"5 \text{ meters}", "5 m"),
        ("5 m", r"5\,\mathrm{m}"),
        ("126", "126km"),
        (r"9.8 \text{ m/s}^2", "9.8 meters per second squared"),
        (r"15 \text{ square centimetres}", r"15\mbox{ cm}^2"),
        ("60 mph", "60 miles per hour"),
        (r"50 \mu\mathrm{m}", "50 micrometers"),
        (r"\$5", "5 dollars"),
        (r"\$5 \text{ per hour}", "$5"),
        (r"\$1.5 \text{ Million}", "1500000"),
        (r"30^\circ\text{C}", "30 degrees"),
        ("5 red apples", "5 apples"),
        (r"3 \text{ cm}, 4 \text{ cm}", "4, 3"),
        ("x = 3, y = 4", "(3, 4)"),
        ("3rd", "3"),
        ("Paris", "paris"),
        (r"\text{Apollo 11}", "Apollo 11"),
        ("5", r"The answer is \boxed{5}."),
    ],
)
def test_equal_spellings(answer, gold):
    assert is_correct(box(answer), gold)


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("2(3)", "5"),
        ("(2)(3)", "5"),
        ("2 3", "5"),
        ("40_9", "40"),
        ("1 = 2", "x^2 = -1"),
        ("101_2 + 1", "102"),
        ("2 3", "6"),
        (r"2(\frac12)", "2.5"),
        ("3 1/2", "31/2"),
        ("12 500", "500"),
        (r"2.5 \times 10^{5}", "2.5e6"),
        ("2.5", "2.5e6"),
        ("1e-400", "0"),
        ("seat", "east"),
        ("R", "r"),
        ("3R^2", "3r^2"),
        ("4:30", "2:15"),
        ("(-2, 1)", "1, -2"),
        ("5x - 7y + 4 = 0", "0"),
        ("y = 5", "x = 5"),
        ("3 abc", "3"),
        ("2 mgh", "2"),
        (r"2\mathbf{v}", "2"),
        (r"5 \text{ m/s}", "5 m"),
        (r"5 \text{ cm}^2", "5 cm"),
        (r"5 \text{ mW}", r"5 \text{ MW}"),
        (r"5 \text{ cents}", r"\$5"),
        ("€5", r"\$5"),
        ("30°F", "30°C"),
        (r"30 \text{ radians}", r"30^\circ"),
        ("5 apples", "5 oranges"),
        (r"3 \text{ cm}, 4 \text{ cm}", r"3 \text{ m}, 4 \text{ m}"),
        ("Gemini 11", "Apollo 11"),
        ("1e999999999", "1"),
        (r"2 \times 10^{999999999999}", "1"),
    ],
)
def test_unequal_answers(answer, gold):
    assert not is_correct(box(answer), gold)


@pytest.mark.parametrize(
    "response",
    ["It takes 3 hours.", "Answer: 3 h", r"$\boxed{3}$ hours in all", r"\boxed{3}\text{ hours}"],
)
def test_a_unit_counts_wherever_it_stands(response):
    assert accepted(response, ["3", "3 hours", "3 minutes"]) == ["3", "3 hours"]


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("Paris", "Paris"),
        ("**Answer:** Side 1 is $2\\sqrt3$ cm.\n\\[\\boxed{2\\sqrt{3}}\\]", r"2\sqrt3"),
        ("\\boxed{2\\sqrt3}\n**Answer:** The side is $2\\sqrt3$ cm.", r"2\sqrt3"),
        ("The answer is 2√3 cm.\nFinal answer: $x = \\sqrt{12}$", r"2\sqrt3"),
        ("The answer is as follows.\nFinal answer: 9", "9"),
        ("The answer is yes, because 3 > 2.", "Yes"),
        ("Answer: Apollo 11", "Apollo 11"),
        ("The roots are 2 and 3.", "3, 2"),
        (r"\boxed{\frac12} or 0.5", "0.5"),
        (r"\boxed{\frac13}, so the answer is about 0.33.", "1/3"),
        (r"\boxed{0.25} or 25%", "0.25"),
        ("So it is 2.5 x 10^6 m/s.", "2.5e6"),
        ("So it is 2.5e-6.", r"2.5 \times 10^{-6}"),
        ("It has 12 500 seats.", "12500"),
        ("It costs $1.5 million.", "1500000"),
        ("It costs Rs. 750.", "750"),
        ("The side is 6√5 cm.", r"6\sqrt5"),
        ("The answer is 2x + 3.", "3 + 2x"),
        ("The answer is x^2 - y.", "-y + x^2"),
        ("The answer is (3, -1).", "(3,-1)"),
        ("It is 35 percent.", "35%"),
    ],
)
def test_answers_outside_a_box(response, gold):
    assert is_correct(response, gold)


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        (r"It factors, so x is \boxed{2} or \boxed{3}.", "2, 3"),
        (r"So $\boxed{1}$ and $\boxed{-2}$.", "1, -2"),
        (r"First \boxed{12}, and twice that is \boxed{24}.", "24"),
        (r"So it is \fbox{7}, in \boxed{} as asked.", "7"),
        (r"<think>Perhaps \boxed{12}.</think> The answer is 15.", "15"),
        (r"<think>\boxed{12}</think><answer>2\sqrt3</answer>", r"2\sqrt3"),
        ("Add them.\n#### Apollo 11", "Apollo 11"),
        ("Add them.\n#### The answer is \\boxed{4}", "4"),
    ],
)
def test_a_solution_is_right_by_its_own_gold(solution, gold):
    assert stated_answer(solution)[0] == gold
    assert is_correct(solution, gold)


@pytest.mark.parametrize(
    "text",
    [
        r"<think>It is \boxed{12}",
        "The answer is simple: be kind.",
        "answer = f(2)\nassert answer == 4",
        'assert f(2) == "answer: 4"',
    ],
)
def test_a_text_that_states_no_gold(text):
    assert stated_answer(text) is None
