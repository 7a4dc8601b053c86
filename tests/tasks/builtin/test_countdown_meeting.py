import re
from fractions import Fraction
from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.text import conclusion, parse
from forkwise.data.trace import widths
from forkwise.data.vocabulary import CHARACTERS
from forkwise.errors import UserError
from forkwise.tasks.builtin.countdown.task import Countdown

TASK = Countdown(search="meet")
LINE = re.compile(r" (\d+) ±(\d+) (\d+)(?: (\d+)\b(?! ±))?(?: prod (\d+))?(?: quot (\d+))?")


def draw(task, count):
    rng = Random(0)
    return [task.draw(rng) for _ in range(count)]


@pytest.mark.parametrize("numbers", [(1, 99), (1, 9)])
def test_every_step_and_every_solution_is_right_and_the_twin_solves_the_same(numbers):
    solved = 0
    for problem in draw(Countdown(search="meet", numbers=numbers), 200):
        raced, alone = (TASK.trace(problem, Random(0), Threads(max_width=n)) for n in (6, 1))
        assert (raced is None) == (alone is None)
        if raced is None:
            continue
        solved += 1
        for a, b, *results in LINE.findall(raced):
            low, high = sorted([int(a), int(b)])
            right = high + low, high - low, high * low, Fraction(high, low or 1)
            assert all(int(x) == y for x, y in zip(results, right, strict=True) if x)
        target, *given = map(int, re.findall(r"\d+", problem.question))
        for solution in re.findall("<return>(.*?)<", raced):
            assert eval(solution) == pytest.approx(target)
            assert sorted(map(int, re.findall(r"\d+", solution))) == sorted(given)
        for text, width in ((raced, [6]), (alone, [])):
            assert widths(root := parse(text, CHARACTERS)) == width
            assert TASK.is_correct(conclusion(root, CHARACTERS), problem)
    assert solved > 160


def test_an_excluded_target_is_never_drawn():
    task = Countdown(target=(10, 13), excluded_targets=[10, 12])
    assert {problem.answer for problem in draw(task, 30)} == {"11", "13"}


def test_a_row_whose_output_is_a_solution_has_its_target_last():
    problem = TASK.read({"input": "86,28,13,31,96", "output": "86+28=114,31-13=18,114-18=96"})
    assert problem == TASK.read({"nums": [86, 28, 13, 31], "target": 96})
    assert (problem.question, problem.answer) == ("Make 96 from 86 28 13 31", "96")
    with pytest.raises(UserError, match="must be the target"):
        TASK.read({"input": "4 5 6 10", "output": "(10-4)*5-6=24"})


@pytest.mark.parametrize(
    "options",
    [{"search": "all"}, {"search": "meet", "count": [3, 4]}, {"excluded_targets": 24}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match=f"task.options.{[*options][-1]}"):
        Countdown(**options)
