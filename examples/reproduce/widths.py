"""Train the `widths` recipe for three kinds of hardware, and check that each policy fits its own.

The runs are runs/widths, and runs/widths-1 and runs/widths-2, which reuse its SFT. The figures go
to results/widths.json.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from experiment import Figures, Goals, Tables, argument_parser, read_stages, train, write_results
from oracle import best_response, every_trace
from quickstart import is_right

from forkwise import Reasoner
from forkwise.data.latency import latency
from forkwise.data.text import parse
from forkwise.launch.run_folder.folder import RunFolder

SEED = 0


def describe(run: Path) -> Figures:
    """Compare a run's final answers with the best and the sequential plans on its own hardware."""
    hardware = RunFolder(run).stored_config().latency
    vocabulary = Reasoner(run / "model").vocabulary
    rollouts = read_stages(run)["grpo-merged"].rollouts
    responses = [rollout.response for rollout in rollouts]
    best = [best_response(r.problem, vocabulary, hardware).latency for r in rollouts]
    sequential = [
        latency(parse(next(every_trace(r.problem)), vocabulary), hardware) for r in rollouts
    ]

    def spawns_where(chosen: Callable[[float], bool]) -> float | None:
        """Return the spawn rate on problems chosen by their ratio of best to sequential latency."""
        rows = zip(responses, best, sequential, strict=True)
        spawned = [bool(response.widths) for response, low, high in rows if chosen(low / high)]
        return fmean(spawned) if spawned else None

    return {
        "problems": len(responses),
        "accuracy": fmean(map(is_right, responses)),
        "latency": fmean(response.latency for response in responses),
        "best_latency": fmean(best),
        "sequential_latency": fmean(sequential),
        "spawns": fmean(bool(response.widths) for response in responses),
        "spawns_where_it_pays": spawns_where(lambda ratio: ratio <= 0.9),
        "spawns_where_it_costs": spawns_where(lambda ratio: ratio == 1),
        "wider_than_two": fmean(max(response.widths, default=0) > 2 for response in responses),
    }


def measure(*runs: Path) -> tuple[Tables, Goals]:
    """Measure the runs with unlimited workers, one worker and two workers, in that order."""
    free, one, two = policies = [describe(run) for run in runs]
    sft_data = {(run / "traces" / "sft.jsonl").read_bytes() for run in runs}
    goals = {
        "All three runs have the same SFT data.": len(sft_data) == 1,
        "All three are at least 95% accurate.": min(p["accuracy"] for p in policies) >= 0.95,
        "With one worker, the model spawns on at most 5% of the problems.": one["spawns"] <= 0.05,
        "With two workers, its latency is within 5% of that of the best plans.": (
            abs(two["latency"] / two["best_latency"] - 1) <= 0.05
        ),
        "With two workers, it spawns on at least 90% of the problems where that pays.": (
            (two["spawns_where_it_pays"] or 0) >= 0.9
        ),
        "With two workers, forks wider than two are at most a third as common as with no limit.": (
            3 * two["wider_than_two"] <= free["wider_than_two"] > 0
        ),
    }
    table = {"No limit": free, "One worker": one, "Two workers and a spawn cost": two}
    return {"policies": table}, goals


def main() -> int:
    free = train("widths", "widths")
    one = train("widths", "widths-1", f"run.reuse={free}", "latency.workers=1")
    costly = "latency.workers=2", "latency.spawn_cost=5"
    two = train("widths", "widths-2", f"run.reuse={free}", *costly)
    return write_results("widths", [SEED], *measure(free, one, two))


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
