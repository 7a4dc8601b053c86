"""Merging as a run and the command do it: reports, retention, `auto`, and several tasks."""

import json
import math
import shutil
from statistics import fmean
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forkwise.configs.load import load_config
from forkwise.data.trace import RUNTIME_TAGS
from forkwise.launch.inputs.sources import check_inputs
from forkwise.report.html.heatmap import heat_map
from tests.commands import read_rows, read_stages

MATRIX = "model.layers.0.mlp.up_proj.weight"
QUIET = ["wandb.mode=disabled", "eval.problems=6"]


def weights(folder):
    return load_file(folder / "model.safetensors")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def perplexity(folder, passages):
    """By a plain forward pass, over the tokens that can be sampled."""
    model, tokenizer = (c.from_pretrained(folder) for c in (AutoModelForCausalLM, AutoTokenizer))
    losses = []
    for passage in passages:
        ids = torch.tensor(tokenizer.encode(passage)[: model.config.max_position_embeddings])
        logits = model(ids[None]).logits[0, :-1].detach()
        logits[:, tokenizer.convert_tokens_to_ids([tag.value for tag in RUNTIME_TAGS])] = -torch.inf
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()
    return math.exp(fmean(losses))


@pytest.fixture
def further(smoke, tmp_path, forkwise):
    """Trains `smoke`'s model on other powers, with its own traces as the text to retain."""
    rows = [r for r in read_rows(smoke / "traces/sft.jsonl") if "<" not in r["text"]]
    passages = list(dict.fromkeys(f"{row['question']}\n{row['text']}" for row in rows))[:12]
    (tmp_path / "old.txt").write_text("\n\n".join(passages))

    def run(*settings, name="run"):
        return forkwise(
            *("run", "smoke", f"run.dir={tmp_path / name}", f"model.name={smoke / 'model'}"),
            *("task.options.modulus=5", "stages.sft.steps=12", "stages.grpo.steps=1", *QUIET),
            *(f"retention.old.text={tmp_path / 'old.txt'}", *settings),
        )

    run.passages, run.folder = passages, tmp_path / "run"
    return run


def test_retention_is_scored_before_and_after_every_merge(further):
    sums = "retention.sums={task: powers, options: {terms: [1, 1]}}"
    result = further(sums, "merge.step=0.5", "eval.problems=12")
    assert result.code == 0, result.err
    stored = summary(further.folder)
    models = {"initial": stored["initial"]} | {stage["model"]: stage for stage in stored["stages"]}
    assert len(models) == 5
    for path, model in models.items():
        expected = perplexity(further.folder / path, further.passages)
        assert model["retention"]["old"]["perplexity"] == pytest.approx(expected, rel=1e-4)
        assert f"{expected:.2f}" in result.out
        assert 0 <= model["retention"]["sums"]["accuracy"] <= 1


@pytest.mark.slow
def test_auto_takes_the_step_that_retains_most_and_keeps_the_gain(further, tmp_path):
    auto = ["merge.step=auto", "merge.auto={problems: 6, keep: 0.7, accuracy_drop: 1}"]
    assert further(*auto).code == 0
    merge = read_stages(further.folder)[1]["merge"]
    tried = {row["step"]: row for row in merge["auto"]["tried"]}
    step, limits = merge["step"], merge["auto"]["limits"]
    assert 0.3 < step < 1
    assert tried[step]["loss"] <= limits["loss"]
    better = [row for row in tried.values() if row["loss/old"] < tried[step]["loss/old"] - 0.005]
    assert better
    for row in better:
        assert row["loss"] > limits["loss"] or row["forks"] < limits["forks"]
    merged = further.folder / "stages/sft-merged/model"
    assert math.exp(tried[step]["loss/old"]) == pytest.approx(
        perplexity(merged, further.passages[::2]), rel=1e-4
    )
    assert "latency" in read_stages(further.folder)[3]["merge"]["auto"]["limits"]

    assert further(f"merge.step={step}", name="fixed").code == 0
    torch.testing.assert_close(weights(merged), weights(tmp_path / "fixed/stages/sft-merged/model"))

    # Other test data changes the scores, and nothing that chose the step.
    changed = [p if n % 2 == 0 else p[::-1] for n, p in enumerate(further.passages)]
    (tmp_path / "old.txt").write_text("\n\n".join(changed))
    assert "the data of retention.old" in further(*auto).err
    assert further(*auto, "eval.problems=9", name="other").code == 0
    other = read_stages(tmp_path / "other")[1]
    assert other["merge"] == merge
    assert other["retention"] != read_stages(further.folder)[1]["retention"]


@pytest.mark.slow
def test_a_retention_set_that_is_added_later_is_scored_on_the_finished_stages(further):
    assert further().code == 0
    before = read_stages(further.folder)
    assert further("retention.prose.text=prose").code == 0
    for old, new in zip(before, read_stages(further.folder), strict=True):
        assert new["retention"].pop("prose")["perplexity"] > 1
        assert new == old
    changed = further("retention.prose.text=prose", "merge.method=gcwm")
    assert "other settings: merge.method" in changed.err


@pytest.mark.slow
def test_a_set_that_could_not_be_scored_can_be_taken_back(further, tmp_path):
    (tmp_path / "long.jsonl").write_text(
        "\n".join(json.dumps({"question": f"{n} " * 500, "answer": n}) for n in range(2))
    )
    assert further().code == 0
    assert "needs a context" in further(f"retention.long.problems={tmp_path / 'long.jsonl'}").err
    assert further().code == 0


