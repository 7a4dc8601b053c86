"""Train the `overflow` recipe and its sequential twin, and test both on problems that overflow.

A problem overflows when its sequential solution is longer than the model's context window.
The runs are runs/overflow and runs/overflow-twin. The figures go to results/overflow.json.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean

from experiment import (
    PLAIN_GRPO,
    Figures,
    Goals,
    Tables,
    answer,
    argument_parser,
    train,
    write_results,
)
from quickstart import is_right

from forkwise import Problem, Reasoner
from forkwise.configs.schema import Threads
from forkwise.data.text import parse
from forkwise.data.trace import critical_path
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.splits import Split, sample_problems

SEED = 0
DRAWS = 4000
PROBLEMS = 500  # of each kind


def describe(reasoner: Reasoner, problems: Sequence[Problem]) -> Figures:
    responses = answer(reasoner, problems)
    return {
        "problems": len(problems),
        "accuracy": fmean(map(is_right, responses)),
        "context_full": fmean(response.status == "context_full" for response in responses),
    }


def measure(run: Path, twin_run: Path) -> tuple[Tables, Goals]:
    context = RunFolder(run).stored_config().model.scratch.context
    model, twin = Reasoner(run / "model"), Reasoner(twin_run / "model")

    def overflows(problem: Problem) -> bool:
        text = Powers().trace(problem, Random(0), Threads(max_width=1)) or ""
        prompt = model.vocabulary.prompt(problem.question)
        return len(prompt) + critical_path(parse(text, model.vocabulary)) > context

    drawn = sample_problems(Powers(), Split.TEST, DRAWS, SEED)
    long = [problem for problem in drawn if overflows(problem)][:PROBLEMS]
    short = [problem for problem in drawn if not overflows(problem)][:PROBLEMS]
    overflowing = {
        "With threads": describe(model, long),
        "The same model, with forks forbidden": describe(model.using("threads.max_depth=0"), long),
        "Sequential twin": describe(twin, long),
    }
    fitting = {"With threads": describe(model, short), "Sequential twin": describe(twin, short)}
    goals = {
        "With threads, the model solves at least 80% of the problems that overflow.": (
            overflowing["With threads"]["accuracy"] >= 0.8
        )
    }
    return {"overflowing": overflowing, "fitting": fitting}, goals


def main() -> int:
    run = train("overflow", "overflow", PLAIN_GRPO)
    twin = train("overflow", "overflow-twin", PLAIN_GRPO, "threads.max_width=1")
    return write_results("overflow", [SEED], *measure(run, twin))


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
