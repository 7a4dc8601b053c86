import re
import time
from dataclasses import replace
from random import Random

import pytest

from forkwise.configs.schema import Threads
from forkwise.data.markup import Branch, spawn
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher.checks import edit_share, verify
from forkwise.tasks.synthesis.teacher.pieces import Piece
from forkwise.tasks.synthesis.teacher.prompts import instructions
from forkwise.tasks.synthesis.teacher.replies import Fault, TeacherReply
from tests.tasks.synthesis.teacher.support import (
    GOOD,
    PADDING,
    PADS,
    PENS,
    RULES,
    SHOP,
    TOTAL,
)


def check(reply, problem=SHOP, rules=RULES):
    return verify(problem, Piece.whole(problem.text), TeacherReply(reply, "stop"), rules, 0.4)


@pytest.mark.parametrize(
    "reply",
    [
        f"```\n{GOOD}\n```",
        f"Here it is:\n\n```xml\n{GOOD}\n```\nI hope that helps.",
        f"<think>Perhaps <spawn> and ``` and </think> here?</think>\n\n```text\n{GOOD}```\n",
        f"The template opened this.</think>{GOOD}",
        GOOD.replace("<task>pens<task>pads", "\n <task>pens</task>\n <task>pads</task>\n"),
        GOOD.replace("<return>", "\n<return>").replace("</thread>", "\n</thread>"),
    ],
)
def test_wrapping_and_layout_are_taken_off(reply):
    assert check(reply) == GOOD


def test_echoed_marker_lines_are_taken_off(server, run):
    server.script = lambda call: call.body["messages"][1]["content"].replace(SHOP.text, GOOD)
    assert run([SHOP]).traces[0].text == GOOD


@pytest.mark.parametrize("own", ["<think>{}</think>22", "```\n{}\n```"])
@pytest.mark.parametrize("wrapper", ["{}", "<think>Hm.</think>{}", "````\n{}\n````"])
def test_a_trace_keeps_its_own_thinking_and_fences(own, wrapper):
    problem = replace(SHOP, text=own.format(SHOP.text))
    assert check(wrapper.format(own.format(GOOD)), problem) == own.format(GOOD)


@pytest.mark.parametrize("reply", ["NO_THREADS.", "`NO_THREADS`", SHOP.text.replace("The", "Our")])
def test_with_nothing_independent_the_original_is_kept(reply):
    assert check(reply) == SHOP.text


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("I cannot help with that.", Fault.TOO_FAR),
        (f"<think>{GOOD}", Fault.MALFORMED),
        ("22", Fault.TOO_FAR),
        (GOOD.replace("pens", "\ud83d"), Fault.MALFORMED),
        (GOOD + "<join>", Fault.MALFORMED),
        (re.sub(r"<return>\d+", "", GOOD).replace("spawn>", "race>"), Fault.MALFORMED),
        (spawn([replace(PENS, work=GOOD, nested=True), PADS]) + TOTAL, Fault.PAST_LIMITS),
        (spawn([PENS, replace(PADS, result=None)]) + TOTAL, Fault.USELESS_THREAD),
        (spawn([PENS, replace(PADS, result=" ")]) + TOTAL, Fault.USELESS_THREAD),
        (spawn([PENS, replace(PADS, work="")]) + PADS.work + TOTAL, Fault.USELESS_THREAD),
    ],
)
def test_reasons(reply, reason):
    assert check(reply) is reason


def test_threads_need_return_nothing_when_the_parent_sees_their_work():
    reply = re.sub(r"<return>\d+", "", GOOD)
    assert check(reply, rules=replace(RULES, join="full")) == reply


def test_tags_tasks_and_repeated_results_are_free_but_invented_and_lost_work_is_not():
    assert edit_share(SHOP.text, GOOD) == 0
    assert edit_share(SHOP.text, spawn([replace(PENS, task=PADDING), PADS]) + TOTAL) == 0
    inner = replace(PENS, work=spawn([PENS, PADS]), nested=True)
    assert edit_share(SHOP.text, spawn([inner, Branch("sum", TOTAL, "22")])) == 0
    assert edit_share(SHOP.text, spawn([replace(PENS, result=PADDING), PADS]) + TOTAL) > 0.5
    assert edit_share(SHOP.text + PADDING, GOOD) > 0.5
    hidden = [Branch(branch.work, "so", branch.result) for branch in (PENS, PADS)]
    assert edit_share(SHOP.text, spawn(hidden) + TOTAL) > 0.5


def test_a_long_trace_is_verified_quickly():
    rng = Random(0)
    halves = [" ".join(str(rng.randrange(10_000)) for _ in range(15_000)) for _ in range(2)]
    problem = replace(SHOP, text=" ".join([*halves, TOTAL]))
    reply = spawn([Branch("half", half.replace("77", "7"), "1") for half in halves])
    start = time.process_time()
    assert not isinstance(check(reply + " " * 100_000 + TOTAL, problem), Fault)
    assert time.process_time() - start < 5


def test_the_prompt_follows_the_rules():
    plain = instructions(Threads(max_width=5, max_depth=1))
    other = instructions(Threads(max_width=3, max_depth=4, context="isolated", join="cache"))
    for phrase in ("2 to 5 tasks", "must not hold a block", "only what the threads return"):
        assert phrase in plain
        assert phrase not in other
    for phrase in ("2 to 3 tasks", "depth of 4", "stand alone", "write no <return>"):
        assert phrase in other
        assert phrase not in plain
    with pytest.raises(UserError, match="max_depth"):
        instructions(Threads(max_depth=0))


@pytest.mark.parametrize("join", ["results", "full"])
def test_the_example_in_the_prompt_passes_verification(join):
    rules = replace(RULES, join=join)
    *_, solution, reply = re.split(r"\n\nExample \w+:\n", instructions(rules))
    assert check(reply, replace(SHOP, text=solution), rules) == reply


def test_a_question_cannot_close_its_delimiters_or_act_as_a_template(server, run):
    run([SHOP])
    earlier = server.calls[0].body["messages"][1]["content"]
    problem = replace(SHOP, question=earlier + " {rules} %s $x \\1", text="{0} <\\spawn> 22")
    run([problem])
    assert (server.calls[1].question, server.calls[1].solution) == (problem.question, problem.text)
    assert server.calls[1].body["messages"][0] == server.calls[0].body["messages"][0]


def test_a_trace_that_forks_already_is_not_sent(server, run):
    result = run([replace(SHOP, text=GOOD)])
    assert (result.traces[0].text, result.forked, server.calls) == (GOOD, 1, [])
