"""Run folders that release 0.1 wrote, which have no record of ownership."""

import pytest
import torch
from safetensors.torch import load_file

from forkwise.configs.load import read_stored_config
from tests.commands import read_rows, read_stages
from tests.launch.folders import ONE_MORE, RELEASED, contents, copy, cut, edit, put, state


def again(folder, *settings):
    return ["run", "smoke", f"run.dir={folder}", "wandb.mode=disabled", *settings]


@pytest.fixture
def finished(tmp_path):
    return copy(RELEASED / "finished", tmp_path / "finished")


def test_the_finished_run_opens_and_nothing_is_written(finished, forkwise):
    before = state(finished)
    for command in (again(finished), ["run", finished / "config.yaml", f"run.dir={finished}"]):
        result = forkwise(*command)
        assert (result.code, "grpo-merged" in result.out) == (0, True), result.err
    assert state(finished) == before


def test_the_finished_run_reports_and_exports_with_its_model_untouched(finished, forkwise):
    before = state(finished / "model")
    for name in ("report", "export", "export", "report"):
        result = forkwise(name, finished)
        assert result.code == 0, result.err
    assert state(finished / "model") == before
    assert contents(finished / "export")["model.safetensors"] == before[0]["model.safetensors"]


def test_an_export_of_that_release_is_replaced_but_for_its_card(finished, forkwise):
    copy(finished / "model", finished / "export")
    card = f'Reasoner("{finished}/export")'
    (finished / "export/README.md").write_text(card)
    assert "would publish a path" in forkwise("export", finished, "--repo", "me/sums").err
    assert forkwise(*again(finished, ONE_MORE)).code == 0

    result = forkwise("export", finished)

    assert (result.code, "README.md is not as forkwise wrote it" in result.err) == (0, True)
    assert (finished / "export/README.md").read_text() == card
    weights = [contents(finished / f)["model.safetensors"] for f in ("export", "model")]
    assert weights == [(finished / "stages/more-merged/model/model.safetensors").read_bytes()] * 2
    assert contents(finished / "stages/grpo-merged/model") == contents(RELEASED / "finished/model")


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (cut, "stages/grpo-merged/model/model.safetensors"),
        (cut, "stages/sft/model/tokenizer.json"),
        (edit, "model/chat_template.jinja"),
        (edit, "config.yaml"),
        (lambda path: path.unlink(), "summary.json"),
    ],
)
def test_what_was_damaged_or_edited_there_is_named_and_stays(finished, forkwise, damage, name):
    damage(finished / name)
    before = contents(finished)
    result = forkwise(*again(finished, ONE_MORE))
    assert (result.code, name.rpartition("/")[2] in result.err) == (2, True)
    assert before.items() <= contents(finished).items()


def test_a_report_that_was_added_to_is_not_adopted(finished, forkwise):
    edit(finished / "report.html")
    assert "report.html is not forkwise's own" in forkwise("report", finished).err


def test_the_paused_run_ends_as_that_release_ended_it(tmp_path, forkwise):
    folder = copy(RELEASED / "paused", tmp_path / "paused")
    kept = contents(copy(folder / "stages/sft/checkpoints/43", tmp_path / "43"))
    for name in ("keep", "7", "1000"):
        copy(tmp_path / "43", folder / "stages/sft/checkpoints" / name)
    mine = put(folder, "stages/sft/checkpoints/.DS_Store", "stages/sft/model.partial/notes")

    result = forkwise(*again(folder))

    assert result.code == 0, result.err
    rows = read_rows(folder / "metrics.jsonl")
    assert rows[:43] == read_rows(RELEASED / "paused/metrics.jsonl")
    assert [row["step"] for row in rows] == [*range(1, 121), 1, 2, 3]
    theirs = read_rows(RELEASED / "finished/metrics.jsonl")
    assert rows[43]["loss"] == pytest.approx(theirs[43]["loss"], rel=1e-3)
    assert read_stages(folder)[-1]["merge"]["method"] == "gcwm-protect"
    assert read_stored_config(folder / "config.yaml").eval.subset == "first"
    torch.testing.assert_close(
        *(
            load_file(folder / f"{m}/model.safetensors")
            for m in ("model", "stages/grpo-merged/model")
        )
    )
    left = {path.name: contents(path) for path in folder.glob("stages/sft/checkpoints/[!.]*")}
    assert left == dict.fromkeys(("keep", "7", "1000"), kept)
    assert mine.items() <= contents(folder).items()


def test_a_run_that_names_a_removed_method_opens_and_goes_on(finished, forkwise):
    for file in (finished / "config.yaml", finished / "summary.json"):
        file.write_text(file.read_text().replace("gcwm-protect", "ties"))
    assert forkwise("export", finished).code == 0
    result = forkwise("run", finished / "config.yaml", f"run.dir={finished}", ONE_MORE)
    assert result.code == 0, result.err
    methods = [entry["merge"]["method"] for entry in read_stages(finished)[1::2]]
    assert methods == ["sum", "ties", "gcwm-activations"]
