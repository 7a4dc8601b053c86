import asyncio
import json
from dataclasses import replace

import pytest

from forkwise.data.vocabulary import CHARACTERS
from forkwise.errors import UserError
from forkwise.tasks.plugins import guard_task
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis.synthesize import read_trace
from forkwise.tasks.synthesis.teacher.replies import Fault
from tests.tasks.synthesis.mock_teacher import (
    Response,
    streamed,
)
from tests.tasks.synthesis.teacher.support import (
    GOOD,
    SHOP,
    LastNumber,
    shops,
)

BARE = replace(SHOP, text="", source="row 0")
THOUGHT = f"<think>\n{GOOD}\n</think>\nIt is 22"


def solving(*replies):
    """A teacher whose attempts are these replies, and which then forks the solution."""
    return lambda call: replies[call.body.get("seed", 0)] if call.is_solving else GOOD


def test_the_teacher_gets_the_whole_conversation_and_never_the_gold(server, run):
    history = (("system", "Be brief."), ("user", "Two pens?"), ("assistant", "That is 8."))
    problem = replace(BARE, history=history, choices=("a", "b"), columns={"answer": "22"})
    server.script = solving("It is 21", SHOP.text)
    assert run([problem]).traces == [replace(problem, text=GOOD)]
    first, second, rewriting = server.calls
    assert [(m["role"], m["content"]) for m in first.body["messages"]] == [*problem.turns()]
    assert second.body == first.body | {"seed": 1}
    assert "22" not in json.dumps(first.body)
    assert rewriting.solution == SHOP.text


@pytest.mark.parametrize(
    "reply",
    [
        streamed("\n\nIt is 22", thinking=f"\n{SHOP.text}\n"),
        streamed("It is 22", thinking=SHOP.text, field="reasoning"),
        Response(
            json.dumps(
                {
                    "choices": [
                        {
                            "message": {
                                "content": "It is 22",
                                "reasoning": SHOP.text,
                                "reasoning_content": SHOP.text,
                            }
                        }
                    ]
                }
            )
        ),
        f"<think>{SHOP.text}</think>It is 22",
        f"{SHOP.text}\n</think>\n\nIt is 22",
        streamed(f"<think>{SHOP.text}</think>It is 22", thinking=SHOP.text),
    ],
)
def test_the_thinking_is_kept_and_forked(server, run, reply):
    server.script = solving(reply)
    assert [run([BARE]).traces[0].text for _ in range(2)] == [THOUGHT] * 2
    assert [call.is_solving or call.solution for call in server.calls] == [True, SHOP.text]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (streamed("It is 21", thinking=SHOP.text), Fault.UNSOLVED),
        (f"<think>{SHOP.text}", Fault.UNREADABLE),
        ("<think>a</think>b<think>c</think>22", Fault.UNREADABLE),
        ("\ud83d 22", Fault.UNREADABLE),
    ],
)
def test_a_solution_must_be_readable_and_right_after_its_thinking(server, run, reply, fault):
    server.script = solving(reply, reply)
    assert run([BARE]).dropped == {fault: 1}


def test_tags_in_a_solution_stay_text(server, run):
    server.script = lambda call: "<spawn> and <return> 22" if call.is_solving else "NO_THREADS"
    (trace,) = run([BARE]).traces
    assert CHARACTERS.decode(read_trace(trace).parts[0].ids[:-1]) == "<spawn> and <return> 22"


def test_attempts_go_on_until_one_is_right_and_none_is_paid_twice(server, teaching):
    def script(call):
        right = call.body.get("seed", 0) == int(call.question)
        return GOOD if not call.is_solving else SHOP.text if right else "It is 21"

    server.script = script
    problems = [replace(problem, text="") for problem in shops(4)]
    first = teaching(problems)
    assert next(first.summary()) == "solved 2 of 4 problems; 1 at attempt 1; 1 at attempt 2"
    assert first.synthesis().dropped == {Fault.UNSOLVED: 2}
    assert teaching(problems, attempts=3).synthesis().forked == 3
    solved = sorted(int(call.question) for call in server.calls if call.is_solving)
    assert solved == [0, 1, 1, 2, 2, 2, 3, 3, 3]


def test_a_failed_attempt_is_not_made_again_once_a_later_one_is_right(server, run):
    server.script = solving(streamed("Hm", "length"), SHOP.text)
    result = run([BARE])
    server.calls.clear()
    assert (run([BARE]), result.forked, server.calls) == (result, 1, [])


def test_a_greedy_teacher_gets_one_attempt(server, run):
    server.script = solving("It is 21", SHOP.text)
    assert run([BARE], temperature=0).dropped == {Fault.UNSOLVED: 1}


def test_a_correct_solution_whose_rewrite_fails_stays_sequential(server, teaching):
    server.script = lambda call: SHOP.text if call.is_solving else "<spawn>"
    result = teaching([BARE, SHOP])
    assert result.synthesis().traces == [replace(BARE, text=SHOP.text)]
    assert result.synthesis().dropped == {Fault.MALFORMED: 1}  # the one that came with a solution
    assert "kept 1 of its own solutions sequential; 1 with a malformed rewrite" in result.summary()


@pytest.mark.parametrize("row", [{"bare_reply": "22"}, {"solution": "22"}])
def test_an_answer_alone_is_no_solution(server, run, row):
    server.script = solving(SHOP.text)
    assert run([replace(BARE, **row)], load_task("math", {})).traces[0].text == GOOD


class Brittle(LastNumber):
    def is_correct(self, response, problem):
        if problem.question.startswith("bad"):
            raise KeyError(problem.question)
        return super().is_correct(response, problem)


@pytest.mark.parametrize("text", ["", SHOP.text], ids=["solved", "given"])
def test_a_checker_may_fail_on_a_row_but_not_on_most(server, run, caplog, monkeypatch, text):
    monkeypatch.setattr("forkwise.rewards.calls.PAUSES", (0, 0))
    server.script, task = solving(SHOP.text), guard_task("mine", Brittle())
    good, bad = (
        [replace(BARE, question=f"{k} {n}", text=text) for n in range(5)] for k in ("good", "bad")
    )
    result = run([bad[0], *good], task)
    assert (result.forked, result.dropped) == (5, {Fault.UNJUDGED: 1})
    assert "KeyError: 'bad 0'" in caplog.text
    with pytest.raises(UserError, match=r"KeyError.*failed on 4 of 4"):
        run(bad[1:], task)


@pytest.mark.parametrize("text", ["", SHOP.text], ids=["solved", "given"])
def test_a_checker_that_waits_judges_the_rows_side_by_side(server, run, text):
    class Waiting(LastNumber):
        now = most = 0

        async def is_correct(self, response, problem):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.1)
            self.now -= 1
            return True

    server.script = lambda call: SHOP.text if call.is_solving else "NO_THREADS"
    problems = [replace(problem, text=text) for problem in shops(8)]
    assert len(run(problems, guard_task("mine", task := Waiting())).traces) == 8
    assert task.most > 1


def test_a_task_that_may_not_judge_is_refused_before_anything_is_paid(server, run):
    with pytest.raises(UserError, match="execute=true"):
        run([BARE], load_task("code", {}))
    assert not server.calls
