"""The parts of gpu_check.py. With no GPU, each runs the same code at a tiny size.

Usage: python examples/reproduce/gpu_parts.py PART FILE

A part gives its figures and a list of what is wrong with them, and these are written to FILE.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from xml.etree import ElementTree

import torch
from experiment import ROOT, Figures, forkwise, read_stages
from transformers import AutoConfig, AutoModelForCausalLM

from forkwise.bench.subject import Subject
from forkwise.configs.schema import Engine, Sharding
from forkwise.engine.decoder import Request
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.precision import best_device, compute_dtype, move_to_device
from forkwise.models.shapes import SHAPES

ON_GPU = torch.cuda.is_available()
MAX_GAP = 1.0  # in bfloat16. A wrong mask or position gives several times as much.
MAX_SHORTFALL = 0.1  # of the planner's estimate. One that is too high ends no run.

Report = tuple[Figures, list[str]]


def tests() -> Report:
    """Run the tests that are marked `gpu`. Other files may need what this machine lacks."""
    files = [f for f in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in f.read_text()]
    chosen = ["-m", "gpu"] if ON_GPU else ["-k", "test_rows_take_few_lengths"]
    workers = ["-n", "4"] if ON_GPU and find_spec("xdist") else []  # most of the time is compiling
    report = Path(tempfile.mkdtemp(), "tests.xml")
    command = [sys.executable, "-m", "pytest", *chosen, *workers, f"--junitxml={report}", *files]
    code = subprocess.run(command).returncode
    cases = [*ElementTree.parse(report).iter("testcase")]
    faults = [
        f"{case.get('name')}: {kind}"
        for case in cases
        for kind in ("failure", "error", "skipped")
        if case.find(kind) is not None
    ]
    return {"tests": len(cases)}, faults or [f"pytest's exit status is {code}"] * bool(code)


def run(*settings: str) -> Report:
    """Run SFT, GRPO, their merges and evaluations in bfloat16, with heads that vLLM takes."""
    folder = Path(tempfile.mkdtemp(), "run")
    common = ["engine.dtype=bfloat16", "wandb.mode=disabled", "model.scratch.width=128"]
    common += ["stages.sft.learning_rate=3e-3"]
    tiny = ["stages.sft.steps=20", "stages.grpo.steps=2", "eval.problems=2"]
    forkwise("run", "smoke", f"run.dir={folder}", *common, *([] if ON_GPU else tiny), *settings)
    stages = read_stages(folder)
    losses = [step["loss"] for step in stages["sft"].metrics]
    gap = max(step["logprob_gap"] for step in stages["grpo"].metrics)
    figures = {"first_loss": losses[0], "last_loss": fmean(losses[-5:]), "logprob_gap": gap}
    holds = {
        "SFT did not lower its loss by a quarter": figures["last_loss"] < 0.75 * losses[0],
        f"the sampler's and the trainer's logprobs differ by {gap:.2g}": gap < MAX_GAP,
    }
    return figures, [fault for fault, held in holds.items() if not held]


def peaks() -> Report:
    """Compare the planner with the peaks of SFT and GRPO, on six layers of Qwen3-1.7B."""
    from memory import GRPO, SFT, planned_and_measured  # only this part needs the trainers

    multiprocessing.set_forkserver_preload([])  # this module uses CUDA, which rules out a fork
    shape = SHAPES["qwen3-1.7b"] | {"num_hidden_layers": 6} if ON_GPU else SHAPES["tiny"]
    sharding = Sharding(zero=3 if find_spec("deepspeed") else 0, recompute=True)
    stages = (SFT, 16_384 if ON_GPU else 400), (GRPO, 4096 if ON_GPU else 400)
    figures = {s.kind: planned_and_measured(shape, s, n, sharding=sharding) for s, n in stages}
    # A tiny model's tensors are lost among a process's other memory.
    short = [kind for kind, row in figures.items() if ON_GPU and row["error"] < -MAX_SHORTFALL]
    return figures, [f"{kind} took more memory than was planned" for kind in short]


def long_contexts() -> Report:
    """Time a decoding step on four layers of Qwen3-8B, with long contexts and with none."""
    shape = SHAPES["qwen3-8b" if ON_GPU else "tiny"] | {"num_hidden_layers": 4, "vocab_size": 512}
    engine, words = Engine(cache_tokens=2**19), Subject("tiny", Engine()).vocabulary
    with best_device():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).eval()
    use_tree_attention(model)
    move_to_device(model, compute_dtype(engine), best_device())
    decoder = LocalDecoder(model, words, engine=engine)

    def step_seconds(episodes: int, keys: int) -> float:
        contexts = [decoder.open((1,) * keys) for _ in range(episodes)]
        for episode, context in enumerate(contexts):
            decoder.submit(context, Request((), 1000, (), episode=episode))
        seconds = []
        for _ in range(50):
            start = time.perf_counter()
            decoder.advance()
            seconds.append(time.perf_counter() - start)
        for context in contexts:
            decoder.close(context)
        return median(seconds)

    key_bytes = 2 * 4 * shape["num_key_value_heads"] * shape["head_dim"] * model.dtype.itemsize
    figures = {}
    for episodes, keys in ((1, 32_000), (32, 8000)) if ON_GPU else ((2, 500),):
        short, long = step_seconds(episodes, 1), step_seconds(episodes, keys)
        figures[f"{episodes} x {keys} keys"] = {
            "step_ms": 1000 * long,
            "step_ms_with_no_keys": 1000 * short,
            "kv_gb": episodes * keys * key_bytes / 1e9,
        }
    return figures, []


def bench(model: str, *entries: str) -> Report:
    """Run entries of the benchmark, which fails if forkwise and its baseline disagree."""
    options = ["--model", model if ON_GPU else "tiny", "--repeats", "1", "--json"]
    return json.loads(forkwise("bench", *entries, *options)), []


PARTS = {
    "tests": tests,
    "run": run,
    "run_deepspeed": partial(run, "sharding.zero=3"),
    "run_vllm": partial(run, "vllm.mode=colocate"),
    "memory": peaks,
    "long_contexts": long_contexts,
    "bench_decoding": partial(bench, "qwen3-1.7b", "threads", "rollout"),
    "bench_training": partial(bench, "smollm2-135m", "train"),
}

if __name__ == "__main__":
    part, file = sys.argv[1:]
    Path(file).write_text(json.dumps(PARTS[part]()))
