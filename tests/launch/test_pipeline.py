import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forkwise.configs.load import load_config
from forkwise.models.init import new_tokenizer
from tests.commands import read_rows, read_stages
from tests.launch.wandb_logs import wandb_runs
from tests.support import plain_model

SHORT = ["stages.sft.steps=2", "stages.grpo.steps=1", "eval.problems=2", "wandb.mode=disabled"]


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_the_summary_lists_every_stage_with_its_model_and_evaluation(smoke):
    stages = read_stages(smoke)
    assert [stage["kind"] for stage in stages] == ["sft", "merge", "grpo", "merge"]
    for stage in stages:
        model = AutoModelForCausalLM.from_pretrained(smoke / stage["model"])
        assert stage["eval"].keys() >= {"accuracy", "critical_path", "total_tokens", "spawn_rate"}
    size = model.num_parameters()
    held = {"ranks": 1, "parameters_held": size, "optimizer_held": 2 * size}
    assert stages[0]["sharding"] == stages[2]["sharding"] == held


def test_the_final_model_is_the_last_merge_and_loads_in_plain_transformers(smoke):
    torch.testing.assert_close(
        weights(smoke / "model"), weights(smoke / "stages/grpo-merged/model")
    )
    tokenizer = AutoTokenizer.from_pretrained(smoke / "model")
    model = AutoModelForCausalLM.from_pretrained(smoke / "model")
    row = next(r for r in read_rows(smoke / "stages/grpo-merged/rollouts.jsonl") if r["widths"])
    chat = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    block = row["ids"][0]["sampled"]
    assert model.generate(**prompt, max_new_tokens=len(block))[0, -len(block) :].tolist() == block


def test_the_stored_config_is_a_recipe_for_the_same_run(smoke):
    stored = load_config(str(smoke / "config.yaml"))
    assert asdict(stored) == asdict(load_config("smoke", [f"run.dir={smoke}"]))


def test_metrics_reach_the_file(smoke):
    rows = read_rows(smoke / "metrics.jsonl")
    steps = [("sft", n) for n in range(1, 121)] + [("grpo", n) for n in (1, 2, 3)]
    assert [(row["stage"], row["step"]) for row in rows] == steps
    assert rows[119]["loss"] < rows[0]["loss"] / 3
    assert max(row["logprob_gap"] for row in rows[120:]) < 1e-4


def test_an_alarm_reaches_the_log_the_metrics_and_wandb(tmp_path, forkwise):
    settings = [*SHORT, "wandb.mode=offline", "threads.max_tokens=1"]
    result = forkwise("run", "smoke", f"run.dir={tmp_path}", *settings)
    assert re.search(r"warning: grpo, step 1: \d+% of the rollouts are cut off", result.err)
    assert read_rows(tmp_path / "metrics.jsonl")[-1]["alarm/truncated"] == 1
    alarms = read_stages(tmp_path)[2]["alarms"]
    assert {"never_spawns", "truncated"} <= set(alarms)
    titles = [r.alert.title for r in wandb_runs(tmp_path)["grpo"].records if r.HasField("alert")]
    assert titles == [f"{name} in grpo" for name in alarms]


