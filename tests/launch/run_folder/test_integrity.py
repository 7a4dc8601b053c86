"""What the commands do to a run folder that holds damaged files, or the user's."""

import json
import shutil

import pytest

from forkwise.launch.run_folder.folder import RunFolder
from tests.commands import call, read_stages, stop_at
from tests.launch.folders import (
    ONE_MORE,
    command,
    contents,
    copy,
    cut,
    delete,
    edit,
    flip,
    put,
    state,
)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A run that paused in its first stage, and the same run finished and exported."""
    paused = tmp_path_factory.mktemp("originals") / "paused"
    with pytest.MonkeyPatch.context() as patch:
        stop_at(patch, paused, "sft", 1)
        assert call(*command(paused)) == 75
    done = copy(paused, paused.with_name("done"))
    assert (call(*command(done)), call("export", done)) == (0, 0)
    return paused, done


@pytest.fixture
def paused(originals, tmp_path):
    return copy(originals[0], tmp_path / "run")


@pytest.fixture
def done(originals, tmp_path):
    return copy(originals[1], tmp_path / "run")


def refusal(forkwise, folder, *arguments):
    """The message of a command that must fail and change no file."""
    before = contents(folder)
    result = forkwise(*arguments)
    assert result.code == 2, result.err
    assert contents(folder) == before
    return result.err


def test_a_finished_runs_command_changes_nothing(done, forkwise):
    put(done, "model/LICENSE", "model/model-q4.gguf", "model.old/a", "model.partial/a", "stop")
    put(done, "stages/grpo-merged/model/vocab.txt")
    edit(done / "report.html")
    edit(done / "config.yaml")
    before = state(done)
    assert forkwise(*command(done, "wandb.mode=offline")).code == 0
    assert forkwise(*command(done, name="synth")).code == 0
    assert state(done) == before


def test_a_run_that_ends_in_an_export_does_not_export_again(done, forkwise):
    put(done, "export/model.gguf")
    before = state(done)
    assert forkwise(*command(done, "export.gguf=true")).code == 0
    assert state(done) == before


@pytest.mark.parametrize("settings", [[], [ONE_MORE]], ids=["same", "longer"])
@pytest.mark.parametrize(
    ("damage", "name", "said"),
    [
        (delete, "stages/grpo-merged/model/model.safetensors", "model.safetensors is missing"),
        (cut, "stages/grpo-merged/model/model.safetensors", "grpo-merged/model is damaged"),
        (flip, "stages/sft/model/model.safetensors", "run/model is whole"),
        (delete, "stages/sft-merged/model/tokenizer.json", "tokenizer.json is missing"),
        (delete, "stages", "stages/sft/model is missing. Put it back"),
        (delete, "initial", "initial is missing. Put it back"),
        (delete, "traces", "traces/sft.jsonl is missing. `forkwise synth`"),
        (delete, "config.yaml", "config.yaml is missing"),
        (lambda path: path.write_text("seed: 0"), "config.yaml", "config.yaml is damaged"),
        (cut, "config.yaml", "config.yaml "),
        (delete, "summary.json", "summary.json is missing"),
        (cut, "summary.json", "summary.json is damaged"),
        (edit, "metrics.jsonl", "metrics.jsonl is damaged at line 5. Delete that line"),
        (lambda path: path.write_text("[]\n"), "metrics.jsonl", "damaged at line 1"),
        (cut, "stages/sft/rollouts.jsonl", "rollouts.jsonl is damaged"),
        (cut, "stages/sft-merged/conflicts.json", "conflicts.json is damaged"),
        (cut, "model/model.safetensors", "run/model/model.safetensors has changed"),
        (cut, ".forkwise/model.json", "model.json, a record of what forkwise wrote"),
    ],
)
def test_damage_is_named_before_anything_starts(done, forkwise, damage, name, said, settings):
    damage(done / name)
    assert said in refusal(forkwise, done, *command(done, *settings))


def test_each_way_out_leads_back_to_the_same_run(done, forkwise):
    before = contents(done)
    lost = ["traces/sft.jsonl", "model/model.safetensors", "stages/grpo/rollouts.jsonl"]
    for name in [*lost, "metrics.jsonl", "report.html"]:
        delete(done / name)
    assert [forkwise(*command(done, name=name)).code for name in ("synth", "run")] == [0, 0]
    assert [(done / name).read_bytes() for name in lost] == [before[name] for name in lost]
    assert (done / "report.html").exists()


@pytest.mark.parametrize("listed", [None, 0, 2])
@pytest.mark.parametrize("gone", [[], ["stages/grpo", "stages/grpo-merged"], ["model"]], ids=str)
def test_a_model_that_the_summary_does_not_list_is_not_trained_over(done, forkwise, listed, gone):
    summary = {"format_version": 1, "stages": read_stages(done)[:listed]}
    (done / "summary.json").write_text(json.dumps(summary))
    for name in gone + ["summary.json"] * (listed is None):
        delete(done / name)
    said = refusal(forkwise, done, *command(done, "stages.grpo.learning_rate=0.1"))
    assert "which would be trained over" in said


@pytest.mark.parametrize("name", ["run", "synth"])
@pytest.mark.parametrize("config", ["lr: 3", None], ids=["own", "copied"])
def test_a_folder_of_the_users_is_not_taken_for_a_run(originals, tmp_path, forkwise, name, config):
    put(tmp_path, "traces/sft.jsonl", "model/weights.bin")
    (tmp_path / "config.yaml").write_text(config or (originals[1] / "config.yaml").read_text())
    assert "is not a run folder" in refusal(forkwise, tmp_path, *command(tmp_path, name=name))


def test_a_new_stage_leaves_the_users_files_around_the_new_model(done, forkwise):
    mine = put(
        done,
        *("model/LICENSE", "model/model-q4.gguf", "model.old/a", "model.partial/a"),
        *("summary.json.partial", "config.yaml.partial", "stages/more-merged/notes"),
        *("stages/more/checkpoints.old/a", "stages/more-merged/whole/a", "report.html"),
    )
    copy(done / "stages/sft", done / "stages/sft_backup")
    old = (done / "model/model.safetensors").read_bytes()
    assert forkwise(*command(done, ONE_MORE)).code == 0
    now = contents(done)
    assert mine.items() <= now.items()
    assert (
        now["model/model.safetensors"] == now["stages/more-merged/model/model.safetensors"] != old
    )
    assert now["stages/grpo-merged/model/model.safetensors"] == old


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("stages/grpo", "stages/grpo/model/config.json", "stages/grpo/rollouts.jsonl", "stop"),
        *("stages/sft-merged/conflicts.svg", "stages/sft/checkpoints/2/notes", "model"),
    ],
)
def test_a_file_in_the_way_of_a_later_step_refuses_the_run_at_once(paused, forkwise, name):
    put(paused, name)
    assert str(paused / name.removesuffix("/notes")) in refusal(forkwise, paused, *command(paused))


@pytest.mark.slow
def test_copies_of_a_checkpoint_stay(originals, paused, forkwise):
    checkpoints = paused / "stages/sft/checkpoints"
    for name in ("keep", "1.old", "1.partial", "01", "2024"):
        copy(checkpoints / "1", checkpoints / name)
    copy(paused / "stages/sft", paused / "stages/backup")
    put(checkpoints, ".DS_Store", "1/notes")
    mine = {k: v for k, v in contents(checkpoints).items() if k == "1/notes" or k[:2] != "1/"}
    assert forkwise(*command(paused, "run.checkpoint_minutes=0")).code == 0
    assert contents(checkpoints) == mine
    assert contents(paused / "model") == contents(originals[1] / "model")


def test_a_checkpoint_with_one_wrong_bit_is_named(paused, forkwise):
    flip(paused / "stages/sft/checkpoints/1/model.norm.weight.safetensors")
    assert "checkpoints/1 is damaged" in refusal(forkwise, paused, *command(paused))


@pytest.mark.slow
def test_a_kill_between_a_model_and_its_entry_loses_only_time(
    originals, paused, forkwise, monkeypatch
):
    def killed(*_, **__):
        raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "record", killed)
        assert "killed" in forkwise(*command(paused)).err
    assert (paused / "stages/sft/model/model.safetensors").exists()
    assert forkwise(*command(paused)).code == 0
    assert contents(paused / "model") == contents(originals[1] / "model")


def test_an_edited_config_is_a_recipe_and_is_not_written_over(done, forkwise):
    edit(config := done / "config.yaml")
    assert "give it as the recipe: stages.more" in refusal(forkwise, done, *command(done, ONE_MORE))
    text = config.read_text().replace("\nmerge:", "\n  more: {kind: sft, steps: 1}\nmerge:")
    config.write_text(text)
    assert forkwise("run", config, f"run.dir={done}").code == 0
    assert (read_stages(done)[-1]["name"], config.read_text()) == ("more-merged", text)


def test_exporting_again_keeps_what_the_user_added(done, forkwise):
    (done / "export").rename(done / "export.old")
    assert forkwise("export", done).code == 0
    put(done, "export/.git/HEAD", "export/LICENSE", "export.partial/a", "model/notes.txt")
    edit(done / "export/README.md")
    before = {k: v for k, v in contents(done).items() if not k.startswith(".forkwise")}
    result = forkwise("export", done)
    assert (result.code, "README.md is not as forkwise wrote it" in result.err) == (0, True)
    assert before.items() <= contents(done).items()
    assert not (done / "export/notes.txt").exists()
    assert "license: mit" in refusal(forkwise, done, "export", done, "--license", "mit")


def test_only_the_exports_own_files_and_its_card_are_uploaded(done, forkwise, monkeypatch):
    sent = []
    monkeypatch.setattr("forkwise.launch.export.hub.prepare_repo", lambda settings: [])
    monkeypatch.setattr(
        "forkwise.launch.export.hub.upload", lambda *arguments: sent.extend(arguments[4])
    )
    put(done, "export/.env", "export/notes.txt", "export/README.md")
    assert forkwise("export", done, "--repo", "me/sums").code == 0
    model = {name for name in contents(done / "model") if not name.startswith("moments/")}
    assert set(sent) == {"README.md", *model}


@pytest.mark.parametrize(
    ("damage", "name", "given"),
    [
        (edit, "export/config.json", "export"),
        (cut, "export/model.safetensors", "export"),
        (cut, "model/model.safetensors", "export"),
        (delete, "model/generation_config.json", "export"),
        (edit, "report.html", "report"),
        (edit, "metrics.jsonl", "report"),
    ],
)
def test_an_export_or_a_report_names_an_edited_file(done, forkwise, damage, name, given):
    damage(done / name)
    assert str(done / name) in refusal(forkwise, done, given, done)


def test_a_model_that_was_moved_and_linked_is_not_replaced(done, tmp_path, forkwise):
    (done / "model").symlink_to(shutil.move(done / "model", tmp_path / "kept"))
    assert forkwise(*command(done)).code == 0
    assert "model is not a folder that" in refusal(forkwise, tmp_path, *command(done, ONE_MORE))


def test_edited_traces_and_slurm_scripts_are_not_written_over(tmp_path, forkwise):
    for given, name in (
        (command(tmp_path, name="synth"), "traces/sft.jsonl"),
        (command(tmp_path, "--slurm"), "slurm/job.sh"),
    ):
        assert [forkwise(*given, f"seed={seed}").code for seed in (1, 2)] == [0, 0]
        edit(tmp_path / name)
        assert f"{name} has changed" in refusal(forkwise, tmp_path, *given, "seed=3")


def test_the_records_name_no_place_on_the_machine(originals):
    records = contents(originals[1] / ".forkwise")
    assert "export.json" in records
    assert not [text for text in records.values() if originals[1].parent.name.encode() in text]
