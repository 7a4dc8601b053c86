"""The disk space of a run: shared weights, `run.keep_models`, the estimate and the check."""

import errno
import os
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
from transformers import AutoConfig

from forkwise.configs.load import load_config
from forkwise.launch.planner.disk import disk_bytes
from forkwise.launch.planner.sizes import sizes_of
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.models.shapes import SHAPES
from forkwise.storage import manifest
from forkwise.storage.ownership import Output
from tests.commands import call, read_stages, stop_at
from tests.launch.folders import ONE_MORE, RELEASED, command, contents, copy, flip, put, state

KEEP_ONE, WEIGHTS = "run.keep_models=1", "model.safetensors"
SUM = "merge.method=sum"  # which stores no moments, so that sizes are whole numbers of models
Usage = namedtuple("Usage", "total used free")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    whole = tmp_path_factory.mktemp("space") / "whole"
    assert call(*command(whole)) == 0
    return whole


@pytest.fixture
def done(originals, tmp_path):
    return copy(originals, tmp_path / "run")


def on_disk(folder):
    return {path.parts[-3] for path in folder.glob(f"stages/*/model/{WEIGHTS}")}


def weight_bytes(folder):
    """What the file system holds for weights: a file with several names counts once."""
    found = (path.stat() for path in folder.rglob("*") if path.suffix in (".safetensors", ".part"))
    return sum({stat.st_ino: stat.st_size for stat in found}.values())


def free_space(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Usage(2**40, 0, free))


def test_a_plain_merge_shares_its_stages_weights_and_the_final_model_does_not(originals):
    stage, merged = (originals / f"stages/{name}/model" for name in ("grpo", "grpo-merged"))
    assert (merged / WEIGHTS).samefile(stage / WEIGHTS)
    assert not (merged / "config.json").samefile(stage / "config.json")
    assert (originals / "model" / WEIGHTS).stat().st_nlink == 1
    models = weight_bytes(originals) - weight_bytes(originals / "stages/grpo/checkpoints")
    moments = weight_bytes(merged / "moments")  # of both merges, and of the final model
    assert models == 4 * (stage / WEIGHTS).stat().st_size + 3 * moments


