import operator
import re
from dataclasses import replace
from random import Random
from statistics import mean

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.data.trace import critical_path, widths
from forkwise.errors import UserError
from forkwise.tasks.builtin.arithmetic import Arithmetic
from forkwise.tasks.synthesis.synthesize import read_trace
from tests.tasks.builtin.support import is_solved

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
EQUATION = re.compile(r"(?<![-\d])(\d+)([-+*])(\d+)=(\d+)")
THREAD = re.compile(r"<thread>(.*?)<return>(\d+)</thread>", re.DOTALL)


def traces(task, limits, count=150):
    rng = Random(0)
    for _ in range(count):
        problem = task.draw(rng)
        problem = replace(problem, text=task.trace(problem, rng, limits))
        root = read_trace(problem, limits)
        assert is_solved(task, root, problem)
        yield problem, root


def wrong_equations(text):
    equations = EQUATION.findall(text)
    assert len(equations) == text.count("=")
    return sum(OPERATORS[sign](int(a), int(b)) != int(c) for a, sign, b, c in equations)


def last_number(text):
    return re.findall(r"\d+", text)[-1]


def story_total(story):
    amounts = re.findall(r"(\w+) (\d+)(?: packs of (\d+))?", story)
    return sum(
        int(number) * int(size or 1) * (-1 if word in ("away", "lost", "sold") else 1)
        for word, number, size in amounts
    )


def test_questions_are_many_and_their_answers_true():
    rng = Random(0)
    problems = [Arithmetic().draw(rng) for _ in range(1000)]
    assert all(story_total(problem.question) == int(problem.answer) for problem in problems)
    assert {problem.question.count(".") for problem in problems} == {1, 2, 3, 4}
    assert len({problem.question for problem in problems}) > 980


@pytest.mark.parametrize("limits", [Threads(max_width=1), Threads(max_depth=0)])
def test_a_sequential_trace_works_its_way_to_the_answer(limits):
    for problem, root in traces(Arithmetic(approaches_share=1), limits):
        assert not widths(root)
        assert not wrong_equations(problem.text)
        assert last_number(problem.text.partition("\\boxed")[0]) == problem.answer


def test_a_thread_returns_the_count_of_what_its_task_names():
    seen = set()
    for problem, root in traces(Arithmetic(approaches_share=0), Threads(max_width=3)):
        seen.update(widths(root))
        assert not wrong_equations(problem.text)
        assert last_number(problem.text.partition("\\boxed")[0]) == problem.answer
        stories = {story.split()[3].strip(","): story for story in problem.question.split(". ")}
        tasks = re.findall(r"<task>count ([^<]*)", problem.text)
        for task, (work, result) in zip(tasks, THREAD.findall(problem.text), strict=True):
            count = sum(story_total(stories[name]) for name in re.split(", | and ", task))
            assert last_number(work) == result == str(count)
    assert seen == {2, 3}


@pytest.mark.parametrize("slip_share", [0, 1])
def test_approaches_differ_and_a_slip_is_settled(slip_share):
    task = Arithmetic(approaches_share=1, slip_share=slip_share)
    seen = set()
    for problem, root in traces(task, Threads()):
        verdict = problem.text.rpartition("</thread>")[2]
        assert not wrong_equations(verdict)
        if not verdict.startswith("Got"):
            assert not wrong_equations(problem.text)
            continue
        seen.update(widths(root))
        threads = THREAD.findall(problem.text)
        assert len({frozenset(EQUATION.findall(work)) for work, _ in threads}) == len(threads)
        assert wrong_equations(problem.text) == slip_share
        for work, result in threads:
            assert last_number(work) == result
            assert (result != problem.answer) == wrong_equations(work)
        assert re.findall(r"\d+", verdict.partition(":")[0]) == [result for _, result in threads]
        assert ("differ" in verdict) == slip_share
        assert ("check again" in verdict) == (slip_share and len(threads) == 2)
        assert last_number(verdict.partition("\\boxed")[0]) == problem.answer
    assert seen == {2, 3}


def test_a_thread_for_each_quantity_pays_on_heavy_problems_alone():
    def speed_up(changes):
        task = Arithmetic(quantities=(3, 3), light=changes, heavy=changes, approaches_share=0)
        alone = [root for _, root in traces(task, Threads(max_width=1), 50)]
        split = [root for _, root in traces(task, Threads(), 50) if widths(root) == [3]]
        return mean(map(critical_path, alone)) / mean(map(critical_path, split))

    assert speed_up((0, 0)) < 1
    assert speed_up(Arithmetic().heavy) > 1.3  # in characters, which overprice the tasks


@pytest.mark.parametrize("question", ["What is 2+3?", "Tom has 4 cats and twice as many dogs."])
def test_a_question_from_elsewhere_has_no_trace(question):
    assert Arithmetic().trace(Problem(question, "12"), Random(0), Threads()) is None


@pytest.mark.parametrize(
    "options",
    [
        {"quantities": [0, 2]},
        {"heavy": 6},
        {"largest": 2},
        {"approaches_share": 1.5},
        {"slip_share": "half"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"task.options.{next(iter(options))}"):
        Arithmetic(**options)


def test_no_count_passes_the_largest():
    counts = set()
    for problem, root in traces(Arithmetic((1, 1), largest=5, approaches_share=0), Threads()):
        assert is_solved(Arithmetic(), root, problem)
        counts |= {int(equation[3]) for equation in EQUATION.findall(problem.text)}
    assert counts == {2, 3, 4, 5}
