"""Counts, truncation and comparisons on equal terms, in `eval` and in a run."""

import json
import re
import shutil
from collections import Counter

import pytest

from tests.commands import read_rows, read_stages
from tests.support import plain_model, vocabulary

QUICK = ["stages.sft.steps=2", "stages.grpo.steps=1"]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def by_level(path, count, word="Sum"):
    rows = ({"question": f"{word} {n}", "answer": n, "level": 1 + n // 100} for n in range(count))
    return write(path, rows)


def rambling_model(folder, context=512, **stored):
    """It only ever writes one of two plain tokens, so it runs to any limit."""
    model = plain_model("llama", max_position_embeddings=context)
    model.lm_head.weight.data[:] = 0
    model.lm_head.weight.data[[40, 41], 0] = model.lm_head.weight.new_tensor([1, -1])
    model.save_pretrained(folder)
    vocabulary().tokenizer.save_pretrained(folder)
    if stored:
        write(folder / "forkwise.json", [{"format_version": 1, "tasks": {}, **stored}])
    return folder


@pytest.fixture
def against(forkwise, tmp_path, capfd):
    def compare(ours, theirs, *settings):
        file = by_level(tmp_path / "test.jsonl", 3)
        capfd.readouterr()  # what libraries printed while the models were saved
        result = forkwise("eval", ours, file, "--baseline", theirs, "--json", *settings)
        (figures,) = result.rows()
        return figures, figures["baselines"][str(theirs)]

    return compare


def test_a_stock_baseline_has_the_same_cap_and_machine(tmp_path, against, forkwise):
    latency = {"prefill_cost": 0.5, "workers": 2}
    ours = rambling_model(tmp_path / "ours", threads={"max_tokens": 24}, latency=latency)
    stock = rambling_model(tmp_path / "stock")
    for settings, cap in {(): 24, ("threads.max_tokens=30",): 30}.items():
        sides = against(ours, stock, *settings)
        assert [side["critical_path"] for side in sides] == [cap, cap]
        assert [(side["max_tokens"], side["truncation_rate"]) for side in sides] == [(cap, 1)] * 2
        assert sides[1]["comparison"]["speed_up"]["value"] == 1
    alone = forkwise("eval", ours, tmp_path / "test.jsonl").out
    assert re.search(r"truncated +100\.0%\s+token limit +24", alone)


def test_a_small_context_is_no_speed_up(tmp_path, against):
    sides = against(rambling_model(tmp_path / "ours", 40), rambling_model(tmp_path / "stock"))
    assert sides[1]["comparison"]["speed_up"]["value"] == 1
    assert [side["truncation_rate"] for side in sides] == [1, 1]


def test_a_baseline_takes_the_models_machine_and_the_template_arguments_that_it_lacks(tmp_path):
    from forkwise import Problem, Reasoner
    from forkwise.evals.fairness import matched_settings

    template = {"enable_thinking": False, "note": "costs $5: {a, b}", "tone": "dry"}
    ours = rambling_model(tmp_path / "a", threads={}, latency={"workers": 2}, template=template)
    other = rambling_model(
        tmp_path / "b", threads={}, latency={"spawn_cost": 9}, template={"tone": "warm"}
    )
    for folder, names in {ours: "enable_thinking note tone", other: "note tone"}.items():
        file = folder / "chat_template.jinja"
        file.write_text(file.read_text() + "".join(f"{{% set _ = {n} %}}" for n in names.split()))
    _, settings = matched_settings([str(ours), str(other)], [], [Problem("1", "1")])
    inference = Reasoner(other, **vars(settings)).inference
    assert (inference.latency.workers, inference.latency.spawn_cost) == (2, 0)
    assert inference.template == {"note": template["note"], "tone": "warm"}


def test_a_limit_is_a_seeded_sample_of_a_sorted_file(tmp_path, forkwise):
    model = rambling_model(tmp_path / "model", threads={"max_tokens": 1})
    command = ["eval", model, by_level(tmp_path / "test.jsonl", 500), "--limit", 64]

    def levels(*settings):
        (result,) = forkwise(*command, "--json", *settings).rows()
        return {level: found["problems"] for level, found in result["by_difficulty"].items()}

    assert [*levels()] == list("12345")
    assert levels() == levels() != levels("--seed", 1)
    assert levels("eval.subset=first") == {"1": 64}
    assert "64 of 500" in forkwise(*command).out


@pytest.mark.slow
def test_a_run_shows_its_counts_and_how_its_answers_ended(tmp_path, forkwise):
    test, aime = by_level(tmp_path / "test.jsonl", 500), by_level(tmp_path / "aime.jsonl", 30, "A")
    files = [f"task.test={test}", f"retention.aime24.problems={aime}", "eval.problems=64"]
    result = forkwise("run", "smoke", f"run.dir={tmp_path / 'run'}", *QUICK, *files)
    assert result.code == 0, result.err

    last = read_stages(tmp_path / "run")[-1]
    assert [*last["eval"]["by_difficulty"]] == list("12345")
    assert (last["eval"]["problems"], last["eval"]["available"]) == (64, 500)
    assert (last["retention"]["aime24"]["problems"], last["eval"]["max_tokens"]) == (30, 48)
    rows = read_rows(tmp_path / "run/stages/grpo-merged/rollouts.jsonl")
    ended = Counter(row["status"] for row in rows)
    shares = [f"{ended[status] / 64:.1%}" for status in ("complete", "malformed", "truncated")]
    assert ["grpo-merged", "64", "of", "500", *shares, "48"] in map(
        str.split, result.out.split("\n")
    )
    page = (tmp_path / "run/report.html").read_text()
    assert f"<small>Truncated</small><b>{shares[2]}</b>" in page
    assert all(count in text for count in ("64 of 500", "30 of 30") for text in (page, result.out))

    command = ["eval", tmp_path / "run/model", test, "--limit", 64, "--json"]
    assert forkwise(*command).rows()[0].items() >= last["eval"].items()


def test_a_summary_without_counts_and_shares_still_reports(smoke, tmp_path, forkwise):
    run = shutil.copytree(smoke, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    summary = json.loads((run / "summary.json").read_text())
    for stage in summary["stages"]:
        for key in ("max_tokens", "complete_rate", "truncation_rate"):
            del stage["eval"][key]
        stage["retention"] = {"powers": {"accuracy": 0.5}, "prose": {"perplexity": 7.0}}
    write(run / "summary.json", [summary])
    assert forkwise("report", run).code == 0
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("to 16 test problems", "48 tokens", "<td>50.0%<td>7.00"))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "trained_on"), [(3, True), (100, False)])
def test_a_run_with_no_gold_trains_and_claims_no_accuracy(tmp_path, forkwise, count, trained_on):
    def chat(n):
        turns = {"system": "Be kind.", "user": f"Write of thing {n}.", "assistant": "Quiet thing."}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    recipe = {
        "model": {"scratch": {"layers": 1, "width": 16, "heads": 2, "mlp": 16}},
        "task": {
            "name": "math",
            "train": str(write(tmp_path / "a.jsonl", map(chat, range(count)))),
        },
        "stages": {"sft": {"kind": "sft", "steps": 2}},
        "threads": {"max_tokens": 20},
        "retention": {"prose": {"text": "prose"}},
    }
    run = tmp_path / "run"
    result = forkwise("run", write(tmp_path / "recipe.yaml", [recipe]), f"run.dir={run}")
    assert (result.code, "W&B" in result.err) == (0, False), result.err

    figures, rows = read_stages(run)[-1]["eval"], read_rows(run / "stages/sft/rollouts.jsonl")
    assert {figures["accuracy"], *(row["correct"] for row in rows)} == {None}
    answered = {row["question"] for row in rows}
    traced = {row["question"] for row in read_rows(run / "traces/sft.jsonl")}
    assert (len(answered | traced), bool(answered & traced)) == (count, trained_on)
    for text in (result.out, (run / "report.html").read_text()):
        assert ("n/a" in text, f"of {len(rows)}, trained on" in text) == (True, trained_on)
