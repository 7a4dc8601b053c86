"""Measure what a merge by activations costs: SmolLM2's SFT stage, and a block of Qwen3-8B's shape.

It reads the run with no merge that smollm2.py leaves in runs/smollm2-merges, and uses two threads.
The peak memory is read from Linux's /proc. The figures go to results/merge_cost.json.
"""

import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from compare_merges import train_ways
from experiment import Figures, argument_parser, write_results
from retention import held_out_texts, passage_losses, share_of_way
from smollm2 import SEED, SETTINGS, problems_of
from transformers import AutoConfig, AutoModelForCausalLM

from forkwise import Reasoner
from forkwise.cli.merge import merge
from forkwise.configs.schema import Config, Merge, Threads
from forkwise.data.trace import Span, Thread, Trace
from forkwise.evals.likelihood import trace_loss
from forkwise.launch.planner.merge import merge_plan
from forkwise.launch.planner.sizes import sizes_of
from forkwise.merge.activations import moments
from forkwise.merge.activations.fit import Fit, FitPlan
from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.models.shapes import HUB_SHAPES
from forkwise.storage.shards import write_weights
from forkwise.tasks.synthesis.synthesize import synthesize

GIB, THREADS = 2**30, 2
# SmolLM2's MLP is then cut into three blocks, as Qwen3-8B's is, and its other inputs stay whole.
NARROW = 576
WIDE = HUB_SHAPES["Qwen/Qwen3-8B"] | {"num_hidden_layers": 1, "vocab_size": 4096}
WIDE_TOKENS, WIDE_LENGTH = 4096, 512


def in_new_process(work: Callable[..., float | None], *arguments: object) -> Figures:
    """Time a function with its process's start, unless it returns its own seconds."""
    os.environ["OMP_NUM_THREADS"] = str(THREADS)
    began = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(with_peak, work, *arguments).result()
    return {"seconds": seconds or time.perf_counter() - began, "peak_gib": peak / GIB}


def with_peak(work: Callable[..., float | None], *arguments: object) -> tuple[float | None, int]:
    result, status = work(*arguments), Path("/proc/self/status").read_text()
    return result, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def merge_sft(run: Path, out: Path, block_width: int) -> None:
    moments.MAX_WIDTH = block_width
    stage, traces = str(run / "stages/sft/model"), str(run / "traces/sft.jsonl")
    merge(str(run / "initial"), [stage], out, [traces], device="cpu")


def smollm2(run: Path, scratch: Path) -> dict[str, Figures]:
    widths = {"Whole moments": moments.MAX_WIDTH, "The MLP's in three blocks": NARROW}
    models = {name: scratch / str(width) for name, width in widths.items()}
    table = {name: in_new_process(merge_sft, run, models[name], widths[name]) for name in widths}
    models["No merge"], table["No merge"] = run / "stages/sft/model", {}
    problems, prose = problems_of(run), held_out_texts()["prose"]
    rules = Reasoner(run / "initial").inference.threads
    traces = synthesize(problems.task, problems.test[:48], 0.6, rules, Random(SEED)).traces
    before, after = (
        fmean(passage_losses(Reasoner(model), prose))
        for model in (run / "initial", models["No merge"])
    )
    base, exact = (open_checkpoint(folder) for folder in (run / "initial", models["Whole moments"]))

    def distance(model: Path) -> float:
        other = open_checkpoint(model)
        norms = [(other.read(key) - exact.read(key)).norm() for key in base.entries]
        return float(torch.stack(norms).norm())

    for name, model in models.items():
        reasoner = Reasoner(model)
        table[name] |= {
            "won_back": share_of_way(after, fmean(passage_losses(reasoner, prose)), before),
            "loss": trace_loss(reasoner, traces),
            "error": distance(model) / distance(run / "initial"),
        }
    return table


def write_wide_pair(folder: Path) -> None:
    torch.manual_seed(SEED)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**WIDE))
    model.save_pretrained(folder / "old")
    for parameter in model.parameters():
        parameter.data += 0.002 * torch.randn_like(parameter)
    model.save_pretrained(folder / "new")


def fit_wide_block(folder: Path) -> float:
    """Fit the model of one block on random tokens, and return the seconds until its LM head."""
    rng, rows, ended = Random(SEED), WIDE["vocab_size"], list[float]()

    def texts(tokens: range) -> list[Trace]:
        ids = [tuple(rng.choices(tokens, k=WIDE_LENGTH)) for _ in range(WIDE_TOKENS // WIDE_LENGTH)]
        return [Trace(each[:1], Thread((Span(each[1:], sampled=True),))) for each in ids]

    update = Update("stage", open_checkpoint(folder / "old"), open_checkpoint(folder / "new"))
    sides = texts(range(rows // 2)), texts(range(rows))
    fit = Fit(FitPlan(update, *sides, None, Merge.strength, (), torch.device("cpu")), folder)
    began = time.perf_counter()
    write_weights(fit.tensors(lambda *_: ended.append(time.perf_counter())), folder)
    return ended[0] - began


def wide_block(scratch: Path) -> Figures:
    write_wide_pair(scratch)
    config = Config(merge=Merge(tokens=WIDE_TOKENS), threads=Threads(max_tokens=WIDE_LENGTH))
    plan = merge_plan(config, sizes_of(AutoConfig.for_model(**WIDE)))
    assert plan
    planned = (plan["device_bytes"] + plan["host_bytes"]) / GIB
    return in_new_process(fit_wide_block, scratch) | {"tokens": WIDE_TOKENS, "planned_gib": planned}


def main() -> int:
    run = train_ways("smollm2", "smollm2-merges", [], *SETTINGS)["none"]
    torch.set_num_threads(THREADS)
    with TemporaryDirectory(dir=run.parent) as scratch:
        stage, wide = smollm2(run, Path(scratch)), wide_block(Path(scratch))
    goal = "SmolLM2's stage merges in 3 minutes, with its sampling and its check."
    tables = {"smollm2": stage, "wide": {"Qwen3-8B": wide}}
    return write_results(
        "merge_cost", [SEED], tables, {goal: stage["Whole moments"]["seconds"] <= 180}
    )


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
