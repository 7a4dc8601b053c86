"""Standard output holds a command's result alone."""

import json
import os
import subprocess
import sys

import pytest

NOISY = """
import atexit, ctypes, os, subprocess, sys
from forkwise.tasks.builtin.powers import Powers

print("noise on import")

class Noisy(Powers):
    def __init__(self, **options):
        super().__init__()
        print("noise from print")
        sys.__stdout__.write("noise from the first stream\\n")
        os.write(1, b"noise from the descriptor\\n")
        subprocess.run(["echo", "noise from a child"])
        {late}
"""
LATE = 'ctypes.CDLL(None).puts(b"noise from C"); atexit.register(print, "noise at exit")'


def noisy_task(folder, late=""):
    (folder / "noisy.py").write_text(NOISY.format(late=late))
    return f"{folder / 'noisy.py'}:Noisy"


def command(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        [sys.executable, "-m", "forkwise", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment | {"WANDB_MODE": "offline"},
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_benchmark_that_starts_the_trainers_prints_json_alone():
    done = command("bench", "step", "--json", "--model", "tiny", "--repeats", 1)
    assert list(json.loads(done.stdout)) == ["step"]


@pytest.mark.slow
def test_whatever_a_task_prints_goes_to_standard_error(smoke, tmp_path):
    task = noisy_task(tmp_path, LATE)
    done = command("eval", smoke / "model", task, "--limit", 2, "--json")
    assert json.loads(done.stdout)["problems"] == 2
    assert len({line for line in done.stderr.splitlines() if line.startswith("noise")}) == 7


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ("synth smoke run.dir={folder}/run task.name={task} stages.sft.steps=1", "sft.jsonl"),
        ("plan smoke task.name={task} --json", '"fits"'),
        ("inspect {smoke}/traces/sft.jsonl --task {task}", "with a fork"),
    ],
    ids=["synth", "plan", "inspect"],
)
def test_other_commands_keep_a_result_apart_too(smoke, tmp_path, forkwise, arguments, result):
    filled = arguments.format(folder=tmp_path, task=noisy_task(tmp_path), smoke=smoke)
    done = forkwise(*filled.split())
    assert (done.code, result in done.out, "noise" in done.out) == (0, True, False), done.err
    assert "noise from a child" in done.err


def test_help_is_a_result(forkwise):
    assert "--gguf" in forkwise("export", "--help").out
