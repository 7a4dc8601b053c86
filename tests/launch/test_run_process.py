"""`forkwise.run`, and what it and `forkwise.evaluate` leave of the process that calls them."""

import asyncio
import io
import json
import logging
import os
import pickle
import random
import re
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import forkwise
from forkwise.launch import run_process
from forkwise.launch.run import PAUSED
from forkwise.launch.run_folder.folder import RunFolder
from tests.commands import read_rows, read_stages
from tests.launch.folders import copy

PAGE = Path(__file__).parents[2] / "docs/python.md"
UNGUARDED = """
import forkwise
print("started")
result = forkwise.run("recipe.yaml", "launch.ranks=2")
print(result.to_json()["stages"][0]["sharding"]["ranks"])
"""
WAITING = """
import os, sys, time
print(os.getpid(), file=sys.stderr, flush=True)
time.sleep(600)
"""


def process_state():
    return [
        dict(os.environ),
        Path.cwd(),
        [*sys.path],
        [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))],
        [os.fstat(descriptor).st_ino for descriptor in (0, 1, 2)],
        [[*logging.getLogger(name).handlers] for name in ("", "forkwise")],
        transformers.logging.get_verbosity(),
        transformers.logging.is_progress_bar_enabled(),
        random.getstate(),
        torch.get_rng_state().tolist(),
    ]


def test_the_manuals_examples_run_as_in_a_notebook_and_change_nothing(
    smoke, tmp_path, monkeypatch, capfd
):
    """A notebook has a running event loop, and streams with no descriptors behind them."""
    monkeypatch.chdir(tmp_path)
    copy(smoke, Path("runs/smoke"))
    transformers.logging.set_verbosity_warning()
    transformers.logging.enable_progress_bar()
    printed, out, err = [], io.StringIO(), io.StringIO()
    names = {"print": lambda *values: printed.append(" ".join(map(str, values)))}

    async def notebook():
        before = process_state()
        for cell in re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text()):
            exec(cell, names)
            assert process_state() == before

    capfd.readouterr()
    with redirect_stdout(out), redirect_stderr(err):
        asyncio.run(notebook())
    assert (out.getvalue(), capfd.readouterr().out) == ("", "")
    assert all(text in err.getvalue() for text in ("The run is finished", "32/32"))
    assert f"# {printed[-1]}\n" in PAGE.read_text()
    result, last = names["result"], read_stages(smoke)[-1]
    assert (result.evaluation.to_json(), len(names["rewards"])) == (last["eval"], 3)
    rows = read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")
    assert [each.response.text for each in result.evaluation.rollouts] == [r["text"] for r in rows]
    assert [each.samples for each in names["table"].values()] == [8, 2]


@pytest.mark.slow
def test_a_script_with_no_guard_runs_once_on_two_ranks(smoke, tmp_path):
    recipe = {
        "model": {"name": str(smoke / "model")},
        "task": {"options": {"terms": [2, 3], "heavy": [2, 3]}},
        "stages": {"sft": {"kind": "sft", "steps": 1}},
        "eval": {"problems": 1},
        "wandb": {"mode": "disabled"},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "started\n2\n", done.stderr


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("import forkwise; forkwise.run('smoke')", forkwise.UserError, "Put that call under"),
        ("import os; os.kill(os.getpid(), 9)", forkwise.RankFailure, "killed by signal 9"),
    ],
    ids=["calls run", "dies"],
)
def test_a_module_on_the_callers_path_is_imported_and_its_failure_is_raised(
    tmp_path, monkeypatch, source, error, message
):
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error, match=message):
        forkwise.run("smoke", f"run.dir={tmp_path / 'run'}", "reward.function=mine:reward")


def test_a_paused_run_raises_and_has_no_result(run, monkeypatch):
    monkeypatch.setattr(run_process, "_run_child", lambda *_: PAUSED)
    with pytest.raises(forkwise.Paused, match="same call goes on"):
        forkwise.run("smoke", f"run.dir={run}")
    RunFolder(run).record("grpo-merged", eval=None)
    with pytest.raises(forkwise.UserError, match="is not finished"):
        forkwise.RunResult.load(run)


def test_a_run_that_stopped_after_its_last_evaluation_has_no_result(run):
    RunFolder(run).in_progress.touch()
    with pytest.raises(forkwise.UserError, match="is not finished"):
        forkwise.RunResult.load(run)


def test_what_cannot_work_in_another_process_is_refused(monkeypatch):
    with pytest.raises(forkwise.UserError, match="process of its own"):
        forkwise.run("smoke", "reward.function=__main__:reward")
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    with pytest.raises(forkwise.UserError, match="starts its own ranks"):
        forkwise.run("smoke")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_run_ends_with_its_caller(tmp_path, ending):
    (tmp_path / "waiting.py").write_text(WAITING)
    program = (
        "import forkwise, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "forkwise.run('smoke', 'reward.function=waiting.py:reward')"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, stderr=subprocess.PIPE
    ) as caller:
        child = psutil.Process(int(caller.stderr.readline()))
        caller.send_signal(ending)
        assert caller.wait() == -ending
    for _ in range(600):  # an orphan may stay a zombie, which `wait` takes for running
        if not psutil.wait_procs([child], 0.1)[1] or child.status() == psutil.STATUS_ZOMBIE:
            return
    pytest.fail("the run has outlived its caller")


def test_a_result_never_shows_the_rollouts_of_a_later_run(run):
    result = forkwise.RunResult.load(run)
    (file := run / "stages/grpo-merged/rollouts.jsonl").write_text(file.read_text() + " ")
    with pytest.raises(forkwise.UserError, match="has changed since"):
        result.evaluation.rollouts[0]


def test_a_result_holds_no_tokens_and_its_rollouts_outlive_a_pickle(smoke):
    rollouts = forkwise.RunResult.load(smoke).evaluation.rollouts
    texts = [row["text"] for row in read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")]
    assert [each.response.text for each in rollouts[-2:]] == texts[-2:]
    assert "ids=" not in repr(rollouts[0])
    assert b"Span" not in (stored := pickle.dumps(rollouts))
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[0].response.text, end='')"
    assert (
        subprocess.check_output([sys.executable, "-c", program], input=stored).decode() == texts[0]
    )


def test_the_package_imports_nothing_and_its_names_are_no_modules():
    program = "import forkwise, sys; print([m for m in sys.modules if m.startswith('forkwise.')])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    assert all(callable(getattr(forkwise, name)) for name in forkwise.__all__)
