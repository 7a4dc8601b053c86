"""Check that GRPO learns the plan on `powers` models that get many of their sums wrong.

A larger modulus and a shorter SFT hold the quickstart's model back. Each modulus and seed trains in
runs/ordinary-<modulus>-<seed>, and again without the loss on the plan. The figures go to
results/ordinary_accuracy.json.
"""

import re
import sys
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from experiment import PLAIN_GRPO, Figures, argument_parser, read_stages, train, write_results
from oracle import best_response
from quickstart import is_right

from forkwise import Reasoner
from forkwise.configs.schema import Latency
from forkwise.data.rollout import Rollout
from forkwise.data.text import parse
from forkwise.data.trace import critical_path
from forkwise.evals.bootstrap import differences
from forkwise.tasks.builtin.powers import Powers

MODULI = 29, 41
SETTINGS = "eval.problems=2000", "stages.base.steps=400", "stages.sft.steps=400"


def cuts_of(rollout: Rollout) -> Sequence[int]:
    """Read where an answer's plan cuts the terms. One that loses a term counts as sequential."""
    block = re.match(r"<spawn>(.*?)</spawn>", rollout.response.text)
    tasks = [task.split() for task in block[1].split("<task>")[1:]] if block else []
    labels = re.findall(r"([A-Z]) \d+\^", rollout.problem.question)
    is_whole = all(tasks) and [label for task in tasks for label in task] == labels
    return [*accumulate(map(len, tasks))][:-1] if is_whole else []


def describe(run: Path) -> Figures:
    """Measure the share of the best plans' gain that a run's plans win, if carried out in full.

    The answers' own lengths would flatter a model that skips steps.
    """
    vocabulary, stages = Reasoner(run / "model").vocabulary, read_stages(run)
    before, after = (stages[name].rollouts for name in ("sft-merged", "grpo-merged"))

    def path(rollout: Rollout, cuts: Sequence[int]) -> int:
        return critical_path(parse(Powers().trace_with_cuts(rollout.problem, cuts), vocabulary))

    sequential = fmean(path(rollout, ()) for rollout in after)
    best = fmean(best_response(r.problem, vocabulary, Latency()).critical_path for r in after)

    def gain(rollouts: Sequence[Rollout]) -> float:
        return (sequential - fmean(path(r, cuts_of(r)) for r in rollouts)) / (sequential - best)

    change = differences(after, before)["accuracy"]
    return {
        "problems": len(after),
        "change": change["value"],
        "change/interval": change["interval"],
        "sft/accuracy": fmean(is_right(rollout.response) for rollout in before),
        "accuracy": fmean(is_right(rollout.response) for rollout in after),
        "sft/gain": gain(before),
        "gain": gain(after),
    }


def measure(modulus: int, seed: int) -> Figures:
    name = f"ordinary-{modulus}-{seed}"
    settings = f"seed={seed}", f"task.options.modulus={modulus}", *SETTINGS
    run = train("quickstart", name, *settings)
    plain = describe(
        train("quickstart", f"{name}-plain", *settings, f"run.reuse={run}", PLAIN_GRPO)
    )
    return describe(run) | {f"plain/{key}": plain[key] for key in ("accuracy", "gain")}


def main(seeds: list[int]) -> int:
    table = {f"Modulus {m}, seed {seed}": measure(m, seed) for m in MODULI for seed in seeds}
    rows = table.values()
    goals = {
        "In each run, GRPO wins 80% of the best plans' gain.": all(r["gain"] >= 0.8 for r in rows),
        "In each run, it loses no accuracy.": all(row["change"] >= 0 for row in rows),
    }
    arguments = ["--seeds", *map(str, seeds)]
    return write_results("ordinary_accuracy", seeds, {"seeds": table}, goals, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    sys.exit(main(parser.parse_args().seeds))
