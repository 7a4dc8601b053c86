"""`bench` and `calibrate` work. How fast anything is, no test asks."""

import pytest

from forkwise.bench import memory, merge, subject
from forkwise.bench.names import ENTRIES
from forkwise.configs.load import load_config
from forkwise.engine.local import model_runner as reader
from forkwise.models import logprobs as scoring
from forkwise.models.cpu import library

TINY = ("--model", "tiny", "--repeats", 1)


@pytest.mark.slow
def test_every_entry_agrees_with_its_baseline_and_a_ratio_favours_the_better_side(
    forkwise, monkeypatch
):
    monkeypatch.setattr(memory, "LENGTHS", (200, 800))
    (results,) = forkwise("bench", "--json", *TINY).rows()
    assert list(results) == [name for name in ENTRIES if name != "peer"]
    for name, result in results.items():
        share = result["ours"] / result["baseline"]
        more_is_better = name in ("threads", "answer")
        assert result["ratio"] == pytest.approx(share if more_is_better else 1 / share)
    assert {"generate", "threads_2", "threads_8", "threads_16"} < set(results["threads"]["details"])
    assert results["memory"]["details"]["growth"] < 0.3  # dense logits would take 1.7 GiB


@pytest.mark.parametrize("name", ["threads", "answer", "rollout", "train", "step"])
def test_an_engine_with_wrong_positions_gets_no_figure(forkwise, monkeypatch, name):
    right = scoring.positions
    for module in (reader, scoring):  # late ones, or the check on loading would refuse the model
        monkeypatch.setattr(module, "positions", lambda runs: [min(p, 20) for p in right(runs)])
    monkeypatch.setattr(library, "native", None)  # or a decoder would not use these positions
    result = forkwise("bench", name, *TINY)
    assert (result.code, result.out) == (1, "")
    assert f"error: {name}: forkwise and its baseline differ" in result.err


def test_a_wrong_merge_gets_no_figure_and_earlier_entries_are_kept(forkwise, monkeypatch):
    right = merge.merge_matrix
    monkeypatch.setattr(merge, "merge_matrix", lambda deltas: right(deltas, [1, 2]))
    result = forkwise("bench", "answer", "merge", *TINY)
    assert result.code == 1
    assert "answer" in result.out
    assert "merge" not in result.out


@pytest.mark.slow
@pytest.mark.parametrize(("goal", "verdict"), [(1e-9, "met"), (9999, "missed")])
def test_a_ratio_is_shown_against_its_goal(forkwise, monkeypatch, goal, verdict):
    assert verdict not in forkwise("bench", "merge", *TINY).out  # no goal is set for this shape
    monkeypatch.setattr(subject, "GOAL_SHAPE", "tiny")
    monkeypatch.setitem(subject.GOALS, "merge", goal)
    assert verdict in forkwise("bench", "merge", "engine.dtype=float32", *TINY).out


def test_calibration_prints_settings_that_a_recipe_takes(forkwise, smoke):
    result = forkwise("calibrate", smoke / "model", "threads.max_width=2")
    assert result.code == 0
    keys = [setting.partition("=")[0] for setting in result.out.split()]
    assert keys == ["latency.workers", "latency.spawn_cost", "latency.prefill_cost"]
    assert load_config("smoke", result.out.split()).latency.workers in (1, 2, 4)
