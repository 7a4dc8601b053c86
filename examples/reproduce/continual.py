"""Compare the ways of merging by the final model's mean accuracy over the three tasks.

Usage: python .ci/check_continual.py DIR...

Each DIR is one seed's, from `compare_merges.py continual`.
"""

import sys
from pathlib import Path
from statistics import fmean

from check_learning import report
from compare_merges import METHODS, WAYS

from forkwise.launch.run_folder.folder import RunFolder


def accuracy(run: Path, index: int = -1) -> float:
    scores = list(RunFolder(run).scores().values())[index]
    return fmean(score["accuracy"] for score in scores.values())


def main(seeds: list[Path]) -> int:
    found = {"base": [accuracy(seed / METHODS[0], 0) for seed in seeds]}
    found |= {way: [accuracy(seed / way) for seed in seeds] for way in WAYS["continual"]}
    for way, values in found.items():
        print(f"{way}: {fmean(values):.1%}, by seed", *(f"{value:.1%}" for value in values))
    best = max(fmean(found[way]) for way in ("gcwm", "gcwm-protect"))
    return 0 if report({"a GCWM method beats the sum": best > fmean(found["sum"])}) else 1


if __name__ == "__main__":
    sys.exit(main([Path(folder) for folder in sys.argv[1:]]))
