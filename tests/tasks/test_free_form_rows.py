"""Chats whose replies are no worked solutions."""

import json
from random import Random

import pytest

from forkwise.configs.schema import TaskConfig, Threads
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.tasks.builtin.maths import Maths
from forkwise.tasks.splits import ProblemSource, Split, split_of
from forkwise.tasks.synthesis.synthesize import synthesize
from forkwise.tasks.synthesis.teacher.pieces import Piece
from forkwise.tasks.synthesis.teacher.prompts import rewriting_request

POEM = "The rain is on the roof tonight, and all is still."


def chats(folder, replies):
    rows = (
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": reply}]}
        for q, reply in replies.items()
    )
    (path := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize("reply", ["positive", "B", "Hund", "14"])
def test_a_reply_of_one_word_is_trained_on(tmp_path, reply):
    problems = read_problems(chats(tmp_path, {"Well?": reply}))
    (trace,) = synthesize(Maths(), problems, 0.5, Threads(), Random(0)).traces
    assert (trace.text, trace.answer) == (reply, reply)


def test_a_row_with_a_faulty_trace_and_no_gold_is_not_judged(tmp_path):
    (problem,) = read_problems(chats(tmp_path, {"A poem?": f"<Parallel><Path>{POEM}"}))
    assert problem.fault
    assert not problem.has_gold()


def test_a_stray_gold_gives_a_free_form_file_no_accuracy(tmp_path):
    questions = [f"Poem {n}?" for n in range(120)]
    stray = next(q for q in questions if split_of(Problem(q, "")) is Split.TEST)
    path = chats(tmp_path, dict.fromkeys(questions, POEM) | {stray: "Yes"})
    tested = ProblemSource(Maths(), TaskConfig("math", train=path)).test(100, seed=0)
    assert len(tested) > 1
    assert not any(problem.has_gold() for problem in tested)


def test_the_teacher_is_shown_the_earlier_turns():
    history = (("system", "Pens cost 4."), ("user", "Two pens?"), ("assistant", "That is 8."))
    problem = Problem("Double it.", "16", text="It is 16.", history=history)
    _, (_, assignment) = rewriting_request(problem, Piece.whole(problem.text), "").turns
    assert all(text in assignment for _, text in history)
