"""`make gpu-check`, run on the CPU at a tiny size."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[1]

with patch.object(sys, "path", [str(ROOT / "examples" / "reproduce"), *sys.path]):
    import gpu_check

# Stands in for gpu_parts.py, with one part for each way to end.
PARTS = """
import json, subprocess, sys, time
part, file = sys.argv[1:]
if part == "tests":
    open("/nowhere/at/all/weights.bin")
if part == "run":
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid)
    time.sleep(99)
json.dump([{"x": 1 / 3, "y": float("nan")}, ["too much"] * (part == "memory")], open(file, "w"))
"""


def make(*arguments):
    command = ["make", "gpu-check", "VENV=none", f"PYTHON={sys.executable}", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_with_no_gpu_it_refuses(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no CUDA GPU"):
        gpu_check.main([], 1, None)


def test_a_failed_part_fails_the_check_and_hides_no_other(tmp_path, monkeypatch):
    (tmp_path / "gpu_parts.py").write_text(PARTS)
    monkeypatch.setattr(gpu_check, "HERE", tmp_path)
    monkeypatch.setitem(gpu_check.NEEDS, "run_vllm", ["absent"])
    assert gpu_check.main([], 0.1, tmp_path) == 1

    parts = json.loads((tmp_path / "gpu-cpu.json").read_text())["parts"]
    assert {name: part["reason"] for name, part in parts.items() if "reason" in part} == {
        "tests": "exit status 1: FileNotFoundError: [Errno 2] No such file or directory: "
        "'weights.bin'",
        "run": "it ran out of time; --minutes gives more",
        "memory": "too much",
        "run_vllm": "absent is not installed",
    }
    assert parts["bench_training"]["outcome"] == "passed"
    assert parts["memory"]["figures"] == {"x": 0.333333, "y": "NaN"}
    left = int((tmp_path / "run.log").read_text())
    assert not psutil.pid_exists(left) or psutil.Process(left).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_every_part_passes_on_a_cpu_and_results_stay_as_they_are(tmp_path):
    before = sorted((ROOT / "results").iterdir())
    done = make(f"ARGS=--cpu {tmp_path} --minutes 60")
    assert done.returncode == 0, done.stdout + done.stderr

    text = (tmp_path / "gpu-cpu.json").read_text()
    stored = json.loads(text)
    outcomes = {name: part["outcome"] for name, part in stored["parts"].items()}
    skipped = {} if find_spec("vllm") else {"run_vllm": "skipped"}
    assert outcomes == dict.fromkeys(gpu_check.PARTS, "passed") | skipped
    assert stored["parts"]["memory"]["figures"]["grpo"]["planned_gib"] > 0
    assert stored["versions"]["trl"]
    assert not re.search(r"""["' =]~?/\w""", text)
    assert sorted((ROOT / "results").iterdir()) == before


def test_on_a_gpu_a_peak_well_above_the_plan_is_a_fault(monkeypatch):
    monkeypatch.syspath_prepend(gpu_check.HERE)
    import gpu_parts

    errors = {"sft": -0.09, "grpo": -0.11}
    monkeypatch.setattr(gpu_parts, "ON_GPU", True)
    monkeypatch.setattr("multiprocessing.set_forkserver_preload", lambda _: None)
    monkeypatch.setattr(
        "memory.planned_and_measured", lambda _, s, *a, **k: {"error": errors[s.kind]}
    )
    assert gpu_parts.peaks()[1] == ["grpo took more memory than was planned"]
