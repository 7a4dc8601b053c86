"""`forkwise report RUN_A RUN_B --out FILE`."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from forkwise.configs.load import read_config
from forkwise.configs.sampling import EvalSampling
from forkwise.evals.bootstrap import differences
from forkwise.evals.metrics import summarize
from forkwise.launch.run_folder.loading import load_run
from forkwise.report.comparison import label_runs, pair_runs
from forkwise.report.settings import differing_settings, public_yaml
from forkwise.storage.files import write_rows
from forkwise.storage.ownership import Output
from tests.launch.folders import RELEASED, copy, edit, state
from tests.report.runs import MARKUP, answer, assert_inert, finish, log, new_run, texts, visible
from tests.rollouts import rollout


def answers(questions="abcd", right="ab", said="so 1", **fields):
    return [answer(each, said=said, correct=each in right, **fields) for each in questions]


def finished(root, final, *settings, first=None):
    finish(folder := new_run(root, *settings), "sft", first or final)
    finish(folder, "grpo", final)
    return folder


def pairs_of(*folders):
    return pair_runs(label_runs({folder.root: load_run(folder) for folder in folders}))


def test_the_intervals_are_those_of_a_plain_bootstrap_over_problems():
    """Problems differ far more than runs do, and a problem's samples are alike."""
    rng, count = random.Random(0), 60
    hardness = [(rng.randrange(100, 900), rng.randrange(40), rng.random()) for _ in range(count)]

    def answered(samples, gain):
        return [
            rollout(str(n), path - gain * saving + rng.randrange(3), correct=luck < 0.4 + gain / 5)
            for n, (path, saving, luck) in enumerate(hardness)
            for _ in range(samples)
        ]

    ours, theirs = answered(8, gain=1), answered(2, gain=0)
    doubled = [
        replace(r, response=replace(r.response, total_tokens=2 * r.response.total_tokens))
        for r in ours
    ]
    found = differences(doubled, rng.sample(theirs, len(theirs)))

    def means(rollouts):
        rows = [(r.correct, r.response.critical_path, r.response.total_tokens) for r in rollouts]
        return np.array(rows, float).reshape(count, -1, 3).mean(1)

    gaps = means(doubled) - means(theirs)
    resampled = gaps[np.random.default_rng(1).integers(count, size=(20_000, count))].mean(1)
    for column, key in enumerate(("accuracy", "critical_path", "total_tokens")):
        low, high = np.percentile(resampled[:, column], [2.5, 97.5])
        assert found[key]["value"] == pytest.approx(gaps[:, column].mean())
        assert found[key]["interval"] == pytest.approx([low, high], abs=0.09 * (high - low))


def test_models_are_paired_by_problem_whatever_the_order_and_the_samples(tmp_path):
    base = finished(tmp_path / "a", answers())
    twice = [replace(one, sample=n) for one in answers("dcba", "abc", "so 123") for n in (0, 1)]
    last, first = pairs_of(base, finished(tmp_path / "b", twice, first=answers()))
    assert [(pair.ours, pair.theirs) for pair in (last, first)] == [
        ("B grpo", "A grpo"),
        ("B sft", "A sft"),
    ]
    assert last.differences["accuracy"]["value"] == 0.25
    assert last.differences["critical_path"] == {"value": 2, "interval": [2, 2]}
    assert first.differences["accuracy"] == {"value": 0, "interval": [0, 0]}


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        (answers("abc"), 3),
        (answers("abce"), 3),
        (answers("abcdd"), 4),
        (answers(gold="2"), 0),
        ([replace(each, correct=None) for each in answers()], 0),
    ],
)
def test_nothing_is_paired_where_the_problems_differ(tmp_path, other, shared):
    pairs = pairs_of(finished(tmp_path / "a", answers()), finished(tmp_path / "b", other))
    assert [(pair.differences, pair.shared) for pair in pairs] == [(None, shared)] * 2


def test_a_run_is_paired_with_the_first_that_has_its_problems_however_far_it_is(tmp_path):
    runs = [finished(tmp_path / "a", answers("xy")), new_run(tmp_path / "b")]
    runs += [finished(tmp_path / "c", answers()), new_run(tmp_path / "d", "threads.max_tokens=99")]
    finish(runs[-1], "sft", answers(), merged=answers(right="a"))
    found = [(p.ours, p.theirs, p.caveats) for p in pairs_of(*runs) if p.differences]
    assert found == [
        ("D sft-merged", "C grpo", ["token limit"]),
        ("D sft-merged", "C sft-merged", ["token limit"]),
        ("D sft", "C sft", ["token limit"]),
    ]


def test_benchmarks_are_shown_and_paired(tmp_path, forkwise):
    runs = [finished(tmp_path / name, answers(name)) for name in "ab"]
    for folder, right in zip(runs, ("x", "xyz"), strict=True):
        rollouts = [replace(one, sample=n) for one in answers("wxyz", right) for n in (0, 1)]
        write_rows(folder.root / "benchmarks/aime/final.jsonl", [r.to_json() for r in rollouts])
        score = summarize(rollouts) | EvalSampling(2, 0.6, top_p=0.95).stored()
        score["rollouts"] = "benchmarks/aime/final.jsonl"
        folder.record("grpo-merged", benchmarks={"aime": score})
    result = forkwise("report", *(folder.root for folder in runs), "--out", tmp_path / "both.html")
    assert re.search(r"B on aime +\+50.0 .*\n - A on aime +\(\+0.0 to \+100.0\)", result.err), (
        result.err
    )
    assert re.search(r"B grpo +other problems", result.err)
    assert forkwise("report", runs[1].root).code == 0
    for page in (tmp_path / "both.html", runs[1].report):
        assert "<td>aime<td>4<td>2<td>75.0%" in page.read_text()
        assert "2 answers each (temperature 0.6, top-p 0.95)" in page.read_text()


