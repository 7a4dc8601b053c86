from random import Random

from forkwise.configs.schema import Threads
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.tasks.builtin.maths import Maths
from forkwise.tasks.synthesis.synthesize import synthesize

PENS = "Pens cost 3*4=<<3*4=12>>12."
TAX = "With tax, 12+1=<<12+1=13>>13."
INK = "Ink costs 5*300=<<5*300=1500>>1,500."
SUM = "In all 13+1,500=<<13+1500=1513>>1,513."


def trace(*steps, max_width=4):
    return Maths().trace(Problem("?", "1513", "\n".join(steps)), Random(0), Threads(max_width))


def test_independent_chains_become_threads():
    assert trace(PENS, INK, TAX, SUM) == (
        "<spawn><task>3*4<task>5*300</spawn>"
        "<thread>Pens cost 3*4=12.\nWith tax, 12+1=13.<return>13</thread>"
        "<thread>Ink costs 5*300=1,500.<return>1500</thread>"
        "In all 13+1,500=1,513.\nThe answer is \\boxed{1513}."
    )


def test_a_thread_returns_every_result_that_is_used_later():
    assert "<return>12, 13</thread>" in trace(PENS, TAX, INK, "So <<12+13+1500=1525>>1525.")


def test_dependent_steps_stay_in_sequence():
    assert "<spawn>" not in trace(PENS, TAX, SUM)
    assert "<spawn>" not in trace(INK, "Half of 1,500 is <<2*375=750>>750.", SUM)
    assert "<spawn>" not in trace(PENS, INK, SUM, max_width=1)


def test_a_step_without_a_mark_stays_with_the_parent():
    assert trace("Let x be the cost.", PENS, INK, SUM).startswith("Let x be the cost.\n<spawn>")


def test_tags_in_a_solution_stay_text():
    assert trace("Use <spawn> here.").startswith("Use <\\spawn> here.")


def test_every_real_solution_gives_a_correct_trace(real_problems):
    problems = read_problems(real_problems / "gsm8k_train_first1500.jsonl")
    made = synthesize(Maths(), problems, 1, Threads(4), Random(0))
    assert len(made.traces) == 1500
    assert 300 < made.forked < 750
