"""Time forkwise against its baselines with `forkwise bench`, and check `forkwise calibrate`.

Run it on an idle machine. It uses as many threads as PyTorch does by default, or OMP_NUM_THREADS.
The figures go to results/speed.json.
"""

import json
import sys

from experiment import Figures, Goals, Tables, argument_parser, forkwise, write_results

from forkwise.bench.names import GOAL_SHAPE
from forkwise.models.shapes import SHAPES

SEED = 0  # the benchmark fixes its own seed


def tabulate(entries: dict[str, Figures], calibration: Figures) -> tuple[Tables, Goals]:
    """Arrange the output of `forkwise bench --json` and of `forkwise calibrate --json`."""
    details = entries.get("threads", {}).get("details")
    tables = {
        "entries": {
            f"`{name}`": {key: value for key, value in entry.items() if key != "details"}
            for name, entry in entries.items()
        },
        "widths": {"Measured": details} if details else {},
        "calibration": {"Fitted": calibration},
    }
    goals = {
        f"The ratio of `{name}` is at least {entry['goal']}.": entry["ratio"] >= entry["goal"]
        for name, entry in entries.items()
        if entry["goal"]
    }
    goals["The fitted settings predict the time of other traces within 15% at the median."] = (
        calibration["median_error"] <= 0.15
    )
    return tables, goals


def main(entries: list[str], model: str, repeats: int) -> int:
    arguments = [*entries, "--model", model, "--repeats", str(repeats)]
    timed = json.loads(forkwise("bench", "--json", *arguments))
    calibration = json.loads(forkwise("calibrate", "--json", model))
    return write_results("speed", [SEED], *tabulate(timed, calibration), arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("entries", nargs="*", help="entries of `forkwise bench`, if not the usual")
    parser.add_argument("--model", choices=SHAPES, default=GOAL_SHAPE)
    parser.add_argument("--repeats", type=int, default=3)
    sys.exit(main(**vars(parser.parse_args())))
