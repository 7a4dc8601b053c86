"""`report.html`, in headless Chromium."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from forkwise import Branch, race
from forkwise.configs.schema import Latency
from forkwise.data.response import build_response
from forkwise.data.text import parse
from forkwise.data.trace import Trace
from forkwise.data.vocabulary import Characters
from forkwise.storage.files import write_rows
from tests.commands import read_rows, read_stages

MARKUP = '</script></pre></option><img src=x onerror="document.title=1">{{ 1 }}'
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking"
FLAGS += " disable-component-update disable-sync window-size=1200,900"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("no chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    root = ["no-sandbox"] * (os.geteuid() == 0)
    for flag in [*FLAGS.split(), *root, f"user-data-dir={tmp_path_factory.mktemp('chromium')}"]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def visible(browser, selector):
    return [
        found for found in browser.find_elements("css selector", selector) if found.is_displayed()
    ]


def test_a_run_writes_a_page_that_stands_alone(browser, smoke, tmp_path):
    browser.get(shutil.copy(smoke / "report.html", tmp_path / "alone.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    for line, stage in zip(visible(browser, "#stages tbody tr"), read_stages(smoke), strict=True):
        figures = f"{stage['eval']['accuracy']:.1%} {stage['eval']['critical_path']:.1f}"
        assert line.text.startswith(f"{stage['name']} {figures}")
    assert len(visible(browser, "#curves svg")) == 4
    assert len(visible(browser, "#comparisons svg")) == len(visible(browser, "#merges svg")) == 2
    assert "Before RL (sft-merged)" in visible(browser, "#comparisons")[0].text

    rows = {row["question"]: row for row in read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")}
    shown = set()
    for index in range(3):
        Select(browser.find_element("id", "problem")).select_by_index(index)
        (question,) = visible(browser, ".question")
        row, trace = rows[question.text.splitlines()[0]], visible(browser, ".trace")[0]
        assert len(visible(trace, ".lane")) == 1 + sum(row["widths"])
        assert sum(int(bar.text) for bar in visible(trace, ".critical")) == row["critical_path"]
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
    assert visible(browser, ".question")[0].text == f"{MARKUP}\nGold answer: {MARKUP}"
    _, lost, won = visible(visible(browser, ".trace")[0], ".lane")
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
    assert "no stage has been evaluated" in forkwise("report", run).err
