"""Train a tiny model on three tasks in turn, and compare the ways of merging by its final accuracy.

Each seed trains in runs/continual-<seed>. The figures go to results/continual.json.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from compare_merges import METHODS, TITLES, train_ways
from experiment import Figures, Goals, Tables, argument_parser, write_results

from forkwise.launch.run_folder.folder import RunFolder


def mean_accuracy(run: Path, stage: int) -> float:
    """Return the mean accuracy over all tasks of the run's stage with that index."""
    scores = [*RunFolder(run).scores().values()][stage]
    return fmean(score["accuracy"] for score in scores.values())


def measure(seeds: list[Mapping[str, Path]]) -> tuple[Tables, Goals]:
    """Measure the runs of each seed, which are given by their way of merging."""

    def over_seeds(way: str, stage: int) -> Figures:
        values = [mean_accuracy(runs[way], stage) for runs in seeds]
        return {"accuracy": fmean(values), "by_seed": values}

    final = {way: over_seeds(way, -1) for way in seeds[0]}
    table = {"Before the three stages": over_seeds(METHODS[0], 0)}
    table |= {TITLES[way]: figures for way, figures in final.items()}
    best = max(final[way]["accuracy"] for way in ("gcwm", "gcwm-protect"))
    goals = {
        "A GCWM method has a higher mean accuracy than `sum`.": best > final["sum"]["accuracy"]
    }
    return {"ways": table}, goals


def main(seeds: list[int]) -> int:
    runs = [train_ways("continual", f"continual-{seed}", "joint", seed) for seed in seeds]
    return write_results("continual", seeds, *measure(runs), ["--seeds", *map(str, seeds)])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    sys.exit(main(parser.parse_args().seeds))
