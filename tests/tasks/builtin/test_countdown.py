import json
import operator
import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from itertools import permutations
from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.data.trace import End, Fork, Tag, depth, forks, widths
from forkwise.data.vocabulary import Characters
from forkwise.errors import UserError
from forkwise.tasks.builtin.countdown.task import Countdown
from forkwise.tasks.synthesis.synthesize import read_trace
from tests.tasks.builtin.support import is_solved

TASK = Countdown()
SEQUENTIAL = Threads(max_width=1)
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CHARACTERS = Characters()


def draw(task, count):
    rng = Random(0)
    return [task.draw(rng) for _ in range(count)]


@pytest.fixture(scope="module")
def problems():
    return draw(TASK, 100)


def numbers_of(problem):
    return [int(number) for number in re.findall(r"\d+", problem.question)[1:]]


def solvable(numbers, target):
    if len(numbers) == 1:
        return numbers[0] == target
    return any(
        solvable([apply(Fraction(a), b), *rest], target)
        for a, b, *rest in permutations(numbers)
        for sign, apply in OPERATORS.items()
        if b or sign != "/"
    )


def traced(task, problems, limits):
    rng = Random(0)
    for problem in problems:
        if text := task.trace(problem, rng, limits):
            yield problem, text, read_trace(Problem(problem.question, "", text=text), limits)


def plain(span):
    return CHARACTERS.decode([i for i in span.ids if i not in (*CHARACTERS.tags, *CHARACTERS.ends)])


def lines(thread):
    """The lines of search on a thread's critical path."""
    return sum(
        max(lines(part.children[i]) for i in part.awaited())
        if isinstance(part, Fork)
        else part.sampled * plain(part).count("\n")
        for part in thread.parts
    )


def test_drawn_problems_are_in_range_and_solvable(problems):
    for problem in problems:
        assert len(numbers_of(problem)) == 4
        assert all(1 <= number <= 99 for number in numbers_of(problem))
        assert 10 <= int(problem.answer) <= 100
    assert all(solvable(numbers_of(problem), int(problem.answer)) for problem in problems[:20])


@pytest.mark.parametrize(("width", "deep"), [(1, 2), (4, 0), (2, 1), (8, 1), (3, 2), (3, 3)])
def test_traces_are_true_and_keep_to_the_limits(width, deep):
    task = Countdown(count=(2, 5))
    made = list(traced(task, draw(task, 40), Threads(max_width=width, max_depth=deep)))
    for problem, text, root in made:
        assert is_solved(task, root, problem)
        assert text.count("\n") <= task.max_steps
        assert 1 not in widths(root)
        for a, sign, b, result in re.findall(r"(\d+)([-+*/])(\d+)=(\d+)", text):
            assert OPERATORS[sign](Fraction(a), int(b)) == int(result)
        for result, verdict in re.findall(r"=(\d+) (yes|no)", text):
            assert (verdict == "yes") is (result == problem.answer)
    assert max(depth(root) for *_, root in made) == (deep if width > 1 else 0)


def test_the_search_solves_most_problems_and_races_solve_the_same(problems):
    alone = {problem: text for problem, text, _ in traced(TASK, problems, SEQUENTIAL)}
    assert len(alone) >= 80
    assert sum(" no\n" in text for text in alone.values()) >= 25
    assert [problem for problem, *_ in traced(TASK, problems, Threads())] == list(alone)


def test_a_race_stops_when_its_first_solution_is_found(problems):
    ends = Counter()
    for _, _, root in traced(TASK, problems, Threads(max_width=4)):
        for fork in forks(root):
            assert fork.race
            ends.update(child.end for child in fork.children)
            for winner in fork.joined():
                finish = lines(fork.children[winner])
                for index, child in enumerate(fork.children):
                    assert lines(child) <= finish
                    assert child.end is End.GAVE_UP or lines(child) == finish
                    if index < winner:
                        assert not any(inner.joined() for inner in forks(child))
    assert set(ends) == set(End)


def test_an_isolated_thread_can_work_from_the_question_and_its_task(problems):
    for problem, text, _ in traced(TASK, problems, Threads(context="isolated")):
        for task in re.findall(f"{Tag.TASK}([^<]*)", text):
            held = numbers_of(problem)
            for a, sign, b in re.findall(r"(\d+)([-+*/])(\d+)", task):
                held.remove(int(a))
                held.remove(int(b))
                held.append(OPERATORS[sign](int(a), int(b)))
        for result in re.findall(f"{Tag.RETURN}([^<]*)", text):
            assert TASK.is_correct(result, problem)


def test_an_impossible_problem_has_no_trace():
    assert TASK.trace(TASK.read({"nums": [0, 1, 1], "target": 50}), Random(0), Threads()) is None


def test_a_question_may_be_worded_otherwise():
    assert TASK.is_correct("30-(100-93)", Problem("Reach 23 using 30, 100 and 93.", "23"))
    with pytest.raises(UserError, match="the question must list"):
        TASK.is_correct("23", Problem("Reach 23.", "23"))


@pytest.mark.parametrize(
    "row",
    [
        {"input": "30,100,93", "output": "23"},
        {"nums": [30, 100, 93], "target": 23},
        {"numbers": [Decimal("30.0"), 100.0, "93"], "target": Decimal("23.0")},
        {"numbers": "[30, 100, 93]", "target": "23", "input": "a prompt", "output": "a reply"},
    ],
)
def test_rows_are_read(row):
    problem = TASK.read(row)
    assert (numbers_of(problem), problem.answer) == ([30, 100, 93], "23")


@pytest.mark.parametrize("extra", [{}, {"output": "a reply"}])
def test_other_rows_are_left_to_the_standard_columns(extra):
    assert TASK.read({"question": "Make 5 from 2, 3", "answer": "5", **extra}) is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"nums": [1, 2]}, "named target or output"),
        ({"target": 3}, "named nums or numbers or input"),
        *[({"nums": bad, "target": 3}, "'nums'") for bad in (None, 5, [1], [1] * 9, "1,x")],
        *[({"nums": [1, bad], "target": 3}, "'nums'") for bad in (True, -2, [2], 10**9)],
        *[({"nums": [1, 2], "target": bad}, "'target'") for bad in (None, "", Decimal("2.5"))],
    ],
)
def test_a_bad_row_names_its_column(row, message):
    with pytest.raises(UserError, match=message):
        TASK.read(row)


def test_every_real_problem_is_read_and_solved(real_problems):
    rows = (real_problems / "countdown_cd3_test.jsonl").read_text().splitlines()
    problems = [TASK.read(json.loads(row)) for row in rows]
    for limits in (SEQUENTIAL, Threads()):
        solved = [is_solved(TASK, root, p) for p, _, root in traced(TASK, problems, limits)]
        assert solved == [True] * 256


@pytest.mark.parametrize(
    "options",
    [
        {"count": [1, 4]},
        {"numbers": 99},
        {"target": [9, 5]},
        {"beam": 0},
        {"max_steps": 2.5},
        {"target": [50, 60], "numbers": [1, 1], "count": [2, 2]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"task.options.{next(iter(options))}"):
        Countdown(**options).draw(Random(0))


@pytest.mark.parametrize("question", ["Make 1,000 from 10, 10, 10", "Reach 24, 3 numbers: 3, 8, 1"])
def test_a_question_with_two_lists_is_refused(question):
    with pytest.raises(UserError, match="list them once"):
        Countdown().is_correct("", Problem(question, "24"))
