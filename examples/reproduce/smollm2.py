"""Check that SmolLM2 learned to spawn, and that merging kept much of what it knew.

Usage: python .ci/check_smollm2.py DIR [TEXT]

DIR is that of `compare_merges.py smollm2`. TEXT is a further file to measure perplexity on.
"""

import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from check_learning import Row, read_rows, report
from compare_merges import METHODS

from forkwise import Reasoner
from forkwise.data.loaders.passages import read_passages
from forkwise.evals import bootstrap as intervals
from forkwise.evals.likelihood import text_loss
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.report.rendering import with_interval

TIMED = 40


def rollouts(run: Path, stage: str = "grpo-merged") -> list[Row]:
    return read_rows(run / "stages" / stage / "rollouts.jsonl")


def mean(rows: Sequence[Row], key: str) -> float:
    return fmean(row[key] for row in rows)


def compare(title: str, ours: Sequence[Row], theirs: Sequence[Row]) -> None:
    """With 95% intervals from a paired bootstrap over the problems."""
    assert [row["question"] for row in ours] == [row["question"] for row in theirs]

    gain = intervals.compare(ours, theirs)
    points, shorter = with_interval(gain["accuracy"], scale=100), with_interval(gain["speed_up"])
    print(f"{title}: {points} points of accuracy, a path {shorter} times shorter")


def seconds(models: Sequence[Path], questions: Sequence[str]) -> list[float]:
    """For an answer, alone on the machine. The models take turns, so that noise hits them alike."""
    reasoners, totals = [Reasoner(model) for model in models], [0.0] * len(models)
    for number, question in enumerate([questions[0], *questions]):
        for index, reasoner in enumerate(reasoners):
            start = time.perf_counter()
            reasoner.generate(question)
            totals[index] += (time.perf_counter() - start) * bool(number)  # the first warms up
    return [total / len(questions) for total in totals]


def main(folder: Path, text: str | None) -> int:
    ways = [way for way in ("twin", "none", *METHODS) if (folder / way / "model").exists()]
    final = {way: rollouts(folder / way) for way in ways}
    run = folder / METHODS[0]
    prose = {
        way: math.log(RunFolder(folder / way).scores()["grpo-merged"]["prose"]["perplexity"])
        for way in ways
    }
    prose["initial"] = math.log(RunFolder(run).scores()["initial"]["prose"]["perplexity"])
    losses = {"prose": prose}
    if text:
        models = {way: folder / way / "model" for way in ways} | {"initial": run / "initial"}
        losses[text] = {w: text_loss(Reasoner(m), read_passages(text)) for w, m in models.items()}

    def won_back(way: str, loss: dict[str, float]) -> float:
        return (loss["none"] - loss[way]) / (loss["none"] - loss["initial"])

    print("initial:", *(f"{name} {math.exp(loss['initial']):.2f}" for name, loss in losses.items()))
    for way, rows in final.items():
        steps = [
            s["merge"]["step"] for s in RunFolder(folder / way).finished().values() if "merge" in s
        ]
        kept = (
            f"{n} {math.exp(x[way]):.2f} ({won_back(way, x):.0%} won back)"
            for n, x in losses.items()
        )
        print(f"{way}: steps {steps}, {mean(rows, 'correct'):.1%} right,", end=" ")
        print(f"path {mean(rows, 'critical_path'):.1f},", *kept)

    ours, twin, none = final[METHODS[0]], final["twin"], final["none"]
    compare("against the twin", ours, twin)
    compare("against its own SFT", ours, rollouts(run, "sft-merged"))
    for way in (way for way in ways if way not in ("twin", METHODS[0])):
        compare(f"against {way}", ours, final[way])
    sequential = mean(twin, "latency")
    gain = (sequential - mean(ours, "latency")) / (sequential - mean(none, "latency"))
    print(f"the merge keeps {gain:.0%} of the latency gain")
    questions = [row["question"] for row in ours[:TIMED]]
    fast, slow = seconds([run / "model", folder / "twin" / "model"], questions)
    print(f"an answer takes {fast:.2f} s, and the twin's {slow:.2f} s")

    def close_to(other: Sequence[Row]) -> bool:
        return mean(other, "correct") - mean(ours, "correct") <= 0.02 + 1e-9

    goals = {
        "within 2 points of the twin": close_to(twin),
        "a path 1.3 times shorter": mean(twin, "critical_path")
        >= 1.3 * mean(ours, "critical_path"),
        "faster on the clock": fast < slow,
        "merging wins back half of the log-perplexity": won_back(METHODS[0], prose) >= 0.5,
        "merging costs at most 2 points": close_to(none),
        "merging keeps 90% of the latency gain": gain >= 0.9,
    }
    return 0 if report(goals) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None))
