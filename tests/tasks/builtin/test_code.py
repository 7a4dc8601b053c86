import subprocess
from dataclasses import replace
from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.data.trace import End, forks
from forkwise.errors import UserError
from forkwise.tasks.builtin.code.blocks import fenced, last_program
from forkwise.tasks.builtin.code.puzzles import program, recognise
from forkwise.tasks.builtin.code.task import Code
from forkwise.tasks.synthesis.synthesize import read_trace, synthesize
from tests.tasks.builtin.support import is_solved

TASK = Code(execute=True, seconds=30)
MBPP = {
    "text": "Write a function to read a box.",
    "code": "class Box:\r\n\tvalue = '<spawn>'\r\ndef read(box):\r\n\treturn box.value",
    "test_setup_code": "box = Box()",
    "test_list": ["assert len(read(box)) == 7", "assert read(box)[0] == '<'"],
}
SANITIZED_MBPP = {
    "prompt": "Write a function to halve a number.",
    "code": "def halve(x): return x / 2",
    "test_imports": ["import math"],
    "test_list": ["assert math.isclose(halve(1), 0.5)"],
}
HUMAN_EVAL = {
    "prompt": 'def up(x):\n    return x + 1\n\ndef down(x):\n    """Undo up:\n```\nx\n```\n"""\n',
    "canonical_solution": "    return x - 1\n",
    "test": "def check(candidate):\n    assert candidate(up(3)) == 3\n",
    "entry_point": "down",
}


def draw(count, **options):
    rng = Random(0)
    return [Code(**options).draw(rng) for _ in range(count)]


def tree(problem, limits):
    return read_trace(replace(problem, text=TASK.trace(problem, Random(0), limits)), limits)


def passes(source, tests):
    """In this process, for speed: both come from the task's own tables."""
    try:
        exec(f"{source}\n{tests}", {})
    except AssertionError:
        return False
    return True


def test_nothing_runs_until_the_user_says_so(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    for problem in [*draw(4), Code().read(MBPP)]:
        text = Code().trace(problem, Random(0), Threads())
        for response in (text, ""):
            with pytest.raises(UserError, match=r"sandbox.*task\.options\.execute=true"):
                Code().is_correct(response, problem)


def test_code_in_a_question_is_never_run(tmp_path):
    [problem] = draw(1, repair_share=1)
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    question = problem.question.replace(recognise(problem.question).bug.expression, touch)
    assert Code().trace(Problem(question, problem.answer), Random(0), Threads()) is None
    assert Code().read({**MBPP, "code": touch, "test_setup_code": touch})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("execute", ["true", "false", 1, None]),
        ("seconds", [0, "3", True, float("nan"), float("inf")]),
        ("megabytes", [1, 512.0, "512"]),
        ("helpers", [3, [1, 2], [4, 3], [2, 99], "24"]),
        ("repair_share", [-0.1, 2, "half"]),
    ],
)
def test_bad_options_are_named(name, values):
    for value in values:
        with pytest.raises(UserError, match=f"task.options.{name} must"):
            Code(**{name: value})


def test_draws_are_seeded_varied_and_of_both_kinds():
    problems = draw(200)
    assert problems == draw(200)
    assert len({problem.question for problem in problems}) == 200
    assert 70 < sum("Repair" in problem.question for problem in problems) < 130


def test_the_reference_passes_and_every_bug_fails():
    for problem in [*draw(150), *draw(10, helpers=[8, 8])]:
        puzzle = recognise(problem.question)
        assert passes(program(puzzle.helpers), problem.answer)
        for bug in (bug for helper in puzzle.helpers for bug in helper.broken()):
            assert not passes(program(replace(puzzle, bug=bug).given()), problem.answer)


def test_a_repair_is_not_passed_by_the_program_that_it_shows():
    for problem in draw(3, repair_share=1):
        assert last_program(problem.question)
        assert not TASK.is_correct(problem.question, problem)


@pytest.mark.parametrize(("width", "depth"), [(1, 2), (8, 0), (2, 1), (8, 2)])
def test_traces_are_correct_and_keep_to_the_limits(width, depth):
    limits = Threads(max_width=width, max_depth=depth, context="isolated")
    made = synthesize(TASK, draw(8), 1, limits, Random(0))
    assert len(made.traces) == 8
    assert made.forked == (8 if width > 1 and depth else 0)


