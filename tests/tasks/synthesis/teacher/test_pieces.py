import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.data.markup import Branch, spawn
from forkwise.data.tokenization import split_thinking
from forkwise.data.trace import forks
from forkwise.tasks.synthesis.synthesize import read_trace
from forkwise.tasks.synthesis.teacher.pieces import assemble, cut
from forkwise.tasks.synthesis.teacher.replies import Fault
from tests.tasks.synthesis.mock_teacher import (
    mark_two_lines,
    streamed,
)
from tests.tasks.synthesis.teacher.support import (
    PADS,
    PENS,
    RULES,
    SHOP,
    TOTAL,
)


def long_problem(paragraphs, form="<think>\n{}\n</think>\nIt is 22"):
    work = (f"Part {n}: {PENS.work}\n{PADS.work}\n{TOTAL}" for n in range(paragraphs))
    return replace(SHOP, text=form.format("\n\n".join(work)))


def plain_words(text):
    return re.sub(r"<spawn>.*?</spawn>|<return>.*?</thread>|<thread>", " ", text).split()


FRAGMENTS = ["a", "word ", ". ", "\n", "\n\n", " ", ":", "```", "$$", "\u3002", "- ", "x" * 150]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=30, max_size=200).map("".join), st.booleans())
def test_pieces_are_within_the_limit_and_hold_all_the_work_once(work, thinks):
    work = f"a{work * 3}"
    trace = f"<think>{work}</think>So 4" if thinks else work
    pieces = cut(trace, 200)
    for found in (
        pieces,
        [half for piece in cut(trace, 900) for half in piece.halves() or [piece]],
    ):
        assert "".join("".join(piece.text.split()) for piece in found) == "".join(work.split())
        assert assemble(trace, [(piece, piece.text) for piece in found]) == trace
    assert all(0 < len(piece.text) <= 200 for piece in pieces)


@pytest.mark.parametrize(
    "unit",
    [
        "First line. More of it.\nSecond line, and so on.\n\n",
        "So we have:\n\n$$x = 1$$\n\nThat holds.\n\n- one\n\n- two\n\n",
        "```\nx = 1\n\n\ny = 2\n\n\nz = 3\n```\n",
        "One line. With two sentences.\n",
        "A sentence of 3.5 words. ",
        "word ",
    ],
)
def test_a_piece_ends_at_the_best_border_that_there_is(unit):
    pieces = cut(unit * (4000 // len(unit)), 333)
    starts = (unit[:4], "That")
    assert all(piece.text.startswith(starts) for piece in pieces)
    assert all(piece.text.count("```") % 2 == 0 for piece in pieces)
    assert min(len(piece.text) for piece in pieces) > 100


def test_a_long_trace_is_rewritten_in_pieces_and_one_failure_costs_no_other(server, teaching):
    problem = long_problem(1500)  # over 100,000 characters

    def script(call):
        return "<spawn>" if "Part 700:" in call.solution else mark_two_lines(call)

    server.script = script
    result = teaching([problem])
    (trace,), count = result.synthesis().traces, len(server.calls)
    assert count == 15
    assert max(len(call.solution) for call in server.calls) <= 8000
    assert not any("think>" in call.body["messages"][1]["content"] for call in server.calls)
    assert next(result.summary()) == "forked 14 of 15 pieces; 1 with a malformed rewrite"
    assert len(forks(read_trace(trace, RULES))) == 14
    assert plain_words(trace.text) == problem.text.split()
    assert split_thinking(trace.text)[1] == "\nIt is 22"


@pytest.mark.parametrize("markers", [True, False])
def test_the_text_around_a_piece_is_shown_and_never_repeated(server, run, markers):
    def script(call):
        before, after = call.section("text before"), call.section("text after")
        if markers:
            return call.body["messages"][1]["content"].replace(call.solution, mark_two_lines(call))
        return f"{before}\n{mark_two_lines(call)}\n{after}"

    server.script = script
    problem = long_problem(12)
    (trace,) = run([problem], piece_chars=320).traces
    assert len(forks(read_trace(trace))) == len(server.calls) == 3
    assert plain_words(trace.text) == problem.text.split()
    middle = next(call for call in server.calls if call.solution.startswith("Part 4"))
    assert middle.section("text before").endswith(TOTAL)
    assert middle.section("text after").startswith("Part 8")


def test_a_fork_that_hides_the_answer_is_undone_and_the_others_stay(server, teaching):
    def script(call):
        if "Part 11:" not in call.solution:
            return mark_two_lines(call)
        return spawn([Branch("half", half, "22") for half in call.solution.split("\n", 1)])

    server.script = script
    problem = long_problem(12, "{}")
    result = teaching([problem], piece_chars=320)
    assert next(result.summary()) == "forked 2 of 3 pieces; 1 with a wrong answer after rewriting"
    assert result.synthesis().traces[0].text.endswith(problem.text[-300:])


def test_a_piece_that_stays_cut_off_is_halved_and_not_paid_for_again(server, run):
    def script(call):
        return streamed("Part", "length") if len(call.solution) > 500 else mark_two_lines(call)

    server.script = script
    problem = long_problem(20, "{}")
    result = run([problem])
    assert len(forks(read_trace(result.traces[0]))) == 4
    assert plain_words(result.traces[0].text) == problem.text.split()
    server.calls.clear()
    assert (run([problem]), server.calls) == (result, [])


def test_a_teacher_that_never_stops_is_asked_a_bounded_number_of_times(server, run):
    server.script = lambda call: streamed("Part", "length")
    assert run([long_problem(100)]).dropped == {Fault.CUT_OFF: 1}
    assert len(server.calls) == 2 * (1 + 2 + 4)
