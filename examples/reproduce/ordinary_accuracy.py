"""Check that GRPO learns the plan on a `powers` model that gets only about 60% of its sums right.

A larger modulus and a shorter SFT hold the quickstart's model to that. Each seed trains in
runs/ordinary-<seed>, and without the loss on the plan in runs/ordinary-<seed>-plain. The figures go
to results/ordinary_accuracy.json.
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
from forkwise.tasks.builtin.powers import Powers

SETTINGS = (
    *("task.options.modulus=41", "eval.problems=2000"),
    *("stages.base.steps=400", "stages.sft.steps=400"),
)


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

    return {
        "problems": len(after),
        "sft/accuracy": fmean(is_right(rollout.response) for rollout in before),
        "accuracy": fmean(is_right(rollout.response) for rollout in after),
        "sft/gain": gain(before),
        "gain": gain(after),
    }


def main(seeds: list[int]) -> int:
    table = {}
    for seed in seeds:
        run = train("quickstart", f"ordinary-{seed}", f"seed={seed}", *SETTINGS)
        without = f"seed={seed}", *SETTINGS, f"run.reuse={run}", PLAIN_GRPO
        plain = describe(train("quickstart", f"ordinary-{seed}-plain", *without))
        table[f"Seed {seed}"] = describe(run) | {f"plain/{key}": plain[key] for key in plain}
    rows = table.values()
    goals = {
        "After SFT, each model is 50% to 70% accurate.": all(
            0.5 <= row["sft/accuracy"] <= 0.7 for row in rows
        ),
        "On each seed, GRPO wins 80% of the best plans' gain.": all(r["gain"] >= 0.8 for r in rows),
        "On each seed, it loses no accuracy.": all(
            r["accuracy"] >= r["sft/accuracy"] for r in rows
        ),
    }
    arguments = ["--seeds", *map(str, seeds)]
    return write_results("ordinary_accuracy", seeds, {"seeds": table}, goals, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    sys.exit(main(parser.parse_args().seeds))
