from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis.synthesize import synthesize
from tests.rewards.judges import rewards_of

TASK = """
from forkwise import Branch, Problem, spawn
from task_neighbour import ANSWER

class Mine:
    def draw(self, rng): return Problem("Why?", ANSWER)
    def trace(self, problem, rng, limits): return "4"
    def is_correct(self, response, problem): return response == problem.answer
"""


def synthesize_with(folder, change):
    (folder / "task_neighbour.py").write_text("ANSWER = '4'")
    (folder / "mine.py").write_text(f"{TASK}    {change}\n")
    task = load_task(f"{folder / 'mine.py'}:Mine", {})
    return synthesize(task, [task.draw(Random(0))], 0, Threads(4), Random(0))


def test_a_task_file_can_import_its_neighbour(tmp_path):
    assert [trace.text for trace in synthesize_with(tmp_path, "pass").traces] == ["4"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("undefined", r"its import: NameError.*mine\.py, line 9"),
        ("def __init__(self): 1 / 0", "its constructor: ZeroDivisionError"),
        ("def draw(self, rng): return 'Why?', '4'", "draw.*must return a Problem"),
        ("def draw(self, rng): return Problem('Why?', 4)", "draw.*are text"),
        ("def trace(self, problem): pass", "trace, on the problem 'Why.'.*2 positional"),
        ("def trace(self, *_): return ['4']", "text or None, not list"),
        ("def trace(self, *_): return '<task>'", "the problem 'Why.': bad trace"),
        ("def trace(self, *_): return spawn([Branch('', '', '')])", "asked for a sequential"),
        ("def is_correct(self, r, p): return r[9]", r"is_correct, on the response '4'.*line 9"),
    ],
)
def test_a_fault_in_it_is_a_short_message(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        synthesize_with(tmp_path, change)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", "has no class or function 'reward'"),
        ("def reward(response): pass", r"taking \(response, problem, default\)"),
        ("def reward(*_): return float('nan')", "must return a finite number"),
        ("def reward(*_): return 1 / 0", r"rewarding the problem 'Why.'.*mine\.py, line 1"),
    ],
)
def test_a_fault_in_a_reward_is_a_short_message(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        rewards_of(load_reward(f"{tmp_path / 'mine.py'}:reward"), [Problem("Why?", "4")] * 2)
