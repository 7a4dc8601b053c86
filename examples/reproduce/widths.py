"""Check that runs of `widths` learned policies that fit their pricing.

Usage: python .ci/check_widths.py UNLIMITED_RUN ONE_WORKER_RUN TWO_WORKER_RUN
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from check_learning import is_right, read_rows, report
from transformers import AutoTokenizer

from forkwise.configs.load import load_config
from forkwise.data.latency import latency
from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.tasks.builtin.powers import Powers


@dataclass(frozen=True)
class Fit:
    accuracy: float
    latency: float
    oracle: float
    sequential: float
    spawns: float
    spawns_where_it_pays: float  # where the best plan saves a tenth or more
    spawns_where_it_costs: float  # where the sequential plan is the best
    wider_than_two: float


def fit(run: Path) -> Fit:
    hardware = load_config(str(run / "config.yaml")).latency
    vocabulary = ModelVocabulary(AutoTokenizer.from_pretrained(run / "model"))
    rows = read_rows(run / "stages" / "grpo-merged" / "rollouts.jsonl")
    for row in rows:
        plans = Powers().every_trace(Problem(row["question"], row["answer"]))
        times = [latency(parse(text, vocabulary), hardware) for text in plans]
        row |= {"sequential": times[0], "oracle": min(times)}

    def spawns(share_low: float, share_high: float) -> float:
        chosen = [r for r in rows if share_low <= r["oracle"] / r["sequential"] <= share_high]
        return fmean(bool(row["widths"]) for row in chosen) if chosen else float("nan")

    return Fit(
        fmean(map(is_right, rows)),
        *(fmean(row[key] for row in rows) for key in ("latency", "oracle", "sequential")),
        spawns(0, 1),
        spawns(0, 0.9),
        spawns(1, 1),
        fmean(max(row["widths"], default=0) > 2 for row in rows),
    )


def main(runs: list[Path]) -> int:
    free, one, two = fits = [fit(run) for run in runs]
    for run, result in zip(runs, fits, strict=True):
        print(run.name, *(f"{key} {value:.3f}" for key, value in vars(result).items()), sep=", ")
    data = {(run / "traces" / "sft.jsonl").read_bytes() for run in runs}
    goals = {
        "the same SFT data": len(data) == 1,
        "all at least 95% accurate": min(result.accuracy for result in fits) >= 0.95,
        "one worker: spawns on at most 5%": one.spawns <= 0.05,
        "two workers: within 5% of the oracle": abs(two.latency / two.oracle - 1) <= 0.05,
        "two workers: spawns on 90% of the problems where it pays": two.spawns_where_it_pays >= 0.9,
        "two workers: wider than two a third as often as with no limit, or less": (
            3 * two.wider_than_two <= free.wider_than_two > 0
        ),
    }
    return 0 if report(goals) else 1


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
