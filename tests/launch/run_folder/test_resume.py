"""Runs that are killed, paused or starved, against one that never was."""

import json
import multiprocessing
import shutil
import subprocess
import time
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from forkwise.launch.stages import samples, self_training
from forkwise.launch.tracking.tracker import Tracker
from tests.commands import call, read_rows, read_stages, stop_at

# Two passes over ten traces, with a rate that changes at every step.
SETTINGS = [
    "stages.sft={steps: 12, batch_size: 2, warmup_steps: 6, decay_share: 0.5, learning_rate: 1e-3}",
    "stages.grpo={steps: 4, learning_rate: 1e-3}",
    *("eval.problems=3", "wandb.mode=disabled", "run.checkpoint_minutes=0"),
]


@pytest.fixture(scope="module")
def command(smoke, tmp_path_factory):
    """With dropout, so that the random state matters."""
    folder = tmp_path_factory.mktemp("inputs")
    start = shutil.copytree(smoke / "model", folder / "start")
    config = json.loads((start / "config.json").read_text()) | {"attention_dropout": 0.1}
    (start / "config.json").write_text(json.dumps(config))
    lines = (smoke / "traces/sft.jsonl").read_text().splitlines()[:10]
    (folder / "train.jsonl").write_text("\n".join(lines))
    inputs = [f"model.name={start}", f"task.train={folder / 'train.jsonl'}"]
    return lambda run: ["run", "smoke", f"run.dir={run}", *inputs, *SETTINGS]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert call(*command(folder)) == 0
    return folder


def assert_same_run(folder, expected):
    def rows(run):
        return [row | {"step_time": 0} for row in read_rows(run / "metrics.jsonl")]

    assert rows(folder) == rows(expected)
    assert [s["eval"] for s in read_stages(folder)] == [s["eval"] for s in read_stages(expected)]
    weights = (load_file(run / "model/model.safetensors") for run in (folder, expected))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    litter = ("*.partial", "*.old", "sft/checkpoints", "stop", ".model.*")
    assert [path for pattern in litter for path in folder.rglob(pattern)] == []
    assert [path.name for path in folder.glob("stages/*/checkpoints/*")] == ["4"]


# What has just appeared when a kill comes, some random milliseconds later.
MOMENTS = [
    *(".lock", ".initial.*.partial", "metrics.jsonl", "stages/sft/checkpoints/*.partial"),
    *("stages/sft/checkpoints/[5-9]*", "stages/sft/*model*/config.json", "stages/sft-merged"),
    *("stages/grpo/checkpoints/*", "stages/grpo/checkpoints/[23]*", "stages/grpo-merged"),
]


@pytest.mark.slow
@pytest.mark.parametrize("kill", range(20))
def test_a_killed_run_ends_as_the_unbroken_one(command, unbroken, tmp_path, kill):
    process = multiprocessing.get_context("forkserver").Process(target=call, args=command(tmp_path))
    process.start()
    while not any(tmp_path.glob(MOMENTS[kill % len(MOMENTS)])):
        assert process.is_alive()
        time.sleep(0.001)
    time.sleep(Random(kill).uniform(0, 0.01 if kill < len(MOMENTS) else 0.1))
    process.kill()
    process.join()
    assert process.exitcode == -9

    assert call(*command(tmp_path)) == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(("stage", "step"), [("sft", 7), ("sft", 12), ("grpo", 2)])
def test_a_paused_run_goes_on_from_that_step(
    command, unbroken, tmp_path, forkwise, monkeypatch, stage, step
):
    stop_at(monkeypatch, tmp_path, stage, step)
    assert forkwise(*command(tmp_path), "run.checkpoint_minutes=60").code == 75
    before = (tmp_path / "metrics.jsonl").read_text()
    assert json.loads(before.splitlines()[-1])["step"] == step

    assert forkwise(*command(tmp_path)).code == 0  # a step that ran again would pause again
    assert (tmp_path / "metrics.jsonl").read_text().startswith(before)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["stages.sft.optimizer=muon", "lora.rank=2"])
def test_other_kinds_of_state_are_saved_too(command, tmp_path, forkwise, monkeypatch, setting):
    assert forkwise(*command(tmp_path / "whole"), setting).code == 0
    stop_at(monkeypatch, tmp_path / "paused", "sft", 7)
    assert [forkwise(*command(tmp_path / "paused"), setting).code for _ in range(2)] == [75, 0]
    assert_same_run(tmp_path / "paused", tmp_path / "whole")


