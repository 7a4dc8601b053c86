"""The default merge in a run and in the command, on a model that has something to forget."""

import json
import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch.testing import assert_close

from forkwise import Problem, Reasoner
from forkwise.configs.load import load_config
from forkwise.evals.likelihood import trace_loss
from forkwise.launch.merging import protect
from forkwise.launch.planner.merge import stored_moment_bytes
from forkwise.launch.planner.sizes import sizes_of
from forkwise.launch.run_folder.history import merge_inputs, remembered_merge
from forkwise.merge.activations import fit
from forkwise.models.load import load_model_config
from tests.commands import call, read_rows, read_stages
from tests.merge.models import reload, stored, trained
from tests.merge.test_adapters import adapter

SETTINGS = [
    *("wandb.mode=disabled", "eval.problems=4", "task.options.modulus=5", "stages.sft.steps=30"),
    *("stages.grpo.steps=1", "merge.tokens=1500", "merge.check.problems=8"),
]


def command(smoke, folder, *settings):
    return (
        "run",
        "smoke",
        f"run.dir={folder}",
        f"model.name={smoke / 'model'}",
        *SETTINGS,
        *settings,
    )


@pytest.fixture(scope="module")
def further(smoke, tmp_path_factory):
    """A run that teaches `smoke`'s model another modulus. Tests must not change it."""
    folder = tmp_path_factory.mktemp("further") / "run"
    assert call(*command(smoke, folder, "merge.check.keep=0")) == 0
    return folder


def loss(model, run):
    rows = read_rows(run / "traces/sft.jsonl")[:64]
    return trace_loss(Reasoner(model), [Problem(r["question"], "", text=r["text"]) for r in rows])


def report(folder):
    return json.loads((folder / "conflicts.json").read_text())


def test_a_run_protects_a_pretrained_model_and_says_what_it_kept(further, smoke):
    stage, merged = (further / f"stages/{name}/model" for name in ("sft", "sft-merged"))
    assert loss(merged, smoke) < loss(stage, smoke)
    assert loss(merged, further) < loss(further / "initial", further)
    sft, grpo = (entry["merge"] for entry in read_stages(further)[1::2])
    assert min(sft["tokens"].values()) > 1300
    assert sft["check"]["tried"][0].keys() >= {"loss", "accuracy"}
    assert grpo["check"]["tried"][0].keys() >= {"latency", "accuracy"}
    assert 1 - sft["kept"] < sft["removed"]
    picture = ElementTree.parse(merged.parent / "conflicts.svg")
    assert len(picture.findall(".//{*}title")) == 5 * len(report(merged.parent)["rows"]) == 5 * 15


def test_the_plan_counts_the_stored_moments(further):
    size = sum(file.stat().st_size for file in further.glob("model/moments/*"))
    planned = stored_moment_bytes(sizes_of(load_model_config(further / "model")))
    assert planned == pytest.approx(size, rel=0.03)


def test_an_export_holds_no_moments(run, forkwise):
    assert forkwise("export", run).code == 0
    assert (run / "model/moments").is_dir()
    assert not (run / "export/moments").exists()


class Killed(BaseException):
    pass


def test_a_killed_merge_resumes_to_the_same_weights(further, smoke, tmp_path, monkeypatch):
    write_moments, calls = fit.write_moments, iter(range(99))

    def dying(*arguments):
        if next(calls) in (1, 6):  # within SFT's merge, and then within GRPO's
            raise Killed
        write_moments(*arguments)

    monkeypatch.setattr(fit, "write_moments", dying)
    arguments = command(smoke, tmp_path, "merge.check.keep=0")
    for _ in range(2):
        with pytest.raises(Killed):
            call(*arguments)
    assert call(*arguments) == 0
    for part in ("model", "model/moments"):
        assert_close(stored(tmp_path / part), stored(further / part), atol=0, rtol=0)


def test_a_stage_protects_the_latest_merge_on_another_task():
    again = ["stages.again={kind: sft, tasks: [arithmetic]}"]
    config = load_config("continual", again)
    found = [remembered_merge(config, stage) for stage in config.stages]
    assert found == [None, "base-merged", "first-merged", "second-merged", "second-merged"]
    assert merge_inputs(config, "again") == ["second-merged", "third-merged", "again"]
    assert remembered_merge(load_config("smoke"), "grpo") is None


@pytest.fixture
def merge(further, tmp_path, forkwise):
    """Merges `further`'s SFT stage with the command, into a folder that it returns."""

    def merging(*options, stages=(further / "stages/sft/model",), base=further / "initial"):
        out = tmp_path / f"out{len([*tmp_path.glob('out*')])}"
        merging.result = forkwise("merge", base, *stages, "--out", out, *options)
        return out

    return merging


def test_the_command_protects_the_base_with_the_stages_data(merge, further, smoke, tmp_path):
    out = merge("--data", further / "traces/sft.jsonl", "--strength", 0.1)
    assert merge.result.code == 0, merge.result.err
    assert loss(out, smoke) < loss(further / "stages/sft/model", smoke)
    assert report(out)["method"] == "gcwm-activations"
    assert [path.name for path in tmp_path.iterdir()] == [out.name]
    half = merge("--data", further / "traces/sft.jsonl", "--strength", 0.1, "--step", 0.5)
    base, whole = stored(further / "initial"), stored(out)
    assert_close(stored(half), {key: (base[key] + whole[key]) / 2 for key in base})


