"""`report.html`, in headless Chromium."""

import json
import shutil
import threading

import pytest
from selenium.webdriver.support.select import Select

from forkwise import Branch, race
from forkwise.cli.report import report
from forkwise.configs.schema import Latency
from forkwise.data.response import build_response
from forkwise.data.text import parse
from forkwise.data.trace import Trace
from forkwise.data.vocabulary import Characters
from forkwise.launch.run_folder.loading import load_run
from forkwise.report.html.page import report_page
from forkwise.storage import ownership
from forkwise.storage.files import write_rows
from tests.commands import read_rows, read_stages
from tests.report.runs import (
    MARKUP,
    answer,
    assert_inert,
    finish,
    group,
    log,
    new_run,
    store_samples,
    texts,
    visible,
)


def test_a_run_writes_a_page_that_stands_alone(browser, smoke, tmp_path):
    browser.get(shutil.copy(smoke / "report.html", tmp_path / "alone.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    for line, stage in zip(visible(browser, "#stages tbody tr"), read_stages(smoke), strict=True):
        figures = f"{stage['eval']['accuracy']:.1%} {stage['eval']['critical_path']:.1f}"
        assert line.text.startswith(f"{stage['name']} {figures}")
    assert texts(browser, "#curves figcaption")[:3] == ["Loss", "Reward", "Accuracy"]
    assert len(visible(browser, "#comparisons .plot")) == len(visible(browser, "#merges svg")) == 2
    assert "Before RL (sft-merged)" in visible(browser, "#comparisons")[0].text

    rows = {row["question"]: row for row in read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")}
    shown = set()
    for index in range(3):
        Select(browser.find_element("id", "problem")).select_by_index(index)
        (question,) = visible(browser, "#traces .question")
        row, trace = rows[question.text.splitlines()[0]], visible(browser, "#traces .trace")[0]
        assert len(visible(trace, ".lane")) == 1 + sum(row["widths"])
        lengths = [bar.get_attribute("title").split()[0] for bar in visible(trace, ".critical")]
        assert sum(map(int, lengths)) == row["critical_path"]
        shown.add(row["question"])
    assert len(shown) == 3


def test_a_race_shows_its_cancelled_thread_and_all_text_stays_text(browser, run, forkwise):
    words = Characters()
    text = race([Branch("a", MARKUP, None, cancelled=True), Branch("b", "y" * 99, "1")]) + "so 1"
    response = build_response(
        MARKUP, Trace(words.encode("q"), parse(text, words)), words, Latency()
    )
    judged = {"answer": MARKUP, "difficulty": MARKUP, "correct": True, "sample": 0}
    for path in run.glob("stages/*/rollouts.jsonl"):
        write_rows(path, [response.to_json() | judged] * 16)
    conflicts = run / "stages/grpo-merged/conflicts.json"
    conflicts.write_text(conflicts.read_text().replace("up_proj", json.dumps(MARKUP)[1:-1]))
    run = run.rename(run.with_name("<img src=x>"))

    assert forkwise("report", run).out == f"{run / 'report.html'}\n"

    browser.get((run / "report.html").as_uri())
    assert browser.title == "<img src=x>: forkwise report"
    assert (browser.find_elements("tag name", "img"), browser.get_log("browser")) == ([], [])
    assert visible(browser, "#traces .question")[0].text == f"{MARKUP}\nGold answer: {MARKUP}"
    _, lost, won = visible(visible(browser, "#traces .trace")[0], ".lane")
    assert ("cancelled" in lost.text, MARKUP in lost.text, visible(lost, ".critical")) == (
        True,
        True,
        [],
    )
    (short,), (long,) = visible(lost, ".bar"), visible(won, ".critical")
    assert short.rect["x"] == long.rect["x"]
    assert short.rect["width"] / long.rect["width"] == pytest.approx(len(MARKUP) / 102, abs=0.02)


def test_an_unfinished_run_has_a_report_too(run, forkwise):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"stages": summary["stages"][:1]}))
    assert forkwise("report", run).code == 0
    assert "The run is not finished" in (run / "report.html").read_text()
    (run / "summary.json").unlink()
    assert "summary.json is missing" in forkwise("report", run).err


