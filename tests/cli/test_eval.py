"""`eval` with samples and baselines, `inspect` with a model, and `generate` in a terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.commands import read_rows, read_stages


def test_baselines_equal_the_same_models_evaluated_alone(smoke, forkwise):
    other = str(smoke / "stages/sft/model")
    names = ["sequential", "width=2", "vote=3", other]
    command = ["eval", smoke / "model", "powers", "--limit", 16]
    asked = [word for name in names for word in ("--baseline", name)]
    (ours,) = forkwise(*command, *asked, "--json").rows()
    sequential, fixed, voted, earlier = (ours["baselines"][name] for name in names)
    (alone,) = forkwise(*command, "threads.max_depth=0", "--json").rows()
    assert sequential["by_difficulty"] == alone["by_difficulty"]
    assert earlier["by_difficulty"] == read_stages(smoke)[0]["eval"]["by_difficulty"]
    assert (sequential["spawn_rate"], fixed["mean_width"], voted["problems"]) == (0, 2, 16)
    assert voted["total_tokens"] > 1.5 * voted["critical_path"]
    gain = sequential["comparison"]
    assert gain["speed_up"]["value"] == pytest.approx(
        alone["critical_path"] / ours["critical_path"]
    )
    assert gain["speed_up"]["value"] == pytest.approx(
        gain["shortening"]["value"] * gain["parallelism"]["value"]
    )
    assert [budget for budget, _ in voted["budgets"]] == [budget for budget, _ in ours["budgets"]]
    assert "by parallelism" in forkwise(*command, *asked[:2]).out


def test_a_fixed_width_holds_where_the_model_would_take_fewer(smoke, tmp_path, forkwise):
    (file := tmp_path / "a.csv").write_text("Ask,Gold\nSum A 2^2 B 3^2 mod 11,2\n")
    command = ["eval", smoke / "model", file, "task.columns.question=Ask", "--baseline", "width=3"]
    (ours,) = forkwise(*command, "--json").rows()
    assert (ours["mean_width"], ours["baselines"]["width=3"]["mean_width"]) == (2, 3)


def test_a_comparison_of_answers_that_were_cut_short_is_flagged(smoke, forkwise):
    command = ["eval", smoke / "model", "powers", "--limit", 4, "--baseline", "sequential"]
    assert (
        "sequential: 100% of the answers did not" in forkwise(*command, "threads.max_tokens=2").err
    )


def test_samples_give_pass_at_k(smoke, tmp_path, forkwise):
    saved = tmp_path / "rollouts.jsonl"
    command = ["eval", smoke / "model", "powers", "--limit", 8, "--samples", 6, "--rollouts", saved]
    (result,) = forkwise(*command, "--json").rows()
    rows = read_rows(saved)
    solved = [any(row["correct"] for row in rows[at : at + 6]) for at in range(0, 48, 6)]
    assert (result["problems"], [*result["pass_at"]]) == (8, ["1", "2", "4", "6"])
    assert result["pass_at"]["1"] == pytest.approx(result["accuracy"])
    assert result["pass_at"]["6"] == sum(solved) / 8 > result["accuracy"]
    assert "pass@4" in forkwise(*command).out
    assert read_rows(saved) == rows


def test_inspect_shows_the_ids_that_were_sampled_and_names_long_rows(smoke, tmp_path, forkwise):
    rows = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")
    row = next(row for row in rows if row["widths"] and row["status"] == "complete")
    long = {"question": "? " * 200, "answer": 1}
    (file := tmp_path / "a.json").write_text(json.dumps([row, long]))
    result = forkwise("inspect", file, "--model", smoke / "model", "--json")
    first, second = result.rows()
    assert first["spans"][1]["ids"] == row["ids"][0]["sampled"]
    assert sum(len(span["ids"]) for span in first["spans"] if span["loss"]) == row["total_tokens"]
    assert (first["context"], first["fits"], second["fits"]) == (row["peak_context"], True, False)
    assert "a.json, row 2: too long for the model's context of 128" in result.err
    assert "<spawn>│<task>" in forkwise("inspect", file, "--model", smoke / "model").out


@pytest.mark.slow
def test_generate_draws_threads_in_a_terminal(smoke):
    row = next(r for r in read_rows(smoke / "stages/grpo-merged/rollouts.jsonl") if r["widths"])
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "forkwise", "generate", smoke / "model", row["question"]]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.DEVNULL, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal tells that its program has ended
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert any(
        "1 returned" in line and "2 returned" in line for line in shown.decode().splitlines()
    )
    assert shown.count(b"<spawn>") > 1  # it was drawn before the end too