def test_without_data_the_command_says_what_it_used(merge):
    out = merge()
    assert "With no --data, the merge reads the model's answers on the task" in merge.result.err
    assert report(out)["checks"][0]["tokens"]["stage"] > 6000


def test_a_merge_that_would_lose_the_gain_backs_off(merge, further, monkeypatch):
    options = "--data", further / "traces/sft.jsonl", "--strength", 1000
    out = merge(*options)
    check = report(out)["checks"][0]["check"]
    assert check["share"] < 1
    assert check["tried"][0]["missed"] == "loss"
    assert "would lose the stage's gain in loss" in merge.result.err
    before, after = (loss(further / name, further) for name in ("initial", "stages/sft/model"))
    assert loss(out, further) < after + 0.25 * (before - after)

    monkeypatch.setattr(protect, "_SHARES", (1.0, 0.0))
    assert_close(stored(merge(*options)), stored(further / "stages/sft/model"), atol=0, rtol=0)


def test_with_no_correct_answer_the_stages_own_words_are_the_check(merge, further, tmp_path):
    rows = [
        {"question": r["question"], "answer": 99} for r in read_rows(further / "traces/sft.jsonl")
    ]
    (file := tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows[:60])))
    check = report(merge("--data", file, "--strength", 1000))["checks"][0]["check"]
    assert check["stage"]["accuracy"] == 0
    assert check["share"] < 1
    assert "loss" in check["stage"].keys() & check["tried"][-1].keys()


def test_too_little_data_is_refused_or_gives_a_sound_model(merge, further, tmp_path):
    rows = (further / "traces/sft.jsonl").read_text().splitlines()
    (few := tmp_path / "few.jsonl").write_text("\n".join(rows[:1] * 20))
    assert not merge("--data", few).exists()
    assert "8 or more different rows are needed" in merge.result.err
    few.write_text("\n".join(rows[:10]))
    before, after = (loss(further / name, further) for name in ("initial", "stages/sft/model"))
    assert loss(merge("--data", few), further) < after + 0.5 * (before - after)


def test_stages_with_their_own_data_are_merged_in_turn(merge, further, smoke):
    stages = [smoke / "stages/sft/model", further / "stages/sft/model"]
    data = [word for run in (smoke, further) for word in ("--data", run / "traces/sft.jsonl")]
    out = merge(*data, base=smoke / "initial", stages=stages)
    assert merge.result.code == 0, merge.result.err
    assert [check["earlier_stages"] for check in report(out)["checks"]] == [0, 1]
    assert json.loads((out / "moments/index.json").read_text())["stages"] == 2
    merge(*data, *data, base=smoke / "initial", stages=stages)
    assert "once for each of the 2 stages" in merge.result.err


def test_an_adapter_is_merged_on_the_paragraphs_of_a_text(merge, further, tmp_path):
    adapter(reload(base := further / "initial"), tmp_path / "lora", base)
    rows = read_rows(further / "traces/sft.jsonl")[:40]
    (tmp_path / "text.TXT").write_text("\n\n".join(row["question"] for row in rows))
    out = merge("--data", tmp_path / "text.TXT", stages=[tmp_path / "lora"])
    assert merge.result.code == 0, merge.result.err
    assert report(out)["checks"][0]["check"]["stage"].keys() == {"loss"}
    reload(out)


def test_a_new_token_keeps_its_rows_and_bfloat16_stays(merge, further, tmp_path):
    stage = shutil.copytree(further / "stages/sft/model", tmp_path / "stage")
    tokenizer = Reasoner(stage).vocabulary.tokenizer
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(stage)
    trained(reload(stage), 0, 0, len(tokenizer)).to(torch.bfloat16).save_pretrained(stage)
    out = merge("--data", further / "traces/sft.jsonl", "--strength", 0.1, stages=[stage])
    assert merge.result.code == 0, merge.result.err
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        assert_close(stored(out)[key][-1], stored(stage)[key][-1], atol=0, rtol=0)


def test_bfloat16_does_not_round_a_small_last_stage_away(merge, further, tmp_path):
    sft = reload(further / "stages/sft/model").to(torch.bfloat16)
    stages = [shutil.copytree(further / "stages/sft/model", tmp_path / name) for name in "ab"]
    sft.save_pretrained(stages[0])
    trained(sft, 0, 1e-5).save_pretrained(stages[1])
    out = merge("--data", further / "traces/sft.jsonl", stages=stages)
    assert {tensor.dtype for tensor in stored(out).values()} == {torch.float32}
    assert f"would blur {stages[1]}" in " ".join(merge.result.err.split())


def test_data_is_refused_where_it_would_not_be_read(merge, further):
    out = merge("--data", further / "traces/sft.jsonl", "--method", "sum")
    assert (merge.result.code, out.exists()) == (2, False)
    assert "no use for --data" in merge.result.err
