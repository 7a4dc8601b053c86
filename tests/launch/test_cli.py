import json
import re
import shutil
import subprocess
import sys
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import forkwise as package
from tests.launch.conftest import read_rows, read_stages

RUN_AND_LIST_HEAVY_IMPORTS = """
import atexit, sys
from forkwise.launch.cli import main
atexit.register(lambda: print(sorted({"torch", "transformers", "trl", "wandb"} & set(sys.modules))))
main()
"""


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("run smok", "Did you mean 'smoke'?"),
        ("run smoke stages.sft.stepz=3", "stages.sft.stepz"),
        ("run smoke stages.sft.learning_rate=fast", "fast"),
        ("run smoke model.name=./absent", "./absent"),
        ("run smoke run.dir=bad.jsonl/run", "bad.jsonl/run"),
        ("run smollm2", "task.train"),
        ("run smollm2 task.train=absent.jsonl", "absent.jsonl"),
        ("run smollm2 task.train=bad.jsonl", "bad.jsonl, line 2"),
        ("synth smoke task.options.modulo=3", "modulo"),
        ("inspect bad.jsonl", "bad.jsonl, line 2"),
        ("inspect trace.jsonl", "trace.jsonl, line 1: bad trace"),
        ("generate ./absent question", "./absent"),
        ("generate . question", "no config.json"),
        ("eval some/model bad.jsonl", "bad.jsonl, line 2"),
        ("eval some/model power", "Did you mean 'powers'?"),
        ("merge . absent --out new", "absent"),
        ("merge . . --out new --method mean", "mean"),
    ],
)
def test_a_mistake_is_named_before_torch_is_imported(tmp_path, command, named):
    (tmp_path / "bad.jsonl").write_text('{"question": "q", "answer": 1}\n{"question": "q"}\n')
    (tmp_path / "trace.jsonl").write_text('{"question": "q", "answer": 1, "text": "<spawn>"}\n')
    arguments = [sys.executable, "-c", RUN_AND_LIST_HEAVY_IMPORTS, *command.split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "[]\n")
    assert named in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "runs").exists()


def test_synth_writes_the_traces_that_run_trains_on_and_inspect_reads_them(
    smoke, tmp_path, forkwise
):
    path = tmp_path / "traces" / "sft.jsonl"
    assert forkwise("synth", "smoke", f"run.dir={tmp_path}").out == f"{path}\n"
    assert path.read_text() == (smoke / "traces" / "sft.jsonl").read_text()

    rows = forkwise("inspect", path, "--json", "--task", "powers").rows()
    assert len(rows) == 120 * 8
    assert all(row["correct"] and sum(row["widths"]) == row["text"].count("<task>") for row in rows)


def test_eval_repeats_the_runs_figures_with_the_models_own_task_settings(smoke, tmp_path, forkwise):
    saved = tmp_path / "rollouts.jsonl"
    command = ["eval", smoke / "model", "powers", "--json", "--limit", 16, "--rollouts", saved]
    (result,) = forkwise(*command).rows()
    assert result == read_stages(smoke)[-1]["eval"]

    rows = read_rows(saved)
    assert result["critical_path"] == fmean(row["critical_path"] for row in rows)
    assert {e for row in rows for e in re.findall(r"\^(\d+)", row["question"])} == {"1", "2", "3"}
    assert forkwise("eval", smoke / "model", saved, "--json").rows() == [result]
    assert forkwise(*command, "--seed", 1).rows() != [result]


def test_generate_gives_alone_what_eval_gave_in_a_batch(smoke, forkwise):
    stored = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")[5]
    (row,) = forkwise("generate", smoke / "model", stored["question"], "--json").rows()
    assert row.keys() >= {"question", "text", "critical_path", "total_tokens", "widths"}
    assert row.items() <= stored.items()
    assert forkwise("generate", smoke / "model", stored["question"]).out == stored["text"] + "\n"
    assert package.Reasoner(smoke / "model").generate(stored["question"]).text == stored["text"]


def test_a_model_folder_cannot_choose_code_to_import(smoke, tmp_path, forkwise):
    model = shutil.copytree(smoke / "model", tmp_path / "model")
    (tmp_path / "task.py").write_text("raise RuntimeError('imported')")
    settings = json.loads((model / "forkwise.json").read_text())
    settings["tasks"] = {f"{tmp_path / 'task.py'}:Task": {}}
    (model / "forkwise.json").write_text(json.dumps(settings))
    problems = smoke / "stages/sft/rollouts.jsonl"
    assert forkwise("eval", model, problems, "--json", "--limit", 2).rows()[0]["problems"] == 2


def test_merge_applies_a_share_of_a_stage(smoke, tmp_path, forkwise):
    base, stage, out = smoke / "initial", smoke / "stages/sft/model", tmp_path / "out"
    assert forkwise("merge", base, stage, "--out", out, "--step", 0.5).code == 0
    before, after, merged = (
        load_file(folder / "model.safetensors") for folder in (base, stage, out)
    )
    torch.testing.assert_close(merged, {name: (before[name] + after[name]) / 2 for name in before})


def test_the_public_names_resolve():
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