def test_an_interrupted_run_goes_on_to_the_same_end(smoke, tmp_path, forkwise):
    folder = shutil.copytree(smoke, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    summary = {"format_version": 1, "stages": read_stages(smoke)[:2]}
    summary["stages"][1]["eval"] = None
    (folder / "summary.json").write_text(json.dumps(summary))
    for later in ("stages/grpo", "stages/grpo-merged", "model"):
        shutil.rmtree(folder / later)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "grpo", "st')
    untouched = (folder / "stages/sft/model/model.safetensors").stat().st_mtime_ns

    result = forkwise("run", "smoke", f"run.dir={folder}", "wandb.mode=disabled")

    assert result.code == 0
    assert "grpo-merged" in result.out
    assert [s["eval"] for s in read_stages(folder)] == [s["eval"] for s in read_stages(smoke)]
    assert (folder / "stages/sft/model/model.safetensors").stat().st_mtime_ns == untouched
    before, after = (
        [row["loss"] for row in read_rows(f / "metrics.jsonl")] for f in (smoke, folder)
    )
    assert after == pytest.approx(before, abs=1e-6)
    torch.testing.assert_close(weights(folder / "model"), weights(smoke / "model"))


def test_a_finished_run_refuses_other_settings(smoke, forkwise):
    result = forkwise("run", "smoke", f"run.dir={smoke}", "seed=1", "stages.grpo.kl=0")
    assert result.code == 2
    assert "other settings: seed, stages.grpo.kl" in result.err


@pytest.mark.slow
def test_a_run_takes_new_stages_and_refuses_changed_problems(smoke, tmp_path, forkwise):
    train = shutil.copy(smoke / "traces" / "sft.jsonl", tmp_path / "train.jsonl")
    command = ["run", "smoke", f"run.dir={tmp_path / 'run'}", f"task.train={train}", *SHORT]
    assert forkwise(*command).code == 0
    command += ["stages.sft.micro_tokens=400", "stages.more={kind: sft, steps: 1}"]
    assert forkwise(*command).code == 0
    assert read_stages(tmp_path / "run")[-1]["name"] == "more-merged"

    traces = tmp_path / "run" / "traces" / "sft.jsonl"
    before = traces.read_text()
    train.write_text(before.partition("\n")[2])
    assert "the problems of sft" in forkwise(*command).err
    assert "is inside run.dir" in forkwise(*command, f"task.train={traces}").err
    assert traces.read_text() == before


def test_a_folder_in_use_or_of_other_files_is_refused(tmp_path, forkwise):
    with FileLock(tmp_path / ".lock"):
        assert "another run is using" in forkwise("run", "smoke", f"run.dir={tmp_path}").err
    (tmp_path / "config.yaml").write_text("mine")
    assert "is not a run folder" in forkwise("run", "smoke", f"run.dir={tmp_path}").err
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_the_next_stage_starts_from_the_merged_model(tmp_path, forkwise):
    settings = ["stages.sft.merge_step=0.25", "stages.grpo.learning_rate=0"]
    assert forkwise("run", "smoke", f"run.dir={tmp_path}", *SHORT, *settings).code == 0
    name = "model.layers.0.mlp.up_proj.weight"
    start, sft, grpo, final = (
        weights(tmp_path / folder)[name]
        for folder in ("initial", "stages/sft/model", "stages/grpo/model", "model")
    )
    assert (sft - start).abs().max() > 1e-3
    torch.testing.assert_close(grpo, start + 0.25 * (sft - start))
    torch.testing.assert_close(final, grpo)


def test_the_example_task_and_reward_train_from_a_users_own_file(tmp_path, forkwise, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "own"))
    assert forkwise("run", "products.yaml", *SHORT).code == 0
    traces = read_rows(Path("runs/products/traces/sft.jsonl"))
    assert 0 < sum("<spawn>" in row["text"] for row in traces) < len(traces)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_users_reward_gets_each_response_and_the_built_in_reward(
    smoke, tmp_path, forkwise, ranks
):
    (tmp_path / "mine.py").write_text(
        "def reward(response, problem, default):\n"
        "    assert problem.answer in response.conclusion or not default\n"
        "    return response.total_tokens + 100 * default"
    )
    (recipe := tmp_path / "rl.yaml").write_text("stages: {rl: {kind: grpo, steps: 1}}")
    settings = [f"model.name={smoke / 'model'}", "task.options={terms: [2, 3], heavy: [2, 3]}"]
    settings += [f"reward.function={tmp_path / 'mine.py'}:reward", "reward.latency_weight=0"]
    settings += [f"launch.ranks={ranks}", "threads.max_tokens=48", *SHORT[2:]]
    assert forkwise("run", recipe, f"run.dir={tmp_path / 'run'}", *settings).code == 0
    (step,) = read_rows(tmp_path / "run/metrics.jsonl")
    assert step["accuracy"] > 0
    assert step["reward"] == pytest.approx(step["total_tokens"] + 100 * step["accuracy"])


def test_a_checkpoint_without_tags_goes_through_every_stage_on_files(tmp_path, forkwise):
    tokenizer = new_tokenizer([])
    tokenizer.save_pretrained(tmp_path / "gpt2")
    plain_model("gpt2", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "gpt2")
    solution = "<<1+{0}={1}>>{1}\n<<20*30=600>>600\nDone\n#### {1}"
    rows = [{"question": f"{n}?", "answer": solution.format(n, n + 1)} for n in range(40)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"model.name={tmp_path / 'gpt2'}", f"task.train={tmp_path / 'train.jsonl'}"]

    result = forkwise("run", "gsm8k", f"run.dir={tmp_path / 'run'}", *settings, *SHORT)

    assert result.code == 0, result.err
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    assert model.config.vocab_size == len(tokenizer) + 12
    assert read_stages(tmp_path / "run")[-1]["merge"]["matrices"] == 8 + 1  # and the head
