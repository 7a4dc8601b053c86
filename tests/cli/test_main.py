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
from tests.commands import read_rows, read_stages

RUN_AND_LIST_HEAVY_IMPORTS = """
import atexit, sys
from forkwise.cli.main import main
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
        ("run gsm8k", "task.train"),
        ("run gsm8k task.train=absent.jsonl", "absent.jsonl"),
        ("run gsm8k task.train=bad.jsonl", "bad.jsonl, line 2"),
        ("synth smoke task.options.modulo=3", "modulo"),
        ("inspect bad.jsonl", "bad.jsonl, line 2"),
        ("inspect trace.jsonl", "trace.jsonl, line 1: bad trace"),
        ("generate ./absent question", "./absent"),
        ("generate . question", "no config.json"),
        ("eval some/model bad.jsonl", "bad.jsonl, line 2"),
        ("eval some/model power", "Did you mean 'powers'?"),
        ("eval some/model powers latency.worker=2", "Did you mean 'latency.workers'?"),
        ("generate some/model question threads.join=all", "threads.join"),
        ("run smoke threads.max_depth=9", "from 0 to 8"),
        ("run smoke stages.sft.traces=teacher", "teacher.url"),
        ("run smoke task.name=code task.options={}", "task.options.execute=true"),
        ("bench thread", "Did you mean 'threads'?"),
        ("bench --model ./absent", "./absent"),
        ("bench engine.dtype=half", "engine.dtype"),
        ("calibrate tiny threads.max_width=0", "threads.max_width"),
        ("eval some/model powers --baseline vote=1", "from 2 to 256"),
        ("eval some/model powers --baseline sequental", "Did you mean 'sequential'?"),
        ("eval some/model powers --baseline ./absent", "./absent"),
        ("generate some/model question --server localhost:8000", "http or https"),
        ("inspect bad.jsonl task.columns.answer=gold", "no column named gold"),
        ("run smoke reward.function=absent.py:reward", "absent.py"),
        ("run smoke export.repo=name", "owner/name"),
        ("run smoke vllm.mode=server vllm.url=http://me:key@127.0.0.1", "no user name"),
        ("report .", "not a run folder"),
        ("export . --license Mine", "apache-2.0"),
        ("serve ./absent", "./absent"),
        ("merge ./absent . --out new", "absent"),
        ("merge . . --out new --step inf", "--step must be a finite number"),
        ("merge . . --out new --method mean", "mean"),
    ],
)
def test_a_mistake_is_named_before_torch_is_imported(tmp_path, command, named):
    (tmp_path / "bad.jsonl").write_text('\n{"question": "q"}\n')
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
    assert 0 < result.pop("seconds") <= result.pop("total_seconds")
    assert result == read_stages(smoke)[-1]["eval"]

    rows = read_rows(saved)
    assert result["critical_path"] == fmean(row["critical_path"] for row in rows)
    assert {e for row in rows for e in re.findall(r"\^(\d+)", row["question"])} == {"1", "2", "3"}
    assert forkwise("eval", smoke / "model", saved, "--json").rows()[0].items() >= result.items()
    assert not forkwise(*command, "--seed", 1).rows()[0].items() >= result.items()


def test_generate_gives_alone_what_eval_gave_in_a_batch(smoke, forkwise):
    stored = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")[5]
    (row,) = forkwise("generate", smoke / "model", stored["question"], "--json").rows()
    assert row.keys() >= {"question", "text", "critical_path", "total_tokens", "widths"}
    assert row.items() <= stored.items()
    assert forkwise("generate", smoke / "model", stored["question"]).out == stored["text"] + "\n"
    assert package.Reasoner(smoke / "model").generate(stored["question"]).text == stored["text"]


def test_eval_takes_other_hardware_and_limits(smoke, forkwise):
    def result(*settings):
        return forkwise(
            "eval", smoke / "model", "powers", "--json", "--limit", 8, *settings
        ).rows()[0]

    free, one = result(), result("latency.workers=1")
    assert free["latency"] == free["critical_path"] < free["total_tokens"]
    assert one["latency"] == pytest.approx(one["total_tokens"])
    assert result("latency.spawn_cost=2")["latency"] > free["latency"]
    assert result("threads.max_depth=0")["spawn_rate"] == 0 < free["spawn_rate"]


def with_tasks(smoke, folder, tasks):
    model = shutil.copytree(smoke / "model", folder / "model")
    settings = json.loads((model / "forkwise.json").read_text())
    (model / "forkwise.json").write_text(json.dumps(settings | {"tasks": tasks}))
    return model


def test_a_file_is_judged_by_the_models_latest_task(smoke, tmp_path, forkwise):
    model = with_tasks(smoke, tmp_path, {"powers": {}, "math": {}})
    row = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")[0]
    gold = re.findall(r"\d+", row["text"])[-1] + ".00"  # equal as a number, and not as text
    (file := tmp_path / "a.jsonl").write_text(
        json.dumps({"question": row["question"], "answer": gold})
    )
    assert forkwise("eval", model, file, "--json").rows()[0]["accuracy"] == 1
    assert forkwise("eval", model, file, "--json", "--task", "powers").rows()[0]["accuracy"] == 0


def test_a_users_task_gets_its_stored_options_but_only_when_it_is_named(smoke, tmp_path, forkwise):
    model = with_tasks(smoke, tmp_path, {"mine.py:Powers": {"modulus": 5}})
    (tmp_path / "mine.py").write_text("from forkwise.tasks.builtin.powers import Powers")
    saved = tmp_path / "rollouts.jsonl"
    forkwise("eval", model, f"{tmp_path}/mine.py:Powers", "--limit", 1, "--rollouts", saved)
    assert read_rows(saved)[0]["question"].endswith("mod 5")

    result = forkwise("eval", model, saved)
    assert result.code == 2
    assert "--task" in result.err


def test_a_question_too_long_for_the_model_is_named_and_old_rollouts_stay(
    smoke, tmp_path, forkwise
):
    (file := tmp_path / "a.jsonl").write_text(json.dumps({"question": "? " * 200, "answer": 1}))
    (old := tmp_path / "old.jsonl").write_text("old")
    result = forkwise("eval", smoke / "model", file, "--rollouts", old)
    assert "a.jsonl, line 1: needs a context of" in result.err
    assert (result.code, old.read_text()) == (2, "old")


@pytest.mark.slow
def test_json_output_is_alone_on_standard_output(smoke):
    program = "from forkwise.cli.main import main; main()"
    command = [sys.executable, "-c", program, "generate", smoke / "model", "Sum A 2^2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["question"] == "Sum A 2^2"


def test_merge_applies_a_share_of_a_stage(smoke, tmp_path, forkwise):
    base, stage, out = smoke / "initial", smoke / "stages/sft/model", tmp_path / "out"
    assert forkwise("merge", base, stage, "--out", out, "--step", 0.5, "--method", "sum").code == 0
    before, after, merged = (
        load_file(folder / "model.safetensors") for folder in (base, stage, out)
    )
    torch.testing.assert_close(merged, {name: (before[name] + after[name]) / 2 for name in before})


def test_the_public_names_resolve():
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


def test_a_model_without_the_race_tags_still_spawns(smoke, tmp_path, forkwise):
    model = shutil.copytree(smoke / "model", tmp_path / "model")
    for file in model.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("race>", "other>"))
    ours, theirs = (
        forkwise("eval", m, "powers", "--json", "--limit", 8, "threads.max_depth=1").rows()
        for m in (model, smoke / "model")
    )
    assert ours[0]["by_difficulty"] == theirs[0]["by_difficulty"]
    assert ours[0]["spawn_rate"] > 0
