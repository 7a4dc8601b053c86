"""Train a tiny model on three tasks in turn, and compare the ways of merging by its final accuracy.

Each seed trains in runs/continual-<seed>. The figures go to results/continual.json.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from compare_merges import OURS, title, train_ways
from experiment import Figures, Goals, Tables, argument_parser, write_results

from forkwise.launch.run_folder.folder import RunFolder

SUMS = ["sum-0.4", "sum-0.6", "sum-0.8"]
GOAL = 0.836  # two thirds of the way from 75.3% to 87.8%


def mean_accuracy(run: Path, stage: int) -> float:
    """Return the mean accuracy over all tasks of the run's stage with that index."""
    scores = [*RunFolder(run).scores().values()][stage]
    return fmean(score["accuracy"] for score in scores.values())


def measure(seeds: list[Mapping[str, Path]]) -> tuple[Tables, Goals]:
    """Measure the runs of each seed, which are given by their way of merging."""
    final = {way: [mean_accuracy(runs[way], -1) for runs in seeds] for way in seeds[0]}
    best_sum = [max(each) for each in zip(*(final[way] for way in ("none", *SUMS)), strict=True)]
    low, high = fmean(final["none"]), fmean(final["joint"])

    def figures(values: list[float]) -> Figures:
        closed = (fmean(values) - low) / (high - low)
        return {"accuracy": fmean(values), "by_seed": values, "closed": closed}

    before = [mean_accuracy(runs["none"], 0) for runs in seeds]
    table = {"Before the three stages": figures(before) | {"closed": None}}
    table |= {title(way): figures(final[way]) for way in ("none", *SUMS)}
    table["The best of these on each seed"] = figures(best_sum)
    table |= {title(way): figures(final[way]) for way in (OURS, "joint")}
    goals = {
        f"`{OURS}` beats the best sum on every seed.": all(
            map(float.__gt__, final[OURS], best_sum)
        ),
        f"Its mean accuracy is at least {GOAL:.1%}.": fmean(final[OURS]) >= GOAL,
        "It closes two thirds of the gap from no merge to joint training.": (
            table[title(OURS)]["closed"] >= 2 / 3
        ),
    }
    return {"ways": table}, goals


def main(seeds: list[int]) -> int:
    ways = [*SUMS, OURS, "joint"]
    runs = [train_ways("continual", f"continual-{seed}", ways, f"seed={seed}") for seed in seeds]
    return write_results("continual", seeds, *measure([*runs]), ["--seeds", *map(str, seeds)])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    sys.exit(main(parser.parse_args().seeds))
