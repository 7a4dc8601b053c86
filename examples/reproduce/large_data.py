"""Measure how soon a run on a large file takes its first step, how soon it resumes, and its memory.

The file holds generated maths traces of about 2,000 tokens, with two forks each. The model is tiny
and has a real model's tokenizer. 100,000 rows need 4 GB of disk. Memory is the sum over the run's
processes, mapped files included. The figures go to results/large_data.json.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psutil
import torch
from experiment import RUNS, Figures, argument_parser, use_one_thread, write_results
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from forkwise import Branch, spawn
from forkwise.data.stored import StoredTraces

SEED = 0
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST_ROWS = 100
PAUSED = 75  # the exit code of a run that was asked to stop
POLL_SECONDS = 0.1
SENTENCES = (
    "Let $x = {a}$ and $y = {b}$. Then the sum of the two quantities is $x + y = {sum}$.",
    "Wait, I should check that again before relying on it: {a} plus {b} does give {sum}.",
    "Substituting into the second equation, we get $\\frac{{{product}}}{{{a}}} = {b}$, as needed.",
    "The product is ${a} \\cdot {b} = {product}$, so every common divisor must divide {product}.",
    "Alternatively, by the triangle inequality the remaining side has a length ≤ {sum}.",
    "Hmm, this case looks harder.\n\nSuppose instead that the polynomial has a root at {a}.",
    "By symmetry, it is enough to count the arrangements in which the first term is larger.",
)


def prose(rng: Random, sentences: int) -> str:
    pairs = ((rng.randint(2, 999), rng.randint(2, 99)) for _ in range(sentences))
    return " ".join(
        rng.choice(SENTENCES).format(a=a, b=b, sum=a + b, product=a * b) for a, b in pairs
    )


def random_row(rng: Random) -> dict[str, str]:
    terms = [rng.randint(100, 99_999) for _ in range(4)]
    cases = [Branch(f"Check the term {term}.", prose(rng, 10), str(term)) for term in terms]
    thinking = prose(rng, 10) + spawn(cases[:2]) + prose(rng, 8) + spawn(cases[2:]) + prose(rng, 9)
    reply = f"{prose(rng, 3)} The answer is \\boxed{{{sum(terms)}}}."
    return {
        "question": f"A sequence has the terms {terms}. {prose(rng, 2)} Find the sum of its terms.",
        "response": f"<think>\n{thinking}\n</think>\n{reply}",
        "answer": str(sum(terms)),
    }


def write_inputs(folder: Path, rows: int) -> None:
    """Write the training and test files, the model and the recipe."""
    rng = Random(SEED)
    for name, count in {"test": TEST_ROWS, "train": rows}.items():
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for _ in range(count):
                print(json.dumps(random_row(rng)), file=file)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=8192,
        eos_token_id=tokenizer.eos_token_id,
        **shape,
    )
    torch.manual_seed(SEED)
    LlamaForCausalLM(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    recipe = {
        "seed": SEED,
        "run": {"dir": "run"},
        "model": {"name": "./base"},
        "task": {"name": "math", "train": "train.jsonl", "test": "test.jsonl"},
        "stages": {"sft": {"kind": "sft", "steps": rows, "batch_size": 1}},
        "wandb": {"mode": "disabled"},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def resident_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += each.memory_info().rss
    return total


def run_one_step(folder: Path) -> tuple[float, int]:
    """Start or resume the run, and pause it after a step. Return its seconds and peak bytes."""
    metrics = folder / "run" / "metrics.jsonl"

    def logged() -> int:
        return metrics.stat().st_size if metrics.exists() else 0

    before, start, seconds, peak = logged(), time.perf_counter(), None, 0
    command = [sys.executable, "-m", "forkwise", "run", "recipe.yaml"]
    with subprocess.Popen(command, cwd=folder) as run:
        process = psutil.Process(run.pid)
        while run.poll() is None:
            peak = max(peak, resident_bytes(process))
            if seconds is None and logged() > before:
                seconds = time.perf_counter() - start
                (folder / "run" / "stop").touch()
            time.sleep(POLL_SECONDS)
    if run.returncode != PAUSED or seconds is None:
        sys.exit(f"The run did not pause after a step, but ended with {run.returncode}.")
    return seconds, peak


def measure(rows: int) -> Figures:
    RUNS.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=RUNS) as name:
        write_inputs(folder := Path(name), rows)
        (seconds, peak), (resume_seconds, resume_peak) = run_one_step(folder), run_one_step(folder)
        (file,) = folder.glob("run/cache/sft-tokens/*/*.arrow")
        lengths = StoredTraces(file).column("length")
        cached = sum(path.stat().st_size for path in folder.glob("run/cache/*/*/*"))
        return {
            "traces": sum(map(bool, lengths)),
            "tokens": sum(lengths) / len(lengths),
            "cores": len(psutil.Process().cpu_affinity()),
            "seconds": seconds,
            "peak_gb": peak / 1e9,
            "resume_seconds": resume_seconds,
            "resume_peak_gb": resume_peak / 1e9,
            "cache_bytes": cached / sum(lengths),
        }


def main(rows: list[int]) -> int:
    use_one_thread()
    few, many = sorted(rows)
    table = {}
    for count in (few, many):
        table[f"{count:,}"] = measure(count)
        print(f"{count:,} rows: {table[f'{count:,}']}", flush=True)
    small, large = table.values()
    goals = {
        f"A run on {many:,} rows takes its first step within 10 minutes.": large["seconds"] < 600,
        "Its processes hold less than 4 GB.": max(large["peak_gb"], large["resume_peak_gb"]) < 4,
        "It resumes within a minute.": large["resume_seconds"] < 60,
        f"{many / few:g} times the rows cost at most {many / few:g} times the time.": (
            large["seconds"] <= many / few * small["seconds"]
        ),
    }
    arguments = ["--rows", str(few), str(many)]
    return write_results("large_data", [SEED], {"rows": table}, goals, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 100_000])
    sys.exit(main(**vars(parser.parse_args())))