def test_a_first_stage_reports_while_it_trains_and_its_names_stay_text(browser, tmp_path, forkwise):
    folder = new_run(tmp_path / "run", "stages.sft.steps=9")
    log(folder, "sft", {0: {"validation/accuracy": 0.25}})
    for step, score in enumerate([None, 0.75, None, 0.5], 1):
        row = {"reward": -step, "accuracy": 0.5, "kl": float("nan") if step > 2 else 0.1}
        row |= {"validation/accuracy": score, f"reward/{MARKUP}": step} if score else {}
        log(folder, "sft", {step: row})
    with folder.metrics.open("a") as file:
        file.write('{"format_version": 1, "stage": "sft", "st')
    (folder.checkpoints("sft") / "best-2").mkdir(parents=True)
    trees = {step: [answer(MARKUP, step, MARKUP + "!" * step, gold=MARKUP)] for step in (0, 2, 4)}
    store_samples(folder, "sft", "validation", trees)
    hacked = answer(MARKUP, 0, MARKUP, correct=False, reward=2, advantage=0.5)
    honest = answer(MARKUP, 2, sample=1, reward=1, advantage=-0.5, reward_parts={MARKUP: 0.25})
    failed = answer(MARKUP, correct=None, sample=2, reward=9, unscored="the judge timed out")
    store_samples(folder, "sft", "train", {4: [hacked, honest, failed]})

    with folder.locked():
        assert forkwise("report", folder.root).code == 0

    browser.get(folder.report.as_uri())
    assert_inert(browser)
    assert "Stage sft is at step 4 of 9." in texts(browser, "main > p")[0]
    _, part, _, kl = texts(browser, "#curves figcaption")
    assert (part[:70], kl) == (f"Reward part: {MARKUP}"[:70], "KL 2 not finite, from step 3")
    reward, _, accuracy, _ = visible(browser, "#curves .plot")
    assert all(reward.rect["y"] < dot.rect["y"] for dot in visible(reward, "circle"))
    dots = [(d.get_attribute("cx"), d.get_attribute("cy")) for d in visible(accuracy, ".s0 circle")]
    (ring,) = visible(accuracy, ".best")
    assert (len(dots), dots[1]) == (3, (ring.get_attribute("cx"), ring.get_attribute("cy")))
    assert float(dots[0][1]) > float(dots[2][1]) > float(dots[1][1])

    steps = visible(browser, ".history .trace")
    assert [step.text.split(":")[0] for step in steps] == ["Step 0", "Step 2 (best)", "Step 4"]
    assert [len(visible(step, ".lane")) for step in steps] == [1, 3, 5]
    assert texts(browser, ".history .said")[0] == MARKUP
    assert texts(browser, ".group .question") == [f"{MARKUP}\nGold answer: 1"]
    head, *rows = (row.split("\t") for row in texts(browser, ".group tr"))
    assert (head[4][:30], rows[0][-1]) == (MARKUP[:30], MARKUP)
    assert [row[:5] for row in rows] == [
        ["0", "wrong", "2.000", "+0.500", "n/a"],
        ["1", "right", "1.000", "-0.500", "0.250"],
        ["2", "not judged", "no score", "+0.000", "n/a"],
    ]


def test_a_report_command_leaves_alone_the_draft_of_the_runs_own_report(tmp_path, monkeypatch):
    folder, digest = new_run(tmp_path / "run"), ownership.digest
    command = threading.Thread(target=report, args=[[folder.root]])
    report_page(load_run(folder))  # so that the command has nothing slow left to import

    def with_draft_written(path):
        if not command.ident:
            command.start()
            command.join(0.5)
        return digest(path)

    monkeypatch.setattr(ownership, "digest", with_draft_written)
    folder.write_report("the run's page")
    command.join()
    assert "No step has been logged yet" in folder.report.read_text()
    assert folder.output(folder.report).owns()


def test_a_run_with_no_step_or_no_recurring_problem_says_so(tmp_path, forkwise):
    folder = new_run(tmp_path / "run")
    assert forkwise("report", folder.root).code == 0
    assert "No step has been logged yet" in folder.report.read_text()
    log(folder, "grpo", {1: {"reward": 0.0}, 2: {"reward": 0.0}})
    store_samples(folder, "grpo", "train", {n: group(f"q{n}\ud800", [0, 0]) for n in (1, 2)})
    assert forkwise("report", folder.root).code == 0
    assert "stages.grpo.eval_every" in folder.report.read_text()


def test_several_samples_of_a_problem_count_as_one_problem(tmp_path, forkwise):
    folder = new_run(tmp_path / "run", "eval.samples=4")
    rollouts = [answer(q, sample=n, correct=q + str(n) == "a0") for q in "ab" for n in range(4)]
    finish(folder, "sft", rollouts)
    assert forkwise("report", folder.root).code == 0
    page = folder.report.read_text()
    wanted = ("to 2 test problems", "4 answers each", "avg@4</small><b>12.5%", "pass@4 50.0%")
    assert [text for text in wanted if text not in page] == []
    write_rows(folder.rollouts("sft"), [rollout.to_json() for rollout in rollouts[:2]])
    assert "rows are missing" in forkwise("report", folder.root).err
