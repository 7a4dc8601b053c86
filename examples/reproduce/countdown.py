"""Train `countdown-small` and its sequential twin, and score both on Countdown and the Game of 24.

DATA holds Ye et al.'s `cd4_test.jsonl` and Tree of Thoughts' `game24.csv`, or a folder `countdown/`
that does. The runs are runs/countdown-small and runs/countdown-twin. The figures go to
results/countdown.json.
"""

import csv
import re
import sys
from pathlib import Path
from statistics import fmean

from experiment import (
    Figures,
    argument_parser,
    fast_training,
    read_stages,
    train,
    trained_questions,
    write_results,
)

import forkwise
from forkwise.evals.bootstrap import compare, mean_interval

# A sequential trace is about a third as long, so this batch has as many tokens as the recipe's.
TWIN = "threads.max_width=1", "stages.sft.batch_size=46"
PUBLISHED = {
    "Ye et al., no search in the trace": {"parameters": 6, "accuracy": 0.319},
    "Ye et al., larger": {"parameters": 85, "accuracy": 0.458},
    "Stream of Search": {"parameters": 250, "accuracy": 0.542},
    "APR, sequential": {"parameters": 228, "accuracy": 0.600},
    "APR, parallel": {"parameters": 228, "accuracy": 0.834},
}
_HARD = slice(900, 1000)  # the puzzles of the Game of 24 that Tree of Thoughts reports on


def describe(run: Path, scored: forkwise.Benchmarks) -> Figures:
    rollouts, game = scored["countdown"].rollouts, scored["game"].rollouts
    weights = forkwise.Reasoner(run / "model").weights
    assert weights is not None
    stages = read_stages(run)
    return {
        "problems": len(rollouts),
        "parameters": weights.num_parameters() / 1e6,
        "accuracy": fmean(bool(rollout.correct) for rollout in rollouts),
        "accuracy/interval": mean_interval(rollouts, "correct"),
        "critical_path": fmean(rollout.response.critical_path for rollout in rollouts),
        "total_tokens": fmean(rollout.response.total_tokens for rollout in rollouts),
        "peak_context": fmean(rollout.response.peak_context for rollout in rollouts),
        "game": fmean(bool(rollout.correct) for rollout in game),
        "game/interval": mean_interval(game, "correct"),
        "game/hard": fmean(bool(rollout.correct) for rollout in game[_HARD]),
        "traces": stages["sft"].summary["traces"]["kept"],
        "minutes": sum(stage.summary["seconds"] for stage in stages.values()) / 60,
    }


def main(data: Path) -> int:
    data = data / "countdown" if (data / "countdown").is_dir() else data
    with (data / "game24.csv").open(encoding="utf-8", newline="") as file:
        game = [{"nums": row["Puzzles"], "target": 24} for row in csv.DictReader(file)]
    run = train("countdown-small", "countdown-small", *fast_training())
    twin_run = train("countdown-small", "countdown-twin", *fast_training(), *TWIN)
    sets = {"countdown": data / "cd4_test.jsonl", "game": game}
    scored, twin_scored = (forkwise.evaluate(each, sets) for each in (run, twin_run))
    ours, twin = describe(run, scored), describe(twin_run, twin_scored)
    answers, twin_answers = scored["countdown"].rollouts, twin_scored["countdown"].rollouts
    both = [(a, b) for a, b in zip(answers, twin_answers, strict=True) if a.correct and b.correct]
    paired = compare(answers, twin_answers)
    against = {
        "accuracy": paired["accuracy"],
        "speed_up": paired["speed_up"],
        "solved": compare(*map(list, zip(*both, strict=True)))["speed_up"],
    }
    trained = {re.findall(r"\d+", question)[0] for question in trained_questions(run, twin_run)}
    tested = {"24", *(rollout.problem.answer for rollout in answers)}
    goals = {
        "No target of a test is in the SFT data.": not trained & tested,
        "The model has at most 6 million parameters.": ours["parameters"] <= 6,
        "It solves at least 54.2%, as Stream of Search does.": ours["accuracy"] >= 0.542,
        "It solves at least 83.4%, as APR does.": ours["accuracy"] >= 0.834,
        "Its critical path is at most half of the twin's.": paired["speed_up"]["value"] >= 2,
        "It is no less accurate than the twin.": ours["accuracy"] >= twin["accuracy"],
    }
    models = {"forkwise, racing": ours, "Its sequential twin": twin}
    difference = {key: found["value"] for key, found in against.items()}
    difference |= {f"{key}/interval": found["interval"] for key, found in against.items()}
    tables = {"headline": models | PUBLISHED, "models": models, "against": {"Racing": difference}}
    return write_results("countdown", [0], tables, goals, ["DATA"])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    sys.exit(main(parser.parse_args().data))
