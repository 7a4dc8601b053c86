"""Train the `widths` recipe for three kinds of hardware, and check that each policy fits its own.

Each seed trains in runs/widths-<seed>-free, and in runs/widths-<seed>-two, which reuses its SFT.
The first seed also trains for one worker. The figures go to results/widths.json.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from experiment import Figures, argument_parser, read_stages, train, write_results
from oracle import best_response, every_trace
from quickstart import is_right

from forkwise import Reasoner
from forkwise.data.latency import latency
from forkwise.data.text import parse
from forkwise.launch.run_folder.folder import RunFolder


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


def train_seed(seed: int, *, one_worker: bool) -> dict[str, Path]:
    """Train a seed's policies, and return their runs by the hardware that each is priced for."""
    free = train("widths", f"widths-{seed}-free", f"seed={seed}")
    priced = {"two": ["latency.workers=2", "latency.spawn_cost=5"], "one": ["latency.workers=1"]}
    return {"free": free} | {
        name: train("widths", f"widths-{seed}-{name}", f"seed={seed}", f"run.reuse={free}", *costs)
        for name, costs in priced.items()
        if one_worker or name != "one"
    }


def main(seeds: list[int]) -> int:
    runs = {seed: train_seed(seed, one_worker=seed == seeds[0]) for seed in seeds}
    measured = {seed: {name: describe(run) for name, run in runs[seed].items()} for seed in seeds}
    first, each = measured[seeds[0]], measured.values()
    goals = {
        "The runs of a seed have the same SFT data.": all(
            len({(run / "traces" / "sft.jsonl").read_bytes() for run in own.values()}) == 1
            for own in runs.values()
        ),
        "Every policy is at least 95% accurate.": all(
            policy["accuracy"] >= 0.95 for policies in each for policy in policies.values()
        ),
        "With one worker, the model spawns on at most 5% of the problems.": (
            first["one"]["spawns"] <= 0.05
        ),
        "With two workers, each seed's latency is within 5% of that of the best plans.": all(
            abs(p["two"]["latency"] / p["two"]["best_latency"] - 1) <= 0.05 for p in each
        ),
        "With two workers, each seed spawns on at least 90% of the problems where that pays.": all(
            (p["two"]["spawns_where_it_pays"] or 0) >= 0.9 for p in each
        ),
        "With two workers, each is wider than two at most a third as often as with no limit.": all(
            3 * p["two"]["wider_than_two"] <= p["free"]["wider_than_two"] > 0 for p in each
        ),
    }
    titles = {"free": "No limit", "one": "One worker", "two": "Two workers and a spawn cost"}
    tables = {
        "policies": {title: first[name] for name, title in titles.items()},
        "seeds": {
            f"Seed {seed}": p["two"] | {"free/wider_than_two": p["free"]["wider_than_two"]}
            for seed, p in measured.items()
        },
    }
    return write_results("widths", seeds, tables, goals, ["--seeds", *map(str, seeds)])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    sys.exit(main(parser.parse_args().seeds))