def test_a_file_system_without_hard_links_gets_copies(originals, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert call(*command(tmp_path)) == 0
    assert (tmp_path / "stages/grpo-merged/model" / WEIGHTS).stat().st_nlink == 1
    assert contents(tmp_path / "model") == contents(originals / "model")


def test_linking_and_pruning_have_no_weights_hashed_again_and_hide_no_edit(tmp_path, monkeypatch):
    read, plain = [], manifest._read
    monkeypatch.setattr(manifest, "LARGE_BYTES", 100_000)
    monkeypatch.setattr(manifest, "_read", lambda path: read.append(path) or plain(path))
    assert call(*command(tmp_path, KEEP_ONE)) == 0
    manifest._remembered.cache_clear()  # as in the next command
    assert call(*command(tmp_path, KEEP_ONE)) == 0
    assert sum(path.name == WEIGHTS for path in read) == 3  # the initial model and the two stages
    folder = RunFolder(tmp_path)
    flip((model := folder.stage_model("grpo-merged")) / WEIGHTS)
    with folder.output(model).relinking():
        (tmp_path / "link").hardlink_to(model / WEIGHTS)
    assert folder.output(model).changed() == [model / WEIGHTS]


def test_a_pruned_run_resumes_ends_alike_reports_and_exports(originals, tmp_path, forkwise):
    given = command(tmp_path, KEEP_ONE, ONE_MORE)
    with pytest.MonkeyPatch.context() as patch:
        stop_at(patch, tmp_path, "more", 1)
        assert forkwise(*given).code == 75
    assert on_disk(tmp_path) == {"grpo-merged"}
    assert contents(tmp_path / "stages/grpo-merged/model") == contents(originals / "model")
    assert forkwise(*given).code == 0
    assert on_disk(tmp_path) == {"more-merged"}
    assert [stage.get("pruned") for stage in read_stages(tmp_path)] == [*[True] * 5, None]
    before = state(tmp_path)
    assert "is finished" in forkwise(*command(tmp_path, ONE_MORE)).err
    assert state(tmp_path) == before
    assert [forkwise(name, tmp_path).code for name in ("report", "export")] == [0, 0]


def test_a_finished_run_is_pruned_but_for_the_users_files(done, tmp_path, forkwise):
    mine = put(done, "stages/sft/model/notes.txt")
    linked = done / "stages/sft-merged/model"
    linked.symlink_to(shutil.move(linked, tmp_path / "kept"))
    assert forkwise(*command(done, "run.keep_models=2")).code == 0
    assert on_disk(done) == {"sft-merged", "grpo", "grpo-merged"}
    assert mine.items() <= contents(done).items()


def test_models_that_no_record_lists_are_never_pruned(tmp_path, forkwise):
    old = copy(RELEASED / "finished", tmp_path / "old")
    settings = [f"run.dir={old}", "wandb.mode=disabled", ONE_MORE, KEEP_ONE]
    assert forkwise("run", "smoke", *settings).code == 0
    assert on_disk(old) == on_disk(RELEASED / "finished") | {"more-merged"}


def test_a_kill_during_a_removal_is_no_damage(done, forkwise, monkeypatch):
    unlink = Output._unlink

    def killed(output, names):
        if output.path.name != "model":
            unlink(output, names)
        elif names := list(names):
            (output.path / names[0]).unlink()
            raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(Output, "_unlink", killed)
        assert "killed" in forkwise(*command(done, KEEP_ONE)).err
    assert forkwise(*command(done)).code == 0
    assert not (done / "stages/sft/model").exists()
    assert on_disk(done) == {"sft-merged", "grpo", "grpo-merged"}


@pytest.mark.slow
def test_a_method_keeps_its_history_until_the_last_merge(tmp_path, forkwise, monkeypatch):
    settings = ["merge.method=gcwm", ONE_MORE]
    assert forkwise(*command(tmp_path / "whole", *settings)).code == 0
    given = command(run := tmp_path / "pruned", *settings, KEEP_ONE)
    stop_at(monkeypatch, run, "more", 1)
    assert forkwise(*given).code == 75
    assert on_disk(run) == {"sft-merged", "grpo", "grpo-merged"}
    assert forkwise(*given).code == 0
    assert on_disk(run) == {"more-merged"}
    assert contents(run / "model") == contents(tmp_path / "whole/model")

    before = contents(run)
    result = forkwise(*given, "stages.last={kind: sft, steps: 1}")
    assert (result.code, "merge.method=gcwm reads" in result.err) == (2, True)
    assert f"model.name={run / 'stages/more-merged/model'}" in result.err
    assert contents(run) == before


@pytest.mark.parametrize(
    ("settings", "lost", "said"),
    [
        (["retention.prose.text=prose"], None, "scored on prose"),
        ([], "stages/sft/rollouts.jsonl", "rollouts.jsonl is missing"),
        ([KEEP_ONE, "wandb.mode=offline", "wandb.artifacts=true"], None, "wandb.artifacts"),
    ],
)
def test_work_that_needs_a_pruned_model_is_refused(done, forkwise, settings, lost, said):
    assert forkwise(*command(done, KEEP_ONE)).code == 0
    if lost:
        (done / lost).unlink()
    before = contents(done)
    result = forkwise(*command(done, *settings))
    assert (result.code, said in result.err) == (2, True)
    assert contents(done) == before


def test_a_model_is_scored_on_a_new_set_before_it_is_pruned(done, forkwise):
    assert forkwise(*command(done, KEEP_ONE, "retention.prose.text=prose")).code == 0
    assert on_disk(done) == {"grpo-merged"}
    assert all("prose" in stage["retention"] for stage in read_stages(done))


@pytest.mark.parametrize(
    "settings",
    [
        ["stages.grpo.steps=3"],
        ["stages.grpo.steps=3", "stages.grpo.optimizer=muon", "merge.step=0.5", KEEP_ONE],
        ["lora.rank=2", "merge.method=gcwm"],
        [
            "lora.rank=2",
            "merge={method: gcwm, step: auto, auto: {steps: [0.5, 1], problems: 2}}",
            "retention.prose.text=prose",
        ],
    ],
    ids=["default", "pruned", "lora", "search"],
)
def test_the_estimate_is_a_runs_measured_peak(originals, tmp_path, monkeypatch, settings):
    """Space is given back only by a removal, so the peak comes just before one, or at the end."""
    peaks, unlink = [], Path.unlink

    def measuring(path, **options):
        if path.suffix == ".safetensors":
            peaks.append(weight_bytes(tmp_path))
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", measuring)
    base = f"model.name={originals / 'model'}"
    given = command(tmp_path, "run.checkpoint_minutes=0", base, *settings)
    assert call(*given) == 0
    sizes = sizes_of(AutoConfig.from_pretrained(tmp_path / "initial"))
    estimate = disk_bytes(load_config("smoke", given[2:]), sizes, 4)
    assert estimate.pop("total") == sum(estimate.values())
    assert sum(estimate.values()) == pytest.approx(max(*peaks, weight_bytes(tmp_path)), rel=0.05)


def test_the_estimate_counts_a_half_precision_base_and_vllms_weights():
    sizes = sizes_of(AutoConfig.for_model(**SHAPES["qwen3-8b"]))
    server = "vllm={mode: server, url: 'http://127.0.0.1:8000', weights: folder}"
    config = load_config("smoke", ["model.name=Qwen/Qwen3-8B", server])
    per_weight = {k: v / sizes.elements() for k, v in disk_bytes(config, sizes, 2).items() if v}
    assert per_weight == {
        "initial": 2,
        "stages": 8,
        "moments": pytest.approx(36 * 6 * 4096 * 4097 / 2 * 4 / sizes.elements(), rel=0.01),
        "checkpoints": 24,
        "vllm_weights": 2,
        "total": pytest.approx(36.9, abs=0.05),
    }


def test_a_run_that_cannot_fit_is_refused_and_a_resume_counts_the_rest(
    originals, tmp_path, forkwise, monkeypatch
):
    model = (originals / "model" / WEIGHTS).stat().st_size
    free_space(monkeypatch, 6.5 * model)  # it needs the initial model, and two checkpoints of three
    for flags in ([], ["--slurm"]):
        result = forkwise(*command(tmp_path, SUM, *flags))
        assert result.code == 2
        assert f"{6.5 * model / 2**20:.2f} MiB free" in result.err
        assert "for checkpoints" in result.err
    assert not (tmp_path / "initial").exists()

    free_space(monkeypatch, 7 * model)
    stop_at(monkeypatch, tmp_path, "sft", 1)
    assert forkwise(*command(tmp_path, SUM)).code == 75
    free_space(monkeypatch, 2.5 * model)
    assert forkwise(*command(tmp_path, SUM)).code == 2
    free_space(monkeypatch, 3 * model)
    assert forkwise(*command(tmp_path, SUM)).code == 0


def test_checkpoints_on_another_disk_count_there(originals, tmp_path, forkwise, monkeypatch):
    model, stat = (originals / "model" / WEIGHTS).stat().st_size, Path.stat
    (checkpoints := tmp_path / "run/stages/sft/checkpoints").parent.mkdir(parents=True)
    (tmp_path / "run/.forkwise").mkdir()
    (tmp_path / "other").mkdir()
    checkpoints.symlink_to(tmp_path / "other")

    def mounted(path, **options):
        found = stat(path, **options)
        return os.stat_result([*found[:2], -1, *found[3:]]) if path == checkpoints else found

    monkeypatch.setattr(Path, "stat", mounted)
    for there, code in ((5, 2), (6, 0)):
        monkeypatch.setattr(
            shutil,
            "disk_usage",
            lambda path, there=there: Usage(1, 0, model * (there if path == checkpoints else 7)),
        )
        result = forkwise(*command(tmp_path / "run", SUM))
        assert (result.code, f"disk of {checkpoints}" in result.err) == (code, bool(code))
