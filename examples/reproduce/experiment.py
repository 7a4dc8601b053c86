"""What the scripts share: training a run, reading its folder, and writing a results file."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from forkwise import Problem, Reasoner, Response
from forkwise.data.rollout import Rollout
from forkwise.evals.metrics import accuracy, endings
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.loading import load_run
from forkwise.report.record import StageRecord

ROOT = Path(__file__).resolve().parents[2]
RUNS = ROOT / "runs"
RESULTS = ROOT / "results"

Figures = dict[str, Any]  # the figures of one model or run, by their keys in tables.py
Tables = dict[str, dict[str, Figures]]  # by the table's name, and then by the model's title
Goals = dict[str, bool]  # whether each goal is met, by the sentence that states it

PLAIN_GRPO = "stages.grpo.plan_weight=0"  # no loss on the plan

_LIBRARIES = ("forkwise", "torch", "transformers", "trl")
_BATCH_SIZE = 125


def argument_parser(description: str | None) -> ArgumentParser:
    return ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)


def use_one_thread() -> None:
    """Limit this process and its children to one thread, since the count changes the rounding."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def fast_training() -> list[str]:
    """The setting that trains in bfloat16, on a processor that has instructions for it."""
    return ["engine.dtype=bfloat16"] if re.search(r"\b(avx512|amx)_bf16\b", _cpu_info()) else []


def forkwise(*arguments: str | Path) -> str:
    """Run a forkwise command and return its output. If it fails, end with its exit status."""
    command = [sys.executable, "-m", "forkwise", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def train(recipe: str | Path, name: str, *settings: str) -> Path:
    """Run a recipe in runs/<name> and return that folder. A finished run is left as it is."""
    use_one_thread()
    print(forkwise("run", recipe, f"run.dir={RUNS / name}", *settings), flush=True)
    return RUNS / name


def read_stages(run: Path) -> dict[str, StageRecord]:
    """Read the summary, the test rollouts and the training metrics of each stage of a run."""
    return {stage.name: stage for stage in load_run(RunFolder(run)).stages}


def trained_questions(*runs: Path) -> set[str]:
    """Read the question of every SFT trace of the runs."""
    files = [file for run in runs for file in run.glob("traces/*.jsonl")]
    return {json.loads(row)["question"] for file in files for row in file.read_bytes().splitlines()}


def answer(reasoner: Reasoner, problems: Sequence[Problem]) -> list[Response]:
    """Have a model answer the problems greedily."""
    return reasoner.generate_batch([p.question for p in problems], batch_size=_BATCH_SIZE)


def outcomes(rollouts: Sequence[Rollout]) -> Figures:
    """Summarize how the judged answers of one model ended, and how long they were."""
    ended = endings(rollouts)
    return {
        "problems": len(rollouts),
        "correct": accuracy(rollouts),
        "complete": ended["complete_rate"],
        "forked": fmean(bool(rollout.response.widths) for rollout in rollouts),
        "truncated": ended["truncation_rate"],
        "critical_path": fmean(rollout.response.critical_path for rollout in rollouts),
        "total_tokens": fmean(rollout.response.total_tokens for rollout in rollouts),
    }


def training_figures(stages: Mapping[str, StageRecord]) -> Figures:
    """Summarize a run's training: its SFT data, its time, and how far sampler and trainer part."""
    traces = stages["sft"].summary["traces"]
    return {
        "traces": traces["kept"],
        "forked_traces": traces["forked"],
        "logprob_gap": max(step["logprob_gap"] for step in stages["grpo"].metrics),
        "minutes": sum(stage.summary["seconds"] for stage in stages.values()) / 60,
    }


def report_goals(goals: Goals) -> bool:
    """Print whether each goal is met, and return whether all of them are."""
    for goal, met in goals.items():
        print("met:   " if met else "MISSED:", goal)
    return all(goals.values())


def write_results(
    name: str, seeds: Sequence[int], tables: Tables, goals: Goals, arguments: Sequence[str] = ()
) -> int:
    """Write results/<name>.json, and return the script's exit status: 1 if a goal is missed.

    The file is public, so `arguments` must hold no path of the machine that ran the script.
    """
    results = {
        "command": shlex.join(["python", f"examples/reproduce/{name}.py", *arguments]),
        "seeds": list(seeds),
        "hardware": {"device": _device_name(), "threads": torch.get_num_threads()},
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        "figures": _rounded(tables),
        "goals": {goal: "met" if met else "missed" for goal, met in goals.items()},
    }
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps(results, indent=2, allow_nan=False) + "\n")
    all_met = report_goals(goals)
    print(f"The figures are in {path}. `make tables` puts them into the docs.")
    return 0 if all_met else 1


def _device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    found = re.search(r"model name\s*: (.+)", _cpu_info())
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _cpu_info() -> str:
    return info.read_text() if (info := Path("/proc/cpuinfo")).exists() else ""


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
