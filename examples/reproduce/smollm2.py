"""Teach SmolLM2 to spawn on arithmetic, and compare what each way of merging keeps and forgets.

The runs are under runs/smollm2-merges, and take several hours on a CPU. The figures go to
results/smollm2.json.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from compare_merges import METHODS, TITLES, train_ways
from experiment import Figures, Goals, Tables, argument_parser, outcomes, read_stages, write_results

from forkwise import Reasoner
from forkwise.data.rollout import Rollout
from forkwise.evals.bootstrap import compare
from forkwise.launch.run_folder.folder import RunFolder

SEED = 0
OURS = METHODS[0]  # the method that the recipe names
TIMED_QUESTIONS = 40


def seconds_per_answer(runs: Sequence[Path], questions: Sequence[str]) -> list[float]:
    """Time each run's model on one question at a time. They take turns, so noise hits all alike."""
    reasoners, totals = [Reasoner(run / "model") for run in runs], [0.0] * len(runs)
    for reasoner in reasoners:
        reasoner.generate(questions[0])  # the first answer is slow
    for question in questions:
        for index, reasoner in enumerate(reasoners):
            start = time.perf_counter()
            reasoner.generate(question)
            totals[index] += time.perf_counter() - start
    return [total / len(questions) for total in totals]


def describe(run: Path) -> Figures:
    stages = read_stages(run)
    final = stages["grpo-merged"]
    return outcomes(final.rollouts) | {
        "latency": final.summary["eval"]["latency"],
        "perplexity": final.summary["retention"]["prose"]["perplexity"],
        "steps": [s.summary["merge"]["step"] for s in stages.values() if "merge" in s.summary],
    }


def lead_over(ours: Sequence[Rollout], theirs: Sequence[Rollout]) -> Figures:
    """Compare two models on the same problems, with 95% intervals from a paired bootstrap."""
    found = compare(ours, theirs)
    return {
        "accuracy": found["accuracy"]["value"],
        "accuracy_interval": found["accuracy"]["interval"],
        "speed_up": found["speed_up"]["value"],
        "speed_up_interval": found["speed_up"]["interval"],
    }


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def measure(runs: Mapping[str, Path]) -> tuple[Tables, Goals]:
    """Measure the runs, which are given by their way of merging."""
    ways = {way: describe(run) for way, run in runs.items()}
    ours, twin, none = ways[OURS], ways["twin"], ways["none"]
    initial = RunFolder(runs[OURS]).scores()["initial"]["prose"]["perplexity"]
    for figures in (ways[way] for way in (*METHODS, "none")):
        figures["won_back"] = share(
            math.log(none["perplexity"] / figures["perplexity"]),
            math.log(none["perplexity"] / initial),
        )
        figures["gain_kept"] = share(
            twin["latency"] - figures["latency"], twin["latency"] - none["latency"]
        )

    stages = read_stages(runs[OURS])
    final = stages["grpo-merged"].rollouts
    others = {"Its own SFT stage": stages["sft-merged"].rollouts} | {
        TITLES[way]: read_stages(run)["grpo-merged"].rollouts
        for way, run in runs.items()
        if way != OURS
    }
    questions = [rollout.problem.question for rollout in final[:TIMED_QUESTIONS]]
    ours["seconds"], twin["seconds"] = seconds_per_answer([runs[OURS], runs["twin"]], questions)
    tables = {
        "ways": {"Before training": {"perplexity": initial}} | {TITLES[w]: ways[w] for w in ways},
        "leads": {title: lead_over(final, theirs) for title, theirs in others.items()},
    }

    def is_close_to(other: Figures) -> bool:
        return bool(other["correct"] - ours["correct"] <= 0.02 + 1e-9)

    goals = {
        f"With `{OURS}`, the model is at most 2 points less accurate than the twin.": (
            is_close_to(twin)
        ),
        "Its critical path is at least 1.3 times shorter than the twin's.": (
            twin["critical_path"] >= 1.3 * ours["critical_path"]
        ),
        "It answers in fewer seconds than the twin.": ours["seconds"] < twin["seconds"],
        "Merging wins back at least half of the rise in log-perplexity.": (
            (ours["won_back"] or 0) >= 0.5
        ),
        "Merging costs at most 2 points of accuracy.": is_close_to(none),
        "Merging keeps at least 90% of the gain in latency.": (ours["gain_kept"] or 0) >= 0.9,
    }
    return tables, goals


def main() -> int:
    runs = train_ways("smollm2", "smollm2-merges", "twin", SEED)
    return write_results("smollm2", [SEED], *measure(runs))


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
