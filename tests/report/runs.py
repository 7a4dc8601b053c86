"""Made-up run folders, written file by file, so that no test of a report has to train."""

from dataclasses import replace

from forkwise import Branch, spawn
from forkwise.configs.load import read_config, to_yaml
from forkwise.configs.schema import Latency
from forkwise.data.problems import Problem
from forkwise.data.response import build_response
from forkwise.data.rollout import Rollout
from forkwise.data.text import parse
from forkwise.data.trace import Trace
from forkwise.data.vocabulary import Characters
from forkwise.evals.metrics import summarize
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.storage.files import write_rows

MARKUP = '</script></pre></option></title><img src=x onerror="document.title=1">{{ 1 }}'
WORDS = Characters()


def answer(question, width=0, said="so 1", *, gold="1", correct=True, **fields):
    """A rollout that forks into `width` threads, each of which says `said`, as its end does."""
    text = (spawn([Branch(str(n), said, "1") for n in range(width)]) if width else "") + said
    trace = Trace(WORDS.encode("q"), parse(text, WORDS))
    response = build_response(question, trace, WORDS, Latency())
    return Rollout(Problem(question, gold), response, correct, **fields)


def group(question, rewards, wrong=()):
    """One problem's rollouts in a step of GRPO. Those numbered in `wrong` are not correct."""
    mean, one = sum(rewards) / len(rewards), answer(question)
    return [
        replace(one, sample=n, correct=n not in wrong, reward=reward, advantage=reward - mean)
        for n, reward in enumerate(rewards)
    ]


def new_run(root, *settings):
    """The folder of a `smoke` run that has stored its settings and nothing else."""
    root.mkdir(parents=True)
    (folder := RunFolder(root)).config.write_text(
        to_yaml(read_config("smoke", [f"run.dir={root}", *settings]))
    )
    return folder


def log(folder, stage, rows):
    for step, metrics in rows.items():
        folder.metrics_file().append(stage, step, metrics)


def store_samples(folder, stage, split, steps):
    for step, rollouts in steps.items():
        rows = (rollout.to_sample(step) for rollout in rollouts)
        write_rows(folder.samples(stage) / f"{split}-{step}.jsonl", rows)


def finish(folder, stage, rollouts, merged=None, **fields):
    """Record a stage and its merge as evaluated. By default both gave the same answers."""
    kind, merge = folder.stored_config().stages[stage].kind, {"method": "sum", "step": 1}
    entries = {
        stage: (rollouts, {"kind": kind, "data": "", **fields}),
        f"{stage}-merged": (merged or rollouts, {"kind": "merge", "merge": merge}),
    }
    for name, (answers, entry) in entries.items():
        write_rows(folder.rollouts(name), map(Rollout.to_json, answers))
        folder.record(name, **entry, eval=summarize(answers), seconds=60)


def visible(browser, selector):
    return [
        found for found in browser.find_elements("css selector", selector) if found.is_displayed()
    ]


def texts(browser, selector):
    """The text of each match, with a tab between the cells of a table's row."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText ?? e.textContent)"
    )
    return browser.execute_script(script, selector)


def assert_inert(browser):
    """Check that the open page made no element of `MARKUP`, logged nothing and loaded nothing."""
    assert (browser.find_elements("tag name", "img"), browser.get_log("browser")) == ([], [])
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.title.endswith(": forkwise report")
