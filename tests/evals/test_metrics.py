from dataclasses import replace
from itertools import combinations
from random import Random
from statistics import fmean

import pytest

from forkwise.configs.schema import Latency
from forkwise.data.trace import Status
from forkwise.evals.baselines import vote
from forkwise.evals.bootstrap import compare, mean_interval
from forkwise.evals.metrics import by_difficulty, pass_at, summarize
from forkwise.tasks.builtin.countdown.task import Countdown
from forkwise.tasks.builtin.maths import Maths
from forkwise.tasks.builtin.search import Search
from tests.rollouts import rollout


@pytest.mark.parametrize("samples", [1, 2, 5, 8])
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(samples):
    rng = Random(samples)
    groups = [[rng.random() < n / 10 for _ in range(samples)] for n in range(11)]
    found = pass_at([rollout(correct=right) for group in groups for right in group], samples)
    assert {"1", str(samples)} <= found.keys()
    for k, share in found.items():
        assert share == pytest.approx(
            fmean(any(c) for g in groups for c in combinations(g, int(k)))
        )
    assert set(pass_at([rollout()] * 3 * samples, samples).values()) == {1}


def test_the_figures_of_a_known_set():
    rows = [
        rollout(str(n), n, correct=n % 2 == 0, difficulty=f"level {n // 10}") for n in range(1, 101)
    ]
    result = summarize(rows)
    names = "critical_path", "critical_path_median", "critical_path_p95", "peak_context"
    assert [result[name] for name in names] == [50.5, 50.5, 95, 100]
    assert result["budgets"] == [[10 * n, n / 20] for n in range(1, 11)]
    assert [*result["by_difficulty"]] == [f"level {n}" for n in range(11)]
    assert result["by_difficulty"]["level 1"]["critical_path"] == 14.5


def test_with_no_difficulty_or_a_scale_of_it_there_are_quarters():
    by_length = by_difficulty([rollout("q" * n) for n in range(1, 9)])
    assert [*by_length] == [f"up to {n} characters" for n in (2, 4, 6, 8)]
    by_value = by_difficulty([rollout(difficulty=str(n / 20)) for n in range(1, 21)] + [rollout()])
    assert len(by_value.pop("unknown")) == 1
    assert {label: len(rows) for label, rows in by_value.items()} == {
        f"up to {top}": 5 for top in (0.25, 0.5, 0.75, 1)
    }


def test_an_interval_is_the_textbooks_and_repeats_do_not_narrow_it():
    rows = [rollout(str(n), correct=n < 120) for n in range(400)]
    half = 1.96 * (0.3 * 0.7 / 400) ** 0.5
    assert mean_interval(rows, "correct") == pytest.approx([0.3 - half, 0.3 + half], abs=0.004)
    assert mean_interval(rows * 8, "correct") == pytest.approx(mean_interval(rows, "correct"))
    assert mean_interval(rows[:1] * 8, "correct") is None


def test_comparisons_are_paired_and_a_speed_up_is_shortening_times_parallelism():
    lengths = Random(0).choices(range(4, 4000, 4), k=50)
    theirs = [rollout(str(n), length, correct=n % 2) for n, length in enumerate(lengths)]
    ours = [
        rollout(str(n), length, correct=n % 2, critical_path=length / 4, total_tokens=length * 2)
        for n, length in enumerate(lengths)
    ]
    found = compare(ours, theirs[::-1])
    for name, value in {"accuracy": 0, "speed_up": 4, "shortening": 0.5, "parallelism": 8}.items():
        assert [found[name]["value"], *found[name]["interval"]] == pytest.approx([value] * 3)


def test_a_vote_takes_the_most_common_answer_and_waits_for_the_slowest():
    def sample(conclusion, path, **changes):
        return rollout("q", path, conclusion=conclusion, seconds=path, **changes)

    samples = [
        sample(r"\boxed{5}", 10, correct=False),
        *[sample(r"\boxed{5}", 5, correct=False, status=Status.TRUNCATED)] * 2,
        sample(r"so \boxed{ 7 }", 30),
        sample("The answer is 7.", 20),
    ]
    won = vote(samples, Maths(), Latency())
    assert won.correct
    assert (won.response.critical_path, won.response.total_tokens) == (30, 70)
    assert won.response.latency == 30
    assert vote(samples, Maths(), Latency(workers=1)).response.latency == 70
    walks = [sample("=9 so A", 1, correct=False), sample("=3 so B", 1), sample("=9 so B", 1)]
    assert vote(walks, Search(), Latency()).correct
    spellings = [
        sample(text, 1, correct=text != "3") for text in ("3", "3", "1,000", "1000", "1000.00")
    ]
    assert vote(spellings, Maths(), Latency()).correct
    picks = [sample(r"\boxed{A}", 1, correct=False)] * 2
    picks += [sample(text, 1) for text in (r"\boxed{C}", "C. 7", "Option C is right")]
    picks = [replace(p, problem=replace(p.problem, choices=("5", "6", "7"))) for p in picks]
    assert vote(picks, Maths(), Latency()).correct
    sums = [
        sample(text, 1, correct="*" in text) for text in ("3+4+2 = 14", "(3+4)*2 = 14", "2*(4+3)")
    ]
    assert vote(sums, Countdown(), Latency()).correct