def test_a_checkpoint_refuses_what_would_change_its_stage(command, tmp_path, forkwise, monkeypatch):
    stop_at(monkeypatch, tmp_path, "sft", 3)
    assert forkwise(*command(tmp_path)).code == 75
    checkpoints = tmp_path / "stages/sft/checkpoints"
    assert [path.name for path in checkpoints.iterdir()] == ["3"]

    refusal = forkwise(*command(tmp_path), "stages.sft.batch_size=3", "stages.grpo.steps=1").err
    assert f"stages.sft.batch_size. To start that stage again, delete {checkpoints}" in refusal
    assert (
        "other settings: seed, lora.rank"
        in forkwise(*command(tmp_path), "seed=1", "lora.rank=2").err
    )
    (checkpoints / "3/lm_head.weight.safetensors").write_bytes(b"cut")
    assert f"{checkpoints / '3'} is damaged" in forkwise(*command(tmp_path)).err


def test_a_diverging_run_stops_with_its_last_checkpoint_whole(command, tmp_path, forkwise):
    result = forkwise(*command(tmp_path), "stages.sft.learning_rate=1e30")
    assert result.code == 2
    assert "lower its learning_rate" in result.err
    (checkpoint,) = (tmp_path / "stages/sft/checkpoints").iterdir()
    tensors = [t for file in checkpoint.glob("*.safetensors") for t in load_file(file).values()]
    assert len(tensors) == 4 * 21
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.fixture
def disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "kept"), [(5, "4"), (12, "11")])  # in a save, and in the export
def test_a_full_disk_is_named_and_loses_nothing(
    command, unbroken, disk, forkwise, monkeypatch, step, kept
):
    log = Tracker.log_step

    def filling(tracker, *arguments, again):
        log(tracker, *arguments, again=again)
        if arguments[:2] == ("sft", step):
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 50_000))

    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "log_step", filling)
        result = forkwise(*command(disk / "run"))
    assert result.code == 2
    assert "error: the disk is full" in result.err
    assert [path.name for path in (disk / "run/stages/sft/checkpoints").iterdir()] == [kept]

    (disk / "ballast").unlink()
    assert forkwise(*command(disk / "run")).code == 0
    assert_same_run(disk / "run", unbroken)


@pytest.mark.slow
def test_self_training_pauses_while_it_samples_and_keeps_its_blocks(
    command, tmp_path, forkwise, monkeypatch
):
    own = "stages.sft={traces: self, samples: 20}"
    whole, paused = tmp_path / "whole", tmp_path / "paused"
    assert forkwise(*command(whole), own).code == 0
    blocks, sample = [], samples.sample_own_traces

    def stop_in_the_second(*arguments):
        blocks.append(arguments[-1])
        if blocks == [0, 1]:
            (paused / "stop").touch()
        return sample(*arguments)

    monkeypatch.setattr(self_training, "BLOCK", 3)
    monkeypatch.setattr(samples, "sample_own_traces", stop_in_the_second)
    assert [forkwise(*command(paused), own).code for _ in range(2)] == [75, 0]
    assert blocks[:4] == [0, 1, 1, 2]
    assert_same_run(paused, whole)
    assert read_stages(paused)[0]["traces"] == read_stages(whole)[0]["traces"]
    assert not [*paused.glob("cache/sft-*")]


@pytest.mark.slow
def test_the_token_budget_may_change_in_grpo_and_not_in_sft(
    command, tmp_path, forkwise, monkeypatch
):
    for stage, code in {"sft": 2, "grpo": 0}.items():
        with monkeypatch.context() as patch:
            stop_at(patch, tmp_path / stage, stage, 2)
            assert forkwise(*command(tmp_path / stage)).code == 75
        assert forkwise(*command(tmp_path / stage), "threads.max_total_tokens=500").code == code


@pytest.mark.slow
def test_self_training_goes_on_only_from_the_same_samples(command, tmp_path, forkwise, monkeypatch):
    own = "stages.sft={traces: self, samples: 20}"
    whole, paused = tmp_path / "whole", tmp_path / "paused"
    assert forkwise(*command(whole), own).code == 0
    stop_at(monkeypatch, paused, "sft", 3)
    assert forkwise(*command(paused), own).code == 75
    uncached = shutil.copytree(
        paused, tmp_path / "uncached", ignore=shutil.ignore_patterns("cache")
    )

    with monkeypatch.context() as patch:
        patch.setattr(samples, "sample_own_traces", None)
        assert forkwise(*command(paused), own).code == 0
    assert_same_run(paused, whole)
    assert read_stages(paused)[0]["traces"] == read_stages(whole)[0]["traces"]

    stored = (file := uncached / "traces/sft.jsonl").read_text()
    file.write_text(stored.partition("\n")[2])
    assert "samples are not those of the checkpoint" in forkwise(*command(uncached), own).err
    file.write_text(stored)
    assert forkwise(*command(uncached), own).code == 0


def test_weights_that_the_last_step_ruined_are_not_exported(command, tmp_path, forkwise):
    result = forkwise(
        *command(tmp_path), "stages.sft={steps: 1, warmup_steps: 0, learning_rate: 1e39}"
    )
    assert "stages.sft has diverged" in result.err
    assert not (tmp_path / "stages/sft/model").exists()
