"""Every task judges the reply alone, and a user's own code cannot give a verdict by accident."""

from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task
from forkwise.tasks.task import answer_of, judge_all
from tests.rewards.judges import rewards_of
from tests.rollouts import response

PROBLEM = Problem("Why?", "4")
TASK = """
import asyncio, sys
import forkwise, numpy

class Mine:
    def draw(self, rng): pass
    def trace(self, problem, rng, limits): return "4"
    def is_correct(self, response, problem): return problem.answer in response
"""
CALLS = {
    "draw": lambda task: task.draw(Random(0)),
    "trace": lambda task: task.trace(PROBLEM, Random(0), Threads()),
    "is_correct": lambda task: task.is_correct("4", PROBLEM),
    "final_answer": lambda task: answer_of(task, "4"),
    "read": lambda task: task.read({}),
}


def own_task(folder, change="pass"):
    (folder / "mine.py").write_text(f"{TASK}    {change}\n")
    return load_task(f"{folder / 'mine.py'}:Mine", {})


def own_reward(folder, source):
    (folder / "mine.py").write_text(f"import asyncio, sys, numpy\n{source}\n")
    return rewards_of(load_reward(f"{folder / 'mine.py'}:reward"), [PROBLEM] * 2)[0].reward


@pytest.mark.parametrize(
    ("name", "options", "problem", "right"),
    [
        ("math", {}, PROBLEM, r"\boxed{4}"),
        ("arithmetic", {}, PROBLEM, r"\boxed{4}"),
        ("powers", {}, PROBLEM, "so :4"),
        ("search", {}, Problem("Which?", "b"), "so b"),
        ("countdown", {}, Problem("Reach 23 using 30, 100 and 93.", "23"), r"\boxed{30-(100-93)}"),
        (
            "code",
            {"execute": True},
            Problem("Set x.", "assert x == 4"),
            "\n```python\nx = 4\n```\n",
        ),
        ("own", {}, PROBLEM, "4"),
    ],
)
def test_an_answer_in_the_thinking_earns_nothing(tmp_path, name, options, problem, right):
    task = own_task(tmp_path) if name == "own" else load_task(name, options)
    verdicts = {
        f"<think>Let me see.</think>{right}": True,
        f"<think>{right} </think> I give up.": False,
        f"{right} </think> I give up.": False,
        f"<think>{right}": False,
        f"<|channel|>analysis<|message|>{right}": False,
        f"<|channel|>final<|message|>{right}<|return|>": True,
    }
    assert {text: task.is_correct(text, problem) for text in verdicts} == verdicts
    judged = judge_all(task, [problem] * len(verdicts), [response(conclusion=t) for t in verdicts])
    assert {rollout.response.conclusion: rollout.correct for rollout in judged} == verdicts


def test_a_tasks_history_is_pairs_or_messages_and_nothing_else(tmp_path):
    def draw(turn):
        definition = f"def draw(self, rng): return forkwise.Problem('q', '4', history=[{turn!r}])"
        return own_task(tmp_path, definition).draw(Random(0))

    for turn in (["system", "Be brief."], {"role": "system", "content": "Be brief."}):
        assert draw(turn).history == (("system", "Be brief."),)
    for turn in ("hi", {"from": "system", "value": "Be brief."}):
        with pytest.raises(UserError, match="must be a pair"):
            draw(turn)


def test_a_vote_counts_the_reply():
    assert answer_of(load_task("math", {}), r"<think>\boxed{3}</think>It is 4.") == "4"


def test_a_lenient_checker_is_not_asked_about_unfinished_thinking(tmp_path):
    task = own_task(tmp_path, "def is_correct(self, response, problem): return True")
    assert not judge_all(task, [PROBLEM], [response(conclusion="<think>So")])[0].correct


@pytest.mark.parametrize(
    "verdict", ["(False, 'why')", "0.05", "float('nan')", "'False'", "None", "-1", "[False]"]
)
def test_what_is_no_verdict_is_refused(tmp_path, verdict):
    task = own_task(tmp_path, f"def is_correct(self, *_): return {verdict}")
    with pytest.raises(UserError, match=r"mine\.py:Mine.*is_correct.*True or False"):
        task.is_correct("4", PROBLEM)


@pytest.mark.parametrize(
    ("verdict", "correct"),
    [("numpy.isclose(1, 1)", True), ("numpy.isclose(1, 2)", False), ("1", True), ("0.0", False)],
)
def test_other_spellings_of_true_and_false(tmp_path, verdict, correct):
    task = own_task(tmp_path, f"def is_correct(self, *_): return {verdict}")
    assert task.is_correct("4", PROBLEM) is correct


@pytest.mark.parametrize("method", CALLS)
@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("async def {}(self, *_): return True", "async"),
        ("def {}(self, *_): return asyncio.sleep(0)", "async"),
        ("def {}(self, *_): sys.exit(0)", r"SystemExit: 0 .*mine\.py, line 9"),
        ("def {}(self, *_): return ('4', 'why')", "must return"),
        ("def {}(self, *_): yield True", "must return"),
    ],
)
def test_a_faulty_method_is_refused_by_name(tmp_path, method, definition, message):
    if method == "is_correct" and message == "async":  # it alone may be, but must give a verdict
        definition, message = definition.replace("True", "None"), "must return"
    with pytest.raises(UserError, match=rf"\b{method}\b.*{message}"):
        CALLS[method](own_task(tmp_path, definition.format(method)))


@pytest.mark.parametrize(
    ("change", "place"),
    [("sys.exit(0)", "import"), ("def __init__(self): sys.exit()", "constructor")],
)
def test_an_exit_while_a_task_loads_is_refused(tmp_path, change, place):
    with pytest.raises(UserError, match=f"its {place}: SystemExit"):
        own_task(tmp_path, change)


def test_ctrl_c_is_not_blamed_on_the_task(tmp_path):
    task = own_task(tmp_path, "def is_correct(self, *_): raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        task.is_correct("4", PROBLEM)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward(*_): sys.exit(0)", "SystemExit"),
        ("sys.exit(0)", "its import: SystemExit"),
        ("async def reward(*_): sys.exit(0)", "SystemExit"),
        ("def reward(*_): return {1: 1.0}", "names of its parts must be text"),
        ("def reward(*_): return {'a': 'b'}", "finite number, not 'b'"),
        ("def reward(completions): return [1.0]", "a list of 2 results"),
        ("def reward(*_): return '0.5'", "finite number, not '0.5'"),
        ("def reward(*_): return None", "finite number, not None"),
        ("def reward(*_): return numpy.float32('inf')", "finite number, not inf"),
    ],
)
def test_a_faulty_reward_is_refused_by_name(tmp_path, source, message):
    with pytest.raises(UserError, match=rf"mine\.py:reward.*{message}"):
        own_reward(tmp_path, source)


def test_a_reward_may_be_a_numpy_number(tmp_path):
    assert own_reward(tmp_path, "def reward(*_): return numpy.float32(0.5)") == 0.5
