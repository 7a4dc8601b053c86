import re
from collections import Counter
from random import Random

import pytest

from examples.reproduce.oracle import every_trace
from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.synthesis.synthesize import synthesize

TASK = Powers()


def terms(problem):
    return [(int(b), int(e)) for b, e in re.findall(r"(\d+)\^(\d+)", problem.question)]


def test_every_plan_ends_in_the_true_sum():
    rng = Random(0)
    for _ in range(200):
        problem = TASK.draw(rng)
        expected = str(sum(b**e for b, e in terms(problem)) % 11)
        plans = list(every_trace(problem))
        assert problem.answer == expected
        assert len(set(plans)) == 2 ** (len(terms(problem)) - 1)
        assert {re.findall(r"\d+", text)[-1] for text in plans} == {expected}


def test_the_ranges():
    rng = Random(0)
    drawn = [terms(TASK.draw(rng)) for _ in range(1000)]
    assert {len(problem) for problem in drawn} == {1, 2, 3, 4}
    assert {b for problem in drawn for b, _ in problem} == set(range(2, 10))
    assert {e for problem in drawn for _, e in problem} == {1, 2, *range(6, 13)}


def test_plans_do_not_depend_on_how_heavy_the_terms_are():
    def plans(exponents):
        spelled = " ".join(f"{label} 2^{e}" for label, e in zip("ABCD", exponents, strict=True))
        problem = Problem(spelled, str(sum(2**e for e in exponents) % 11))
        made = synthesize(TASK, [problem] * 400, 0.5, Threads(4), Random(0)).traces
        return ["".join(re.findall("<spawn>.*</spawn>", trace.text)) for trace in made]

    light = plans([1, 2, 1, 1])
    assert light == plans([12, 9, 6, 12]) == plans([1, 12, 12, 1])
    assert len(set(light)) == 8
    assert 160 < Counter(light)[""] < 240


@pytest.mark.parametrize(
    ("response", "correct"), [(":3 so :7", True), ("7 so 3", False), ("17", False), ("", False)]
)
def test_the_last_number_is_the_answer(response, correct):
    assert TASK.is_correct(response, Problem("", "7")) is correct


@pytest.mark.parametrize("options", [{"modulus": 1}, {"terms": [3, 2]}, {"heavy": 6}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"task.options.{next(iter(options))}"):
        Powers(**options)