def test_only_the_settings_that_differ_are_listed():
    one = read_config("smoke", ["run.dir=a"])
    other = read_config("smoke", ["stages.grpo.kl=0", "stages.more={kind: sft}", "template.x=''"])
    assert differing_settings([one, one]) == {}
    scored = read_config("smoke", ["benchmarks.aime.problems=aime.csv"])
    assert differing_settings([one, scored]) == {"benchmarks.aime.problems": [None, "aime.csv"]}
    assert differing_settings([one, other]) == {
        "template.x": [None, '""'],
        "stages": ['["sft", "grpo"]', '["sft", "grpo", "more"]'],
        "stages.grpo.kl": ["0.1", "0.0"],
        "stages.more.kind": [None, "sft"],
    }


@pytest.mark.parametrize(
    "setting",
    [
        "task.options.api_key=s3cret",
        "task.options.judge={headers: {Authorization: Bearer s3cret}}",
        "task.options.judges=[{accessToken: s3cret}]",
        "tasks.other.options.HF_TOKEN=s3cret",
        "benchmarks.other.options.url=https://me:s3cret@judge.example/v1",
        "retention.other.options.url=https://judge.example/v1?a=1&sig=s3cret",
        "template.password=s3cret",
        "teacher.url=https://s3cret@teacher.example/v1",
    ],
)
def test_a_secret_is_hidden_but_is_seen_to_differ(setting):
    plain = ["task.options.max_tokens=77", "teacher.key_variable=MY_KEY"]
    configs = [
        read_config("smoke", [each, *plain])
        for each in (setting, setting.replace("s3cret", "s3cret2"))
    ]
    (values,) = differing_settings(configs).values()
    for shown in (*values, public_yaml(configs[0])):
        assert ("s3cret" in shown, "(hidden)" in shown) == (False, True)
    assert all(text in public_yaml(configs[0]) for text in ("max_tokens: 77", "MY_KEY"))


def test_the_page_tells_runs_apart_and_their_text_stays_text(browser, tmp_path, forkwise):
    name = '<img src=x onerror="document.title=1">'
    first = finished(tmp_path / "x" / name, answers())
    second = finished(tmp_path / "y" / name, answers(right="abcd"), f"template.x='{MARKUP}'")
    for number, folder in enumerate((first, second)):
        row = {"reward": number, f"reward/{MARKUP}": 1.0, "validation/accuracy": 0.5}
        log(folder, "grpo", {1: row, 2: row})
    old = copy(RELEASED / "finished", tmp_path / "old")
    runs = [first.root, second.root, old, copy(RELEASED / "paused", tmp_path / "paused")]
    before = [state(run) for run in runs]

    result = forkwise("report", *runs, "--out", out := tmp_path / "new" / "both.html")

    assert (result.out, [state(run) for run in runs]) == (f"{out}\n", before), result.err
    browser.get(out.as_uri())
    assert_inert(browser)
    assert texts(browser, ".run > b") == [f"A: x/{name}", f"B: y/{name}", "C: old", "D: paused"]
    assert "Stage sft is at step 43 of 120" in texts(browser, ".run")[-1]
    assert texts(browser, "#settings tbody tr")[0].split("\t")[:3] == [
        "template.x",
        "not in this run",
        MARKUP,
    ]
    rows = [row.split("\t") for row in texts(browser, "#differences tbody tr")]
    assert rows[0][:4] == ["B grpo", "A grpo", "4", "+50.0 (+0.0 to +100.0)"]
    assert rows[-1][2] == "Not paired, since the problems differ: of 16 and 4, 0 are the same."
    assert "not of seeds" in texts(browser, "#differences")[0]
    assert texts(browser, "#results tbody tr")[3].startswith("B grpo\t100.0%\t5.0\t")
    titles = texts(browser, "#curves figcaption")
    reward = visible(browser, "#curves .plot")[titles.index("Reward")]
    assert [tag.text for tag in visible(reward, ".tag")] == ["A", "B", "C"]
    lines = reward.find_elements("tag name", "polyline")
    assert len({line.value_of_css_property("stroke-dasharray") for line in lines}) == 3
    assert "Accuracy (validation)" in titles


def test_out_replaces_only_an_unchanged_report(tmp_path, forkwise):
    one, other = (new_run(tmp_path / name).root for name in "ab")
    out, before = tmp_path / "page.html", state(one)
    assert [forkwise("report", *runs, "--out", out).code for runs in ([one], [one, other])] == [
        0,
        0,
    ]
    assert "2 runs compared" in out.read_text()
    edit(out)
    (tmp_path / "mine.html").write_text("<!doctype html>")
    Output(tmp_path / "answers.jsonl").write_text("{}\n")
    files = state(tmp_path)
    for arguments, message in [
        ([one, "--out", out], "has changed"),
        ([one, other, "--out", tmp_path / "mine.html"], "not forkwise's own"),
        ([one, other, "--out", tmp_path / "answers.jsonl"], "is not a report"),
        ([one, other, "--out", one / "report.html"], "needs --out FILE"),
        ([one, other], "needs --out FILE"),
        ([one, other / ".." / "a", "--out", tmp_path / "new.html"], "named twice"),
        ([one, tmp_path, "--out", tmp_path / "new.html"], "not a run folder"),
    ]:
        result = forkwise("report", *arguments)
        assert (result.code, message in result.err) == (2, True), result.err
    assert (state(tmp_path), state(one)) == (files, before)