def test_no_test_problem_of_one_set_is_validation_data_of_another(tmp_path):
    rows = [json.dumps({"question": f"{n}?", "answer": n}) for n in range(10)]
    (file := tmp_path / "test.jsonl").write_text("\n".join(rows))
    settings = [f"task.test={file}", f"retention.same.problems={file}", "merge.step=auto"]
    settings += ["eval.problems=5", "eval.subset=first"]
    _, held_out = check_inputs(load_config("smoke", settings))
    assert [problem.answer for problem in held_out["same"].validation] == ["6", "8"]


@pytest.mark.slow
def test_every_task_is_scored_after_every_stage(tmp_path, forkwise):
    stages = [f"stages.{name}.steps=3" for name in ("first", "second", "third")]
    small = ["model.scratch={layers: 1, width: 32, heads: 2, mlp: 64}", "threads.max_tokens=80"]
    settings = [
        *stages,
        *small,
        "stages.base.steps=60",
        "merge.step=auto",
        "merge.auto={problems: 4, steps: [0.5, 1]}",
    ]
    result = forkwise("run", "continual", f"run.dir={tmp_path}", *settings, *QUIET)
    assert result.code == 0, result.err
    tasks, found = ["powers", "search", "arithmetic"], read_stages(tmp_path)
    assert [list(stage["retention"]) for stage in found] == [tasks] * 8
    assert [stage["eval"]["problems"] for stage in found[::2]] == [18, 6, 6, 6]
    starts = {row["question"].split()[0] for row in read_rows(tmp_path / "traces/base.jsonl")}
    assert starts > {"Sum", "Goal"}
    assert {row["question"][:4] for row in read_rows(tmp_path / "traces/second.jsonl")} == {"Goal"}
    assert found[-1]["merge"]["auto"]["tried"][0].keys() == {
        "step",
        *(f"accuracy/{t}" for t in tasks),
    }
    for task in tasks:
        (alone,) = forkwise("eval", tmp_path / "model", task, "--json", "--limit", 6).rows()
        assert found[-1]["retention"][task]["accuracy"] == alone["accuracy"]
    assert len({score["accuracy"] for score in found[-1]["retention"].values()}) > 1
    assert "would not be used" in forkwise("run", "continual", "task.name=search").err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("merge.step=best", "merge.step must be auto or a number"),
        ("merge.step=null", "merge.step must be auto or a number"),
        ("stages.sft.merge_step=-1", "stages.sft.merge_step must be"),
        ("merge.auto.steps=[]", "merge.auto.steps must list"),
        ("merge.method=mean", "merge.method"),
        ("merge.method=ties", "ties is removed. Set it to gcwm-activations"),
        ("merge.strength=-1", "merge.strength"),
        ("stages.sft.tasks=[sums]", "'sums' is no key of `tasks`"),
        ("retention.powers.text=prose", "retention.powers: a task's scores"),
        ("retention.a={text: prose, task: powers}", "either text, or problems"),
        ("retention.a.txt=prose", "Did you mean 'retention.a.text'"),
        ("retention.a.text=absent.txt", "absent.txt"),
        ("retention.a.task=math", "retention.a: name a text, a file of problems"),
        ("retention.a={task: powers, options: {modulus: 1}}", "retention.a.options.modulus"),
        ("retention.a=prose", "retention.a is a section"),
        ("tasks.sums.name=arithmetic", "tasks.sums: no stage lists it"),
        ("stages.sft.tasks=[[a]]", "is no key of `tasks`"),
        ("stages.initial.kind=sft", "stages.initial"),
        ("retention=prose", "retention: a recipe maps names"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, forkwise, setting, message):
    result = forkwise("run", "smoke", f"run.dir={tmp_path}", setting)
    assert (result.code, message in result.err) == (2, True), result.err


def test_the_command_writes_a_conflict_report(smoke, tmp_path, forkwise):
    chain = [smoke / "initial", *(smoke / f"stages/{name}/model" for name in ("sft", "grpo"))]
    assert forkwise("merge", *chain, "--out", tmp_path / "out", "--method", "gcwm").code == 0
    report = json.loads((tmp_path / "out/conflicts.json").read_text())
    rows = [row for row in report["rows"] if row["matrix"] == MATRIX]
    base, sft, grpo = (weights(folder)[MATRIX] for folder in chain)
    assert [row["stage"] for row in rows] == [str(folder) for folder in chain[1:]]
    assert [row["update"] for row in rows] == pytest.approx(
        [float((sft - base).norm()), float((grpo - sft).norm())]
    )
    picture = ElementTree.parse(tmp_path / "out/conflicts.svg")
    assert len(picture.findall(".//{*}title")) == 3 * len(report["rows"]) == 3 * 2 * 14


def test_a_runs_conflicts_reach_wandb_as_a_table(smoke):
    rows = json.loads((smoke / "stages/grpo-merged/conflicts.json").read_text())["rows"]
    (file,) = smoke.glob("wandb/offline-run-*/files/media/table/conflicts/grpo_*.json")
    table = json.loads(file.read_text())
    assert [dict(zip(table["columns"], row, strict=True)) for row in table["data"]] == rows


def test_names_stay_text_in_the_heat_map():
    name = '<script>"&'
    row = {"matrix": name, "stage": name, "conflict": 0, "gate": None, "update": 0, "weight": 0}
    texts = ElementTree.fromstring(heat_map([row])).findall("{*}text")
    assert sum(name in text.text for text in texts) == 2


def test_a_hub_id_is_read_from_the_hubs_cache(smoke, tmp_path, forkwise, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--base", "0" * 40
    shutil.copytree(smoke / "initial", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    options = [smoke / "model", "--out", tmp_path / "out", "--step", 0]

    assert "someone/absent is no folder" in forkwise("merge", "someone/absent", *options).err
    assert forkwise("merge", "someone/base", *options).code == 0
    torch.testing.assert_close(weights(tmp_path / "out"), weights(smoke / "initial"))
