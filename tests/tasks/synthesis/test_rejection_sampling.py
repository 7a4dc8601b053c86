from types import SimpleNamespace

from forkwise.data.problems import Problem
from forkwise.data.trace import Status
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.synthesis.rejection_sampling import latency_to_beat, reasons_to_drop
from forkwise.tasks.task import judge_all


def sample(latency, answer="4", status=Status.COMPLETE):
    return SimpleNamespace(latency=latency, conclusion=answer, status=status)


def reasons(samples, sequential):
    task, problem = Powers(), Problem("q", "4")
    first, *rest = judge_all(task, [problem] * (len(samples) + 1), [sequential, *samples])
    return reasons_to_drop(rest, latency_to_beat(first))


def test_a_sample_is_kept_when_it_is_correct_well_formed_and_no_slower():
    samples = [
        sample(10),
        sample(30),
        sample(41),
        sample(1, "5"),
        sample(1, status=Status.TOO_DEEP),
    ]
    assert reasons(samples, sample(40)) == [
        None,
        "slower than the mean of their problem's correct samples",
        "slower than the sequential answer",
        "with a wrong answer",
        "that did not complete (too_deep)",
    ]


def test_a_wrong_sequential_answer_sets_no_bar_and_equal_samples_are_all_kept():
    assert reasons([sample(0.7)] * 3, sample(0.1, "5")) == [None] * 3
