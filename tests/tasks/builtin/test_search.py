import re
from itertools import count
from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.data.trace import depth
from forkwise.errors import UserError
from forkwise.tasks.builtin.search import Search
from forkwise.tasks.synthesis.synthesize import read_trace
from tests.tasks.builtin.support import is_solved

TASK = Search()
PROBLEMS = [TASK.draw(Random(seed)) for seed in range(300)]


def ends(question):
    """Where each walk stops, by brute force."""
    goal = int(re.search(r"=(\d+)", question)[1])
    found = {}
    for label, start, stride in re.findall(r"(\w) @(\d+) \+(\d)", question):
        places = (place % 23 for place in count(int(start) + int(stride), int(stride)))
        found[label] = {goal: "goal", 0: "dead", 1: "door"}[
            next(place for place in places if place in (goal, 0, 1))
        ]
    return found


def test_one_walk_that_can_be_reached_ends_on_the_goal():
    for problem in PROBLEMS:
        end = ends(problem.question)
        doors = [x for x in end if end[x] == "door"]
        reached = [x for x in end if x.isupper() or "ABCD"["abcdefgh".index(x) // 2] in doors]
        assert [x for x in reached if end[x] == "goal"] == [problem.answer]
        if problem.answer.islower():
            assert len(doors) == 2
            assert list(end.values()).count("goal") > 1


@pytest.mark.parametrize(("width", "deepest"), [(1, 0), (2, 1), (2, 2), (4, 1), (4, 2)])
def test_traces_are_right_and_keep_to_the_limits(width, deepest):
    limits = Threads(width, max(deepest, 1))
    depths = set()
    for problem in PROBLEMS:
        text = TASK.trace(problem, Random(0), limits)
        root = read_trace(Problem("", "", text=text), limits)
        assert is_solved(TASK, root, problem)
        for before, stride, after in re.findall(r"=(\d+) \+(\d)(?= =(\d+))", text):
            assert (int(before) + int(stride)) % 23 == int(after)
        depths.add(depth(root))
    assert max(depths) == deepest


def test_only_the_last_word_counts():
    problem = Problem("", "b")
    assert [TASK.is_correct(r, problem) for r in (" so b", " so B", " b so a", "")] == [1, 0, 0, 0]


@pytest.mark.parametrize("options", [{"walks": [1, 3]}, {"walks": 3}, {"deep_share": "all"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Search(**options)
