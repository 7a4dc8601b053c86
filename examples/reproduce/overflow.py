"""Check that a run of `overflow` solves problems that are too long to work out in sequence.

Usage: python .ci/check_overflow.py RUN TWIN_RUN
"""

import sys
from pathlib import Path
from random import Random
from statistics import fmean

from check_learning import is_right, report
from check_search import answer
from transformers import AutoTokenizer

from forkwise import Problem, Reasoner
from forkwise.configs.load import load_config
from forkwise.configs.schema import Threads
from forkwise.data.text import parse
from forkwise.data.trace import critical_path
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.splits import Split, draw_problems


def main(run: Path, twin_run: Path) -> int:
    config = load_config(str(run / "config.yaml"))
    vocabulary = ModelVocabulary(AutoTokenizer.from_pretrained(run / "model"))

    def overflows(problem: Problem) -> bool:
        text = Powers().trace(problem, Random(0), Threads(max_width=1)) or ""
        length = len(vocabulary.prompt(problem.question)) + critical_path(parse(text, vocabulary))
        return length > config.model.scratch.context

    drawn = draw_problems(Powers(), Split.TEST, 4000, config.seed)
    long = [problem for problem in drawn if overflows(problem)][:500]
    short = [problem for problem in drawn if not overflows(problem)][:500]
    model, twin = Reasoner(run / "model"), Reasoner(twin_run / "model")

    def accuracy(name: str, reasoner: Reasoner, problems: list[Problem]) -> float:
        responses = answer(reasoner, problems)
        right = fmean(is_right(vars(response)) for response in responses)
        full = fmean(response.status == "context_full" for response in responses)
        print(f"{name}, {len(problems)} problems: {right:.1%} right, {full:.1%} out of context")
        return right

    threads = accuracy("threads, overflowing", model, long)
    accuracy("forks forbidden, overflowing", model.using("threads.max_depth=0"), long)
    accuracy("twin, overflowing", twin, long)
    accuracy("threads, fitting", model, short)
    accuracy("twin, fitting", twin, short)
    return 0 if report({"threads solve 80% of the problems that overflow": threads >= 0.8}) else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
