"""Choose the number of steps of the quickstart's stages, on validation problems.

It tries longer and longer schedules, and stops at the first with which every seed meets the
quickstart's goals with a margin. The seeds are not those whose test scores the docs give.
The runs are runs/length-<steps>-<seed>, and the figures go to results/quickstart_length.json.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from experiment import (
    PLAIN_GRPO,
    RUNS,
    Figures,
    answer,
    argument_parser,
    train,
    use_one_thread,
    write_results,
)
from quickstart import SCORED_STAGES, Learning, learnings

from forkwise import Reasoner
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Split, sample_problems

_STAGES = "base", "sft", "grpo"
_SCHEDULES = [(600, 600, 80), (600, 600, 160), (900, 900, 300)]
_PROBLEMS = 1000


def train_schedule(index: int, seed: int) -> Path:
    """Train one schedule, reusing the stages that it shares with the one before."""
    before, name = (
        f"length-{'-'.join(map(str, _SCHEDULES[i]))}-{seed}" for i in (index - 1, index)
    )
    steps = [f"stages.{s}.steps={n}" for s, n in zip(_STAGES, _SCHEDULES[index], strict=True)]
    reuse = [f"run.reuse={RUNS / before}"] if index else []
    return train("quickstart", name, f"seed={seed}", PLAIN_GRPO, *steps, *reuse)


def validate(index: int, seed: int) -> tuple[Learning, Learning]:
    run = train_schedule(index, seed)
    problems = sample_problems(load_task("powers", {}), Split.VALIDATION, _PROBLEMS, 0)
    models = {name: Reasoner(RunFolder(run).stage_model(name)) for name in SCORED_STAGES}
    return learnings(run, problems, {name: answer(models[name], problems) for name in models})


def worst(measured: list[Learning]) -> Figures:
    """Summarize the worst figures over all seeds, with and without repeated problems."""
    finals = [learning.stages["grpo-merged"] for learning in measured]
    figures = {
        "accuracy": min(final.accuracy for final in finals),
        "excess_path": max(
            final.critical_path / learning.stages["oracle"].critical_path - 1
            for final, learning in zip(finals, measured, strict=True)
        ),
        "spawns_on_hard": min(final.spawns_on_hard for final in finals),
        "meets_goals": all(all(learning.goals().values()) for learning in measured),
    }
    margin = figures["accuracy"] >= 0.98 and figures["spawns_on_hard"] >= 0.94
    return figures | {
        "chosen": figures["meets_goals"] and margin and figures["excess_path"] <= 0.04
    }


def main(seeds: list[int]) -> int:
    use_one_thread()
    table: dict[str, Figures] = {}
    for index, schedule in enumerate(_SCHEDULES):
        with ProcessPoolExecutor() as pool:
            pairs = pool.map(partial(validate, index), seeds)
            figures = worst([learning for pair in pairs for learning in pair])
        print(schedule, figures, flush=True)
        table[", ".join(map(str, schedule))] = figures
        if figures["chosen"]:
            break
    goals = {"A schedule meets the goals with a margin on every seed.": figures["chosen"]}
    arguments = ["--seeds", *map(str, seeds)]
    return write_results("quickstart_length", seeds, {"schedules": table}, goals, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5, 6])
    sys.exit(main(parser.parse_args().seeds))