def test_threads_return_every_helper():
    for problem in draw(30, repair_share=0):
        text = TASK.trace(problem, Random(0), Threads())
        results = "".join(part.partition("</thread>")[0] for part in text.split("<return>")[1:])
        assert all(helper.source() in results for helper in recognise(problem.question).helpers)


def test_only_the_thread_that_finds_the_bug_returns():
    for problem in draw(30, repair_share=1):
        puzzle = recognise(problem.question)
        [fork] = forks(tree(problem, Threads()))
        assert fork.race
        assert [child.end for child in fork.children] == [
            End.RETURNED if helper.name == puzzle.bug.name else End.GAVE_UP
            for helper in puzzle.helpers
        ]


def test_a_race_with_no_winner_is_followed_by_the_next_suspects():
    problems = draw(20, repair_share=1, helpers=[4, 4])
    races = [forks(tree(problem, Threads(max_width=2))) for problem in problems]
    assert {tuple(len(race.joined()) for race in each) for each in races} == {(1,), (0, 1)}


@pytest.mark.parametrize(
    ("response", "found"),
    [
        ("```python\na\n```\nor\n```Py\nb\n```\nDone.", "b"),
        ("Here: ```python\r\na\r\n```", "a"),
        ("```python\na\n```\nIt prints\n```\n1\n```\n```bash\nls\n```", "a"),
        ("1. So\n   ```\n   if a:\n       b\n   ```", "if a:\n    b"),
        (fenced("'''\n```\n'''"), "'''\n```\n'''"),
        ("```python\na\n```\n```python\nb", None),
        ("def f(): pass", None),
        pytest.param("`" * 200_000 + "!", None, id="backticks"),
    ],
)
def test_the_answer_is_the_last_python_block(response, found):
    assert last_program(response) == found


@pytest.mark.parametrize("row", [MBPP, SANITIZED_MBPP, HUMAN_EVAL])
def test_a_public_layout_gives_a_correct_sequential_trace(row):
    problem = TASK.read(row)
    root = tree(problem, Threads())
    assert not forks(root)
    assert is_solved(TASK, root, Problem(problem.question, problem.answer))
    assert not TASK.is_correct(problem.question, problem)


def test_mbpp_shows_one_test():
    question = TASK.read(MBPP).question
    assert [test in question for test in MBPP["test_list"]] == [True, False]


def test_human_eval_keeps_its_own_helpers_for_its_tests():
    assert not TASK.is_correct(fenced("up = down = lambda x: x"), TASK.read(HUMAN_EVAL))


def test_a_row_with_no_solution_has_no_trace():
    for row in ({**MBPP, "code": None}, {**HUMAN_EVAL, "canonical_solution": ""}):
        assert TASK.trace(TASK.read(row), Random(0), Threads()) is None


def test_a_solution_in_prose_stays_as_it_is():
    solution = f"Use a lambda.\n{fenced('f = lambda: 1')}\nThat is all."
    assert TASK.trace(Problem("?", "assert f()", solution), Random(0), Threads()) == solution


def test_other_layouts_are_left_to_the_standard_reader():
    assert TASK.read({"question": "?", "answer": "assert f()", "text": "a trace"}) is None


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**MBPP, "test_list": "assert f()"}, "'test_list' must hold a list"),
        ({**MBPP, "test_list": []}, "'test_list' is empty"),
        ({**MBPP, "test_list": ["assert ("]}, "not valid Python"),
        ({**MBPP, "text": " "}, "'text' is missing or empty"),
        ({**MBPP, "code": 1}, "'code' must hold text"),
        ({**HUMAN_EVAL, "entry_point": "left"}, "no function named 'left'"),
        ({**HUMAN_EVAL, "test": "assert down(1) == 0"}, "must define check"),
    ],
)
def test_a_bad_value_is_refused(row, reason):
    with pytest.raises(UserError, match=reason):
        TASK.read(row)


def test_an_answer_that_is_no_test_is_refused_with_its_place():
    with pytest.raises(UserError, match=r"line 3: .* no assert"):
        TASK.is_correct("", Problem("6*7?", "42", source="sums.jsonl, line 3"))
