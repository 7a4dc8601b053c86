import re
from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.builtin.maths import Maths
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis.synthesize import synthesize, thin_sequential

FORKED = "<spawn><task>a<task>b</spawn><thread></thread><thread></thread>So 4"


def test_what_is_dropped_is_counted_by_reason():
    problems = [Problem("q", "4", text=text) for text in (FORKED, "So 4", "So 5", "")]
    made = thin_sequential(synthesize(Maths(), problems, 0.5, Threads(4), Random(0)), 0, Random(0))
    assert made.traces == problems[:1]
    assert str(made) == (
        "1 traces, 1 with a fork; dropped 1 with a wrong answer; "
        "dropped 1 with no worked solution; dropped 1 without a fork (keep_sequential)"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FORKED, "over 1 tasks"),
        ("<think>So 4", "never closed"),
        ("<think>a</think>b<think>c</think>So 4", "more than one think block"),
        ("<think>So 4</think>", "no reply follows"),
        ("<think><spawn><task>a</spawn><thread></think></thread>So 4", "ends inside a thread"),
    ],
)
def test_a_trace_that_cannot_be_used_is_named_and_left_out(caplog, text, cause):
    bad, good = Problem("q", "4", text=text, source="a.csv, line 3"), Problem("q", "4", text="4")
    made = synthesize(Maths(), [bad, good], 0.5, Threads(1), Random(0))
    assert made.traces == [good]
    assert made.dropped.total() == 1
    assert re.search(rf"a\.csv, line 3: dropped 1 .*{cause}", caplog.text)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("power", {}, "Did you mean 'powers'"),
        ("powers", {"modulo": 7}, "modulo.* takes modulus, terms"),
        ("absent.py:Task", {}, r"absent\.py"),
        ("no_such_module:Task", {}, "no_such_module"),
        ("json:Absent", {}, "has no class or function 'Absent'"),
        ("json:JSONDecoder", {}, "needs the methods"),
    ],
)
def test_a_bad_task_is_named(name, options, message):
    with pytest.raises(UserError, match=message):
        load_task(name, options)
