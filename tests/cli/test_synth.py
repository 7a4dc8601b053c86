"""`synth` with a teacher, from a file of bare questions."""

import json

import pytest
import yaml

from forkwise.configs.load import load_config
from forkwise.launch.inputs.gather import gather_inputs
from tests.commands import read_rows
from tests.tasks.synthesis.mock_teacher import TeacherServer, mark_two_lines, streamed

WORK = "The pens cost 4.\nThe pads cost 5.\nNow add them."


def script(call):
    if not call.is_solving:
        return mark_two_lines(call)
    return streamed("It is \x1b[2J B" if "3?" in call.question else "\\boxed{A}", thinking=WORK)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    row = {"system": "Be brief.", "choices": ["nine", "ten"], "answer": "A"}
    rows = [json.dumps({"question": f"Cost {n}?", **row}) for n in range(9)]
    (tmp_path / "train.jsonl").write_text("\n".join(rows[1:]))
    (tmp_path / "test.jsonl").write_text(rows[0])
    with TeacherServer(script) as server:
        recipe = {
            "run": {"dir": "run"},
            "task": {"name": "math", "train": "train.jsonl", "test": "test.jsonl"},
            "teacher": {"url": server.url, "model": "any", "cache": "replies"},
            "stages": {"sft": {"kind": "sft", "traces": "teacher", "steps": 5, "batch_size": 2}},
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        yield server


def test_bare_questions_become_forked_thinking_that_a_resume_reads_back(server, forkwise, tmp_path):
    result = forkwise("synth", "recipe.yaml")
    assert result.code == 0, result.err
    assert "sft teacher: solved 7 of 8 problems" in result.err
    assert "sft teacher: 16 new replies took 1,600 prompt and 160 completion tokens" in result.err
    assert "sft: 7 traces, 7 with a fork; dropped 1 that the teacher got wrong" in result.err
    row = read_rows(traces := tmp_path / result.out.strip())[0]
    assert row["history"] == [{"role": "system", "content": "Be brief."}]
    assert row["question"].endswith("A. nine\nB. ten")
    assert row["text"].startswith("<think>\n<spawn>")
    assert row["text"].endswith("Now add them.\n</think>\n\\boxed{A}")
    made, read = (gather_inputs(load_config("recipe.yaml", []), b) for b in ({}, {"sft": traces}))
    assert made.digests == read.digests


def test_a_trial_shows_each_row_and_writes_only_the_cache(server, forkwise, tmp_path):
    result = forkwise("synth", "recipe.yaml", "--try", 2)
    assert (result.code, result.out.count("question: Cost")) == (0, 2)
    assert (
        "At this rate, all 8 rows take about 1,600 prompt and 160 completion tokens" in result.err
    )
    result = forkwise("synth", "recipe.yaml", "--try", 100)
    assert result.out.count("kept with a fork") == 7
    assert "line 3: dropped as a row that the teacher got wrong" in result.out
    assert "\x1b" not in result.out
    assert "It is \\x1b[2J B" in result.out
    assert not (tmp_path / "run").exists()
    assert "0 new replies" in forkwise("synth", "recipe.yaml").err
    assert len(server.calls) == 16


def test_a_trial_of_generated_problems_asks_what_the_stage_will(server, forkwise):
    server.script = lambda call: "NO_THREADS"
    command = ["synth", "recipe.yaml", "task={name: arithmetic, train: null, test: null}"]
    assert forkwise(*command, "--try", 4).code == 0
    result = forkwise(*command)
    assert ("4 cached replies" in result.err, len(server.calls)) == (True, 10)
    assert "no trace has a fork" in result.err


def test_a_trial_needs_a_teacher(forkwise, tmp_path):
    result = forkwise("synth", "smoke", f"run.dir={tmp_path}", "--try", 2)
    assert (result.code, "--try is for a teacher" in result.err) == (2, True)
