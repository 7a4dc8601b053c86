"""Time this checkout against another one, in turn: the quickstart, and forkwise's side of `bench`.

The other checkout needs its C kernels built in place, as `make install` there does. Both run in
this Python environment. Run it on an idle machine. The figures go to results/against.json.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from experiment import ROOT, Figures, argument_parser, write_results

from forkwise.bench.timing import check_same

_ENTRIES = "rollout", "train", "step", "prefix"
# It runs in either checkout, and skips each entry's baseline. A checkout with no entry `prefix`
# takes this one's, which then packs in that checkout's way.
_OWN_SIDES = """
import sys, torch, forkwise.bench
from importlib import import_module
from forkwise.bench.subject import Subject
from forkwise.configs.schema import Engine

output, fallback, *names = sys.argv[1:]
forkwise.bench.__path__.append(fallback)
subject, results = Subject("smollm2-135m", Engine()), {}
for name in names:
    entry = import_module(f"forkwise.bench.{name}")
    entry.compare_times = lambda subject, ours, baseline: ours()
    results[name] = entry.measure(subject)
torch.save(results, output)
"""


def run_in(checkout: Path, scratch: Path, *arguments: str | Path) -> float:
    """Run Python on a checkout's code, and return its seconds."""
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout / "src")}
    subprocess.run([sys.executable, *arguments], check=True, cwd=scratch, env=environment)
    return time.perf_counter() - start


def compare(ours: list[float], other: list[float]) -> Figures:
    return {
        "ours": median(ours),
        "baseline": median(other),
        "ours_spread": (max(ours) - min(ours)) / median(ours),
        "baseline_spread": (max(other) - min(other)) / median(other),
        "ratio": median(other) / median(ours),
    }


def main(checkout: Path, repeats: int) -> int:
    sides = ROOT, checkout.resolve()
    seconds: dict[str, tuple[list[float], list[float]]] = {
        name: ([], []) for name in ("quickstart", *_ENTRIES)
    }
    for seed in range(repeats):
        computed = {}
        for side in (0, 1) if seed % 2 else (1, 0):
            with tempfile.TemporaryDirectory() as folder:
                scratch, output = Path(folder), Path(folder, "sides.pt")
                run_in(sides[side], scratch, "-c", _OWN_SIDES, output, ROOT / "bench", *_ENTRIES)
                for name, (taken, computed[name, side]) in torch.load(output).items():
                    seconds[name][side].append(taken)
                command = "-m", "forkwise", "run", "quickstart", f"seed={seed}"
                seconds["quickstart"][side].append(run_in(sides[side], scratch, *command))
            print(seconds, flush=True)
        for name in _ENTRIES:
            check_same(computed[name, 0], computed[name, 1], torch.float32)

    table = {name: compare(*times) for name, times in seconds.items()}
    goals = {
        "The quickstart takes at most 60% of the time.": table["quickstart"]["ratio"] >= 1 / 0.6,
        "`prefix` is 3 times as fast.": table["prefix"]["ratio"] >= 3,
        **{f"`{name}` is no slower.": table[name]["ratio"] >= 1 for name in _ENTRIES[:3]},
    }
    tables = {"entries": {f"`{name}`": figures for name, figures in table.items()}}
    arguments = ["CHECKOUT", "--repeats", str(repeats)]
    return write_results("against", range(repeats), tables, goals, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    sys.exit(main(**vars(parser.parse_args())))
