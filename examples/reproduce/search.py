"""Train the `search` recipe and its sequential twin, and measure what races and nesting gain.

The runs are runs/search and runs/search-twin. The figures go to results/search.json.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean, median
from unittest.mock import patch

from experiment import (
    PLAIN_GRPO,
    Figures,
    Goals,
    Tables,
    answer,
    argument_parser,
    train,
    trained_questions,
    write_results,
)

from forkwise import Problem, Reasoner, Response
from forkwise.configs.schema import Threads
from forkwise.data.text import parse
from forkwise.data.trace import critical_path
from forkwise.engine.scheduler import Scheduler
from forkwise.tasks.builtin.search import Search
from forkwise.tasks.splits import Split, sample_problems

SEED = 0
PROBLEMS = 500


def accuracy(responses: Sequence[Response], problems: Sequence[Problem], depth: int = 0) -> float:
    """Return the share of answers that are right and whose forks nest at least `depth` deep."""
    return fmean(
        r.status == "complete" and r.text.endswith(f" so {p.answer}") and r.depth >= depth
        for r, p in zip(responses, problems, strict=True)
    )


def describe(reasoner: Reasoner, problems: Sequence[Problem]) -> Figures:
    responses = answer(reasoner, problems)
    return {
        "problems": len(problems),
        "accuracy": accuracy(responses, problems),
        "right_and_nested": accuracy(responses, problems, depth=2),
        "critical_path": fmean(r.critical_path for r in responses),
        "total_tokens": fmean(r.total_tokens for r in responses),
        "forked": fmean(bool(r.widths) for r in responses),
        "races": fmean("<race>" in r.text for r in responses),
    }


def under_cap(reasoner: Reasoner, problems: Sequence[Problem]) -> Figures:
    """Measure accuracy when the critical path may be no longer than the median sequential one."""
    texts = (Search().trace(p, Random(0), Threads(max_width=1)) or "" for p in problems)
    cap = int(median(critical_path(parse(text, reasoner.vocabulary)) for text in texts))
    responses = answer(reasoner.using(f"threads.max_tokens={cap}"), problems)
    return {"cap": cap, "capped_accuracy": accuracy(responses, problems)}


def measure(run: Path, twin_run: Path) -> tuple[Tables, Goals]:
    problems = sample_problems(Search(), Split.TEST, PROBLEMS, SEED)
    deep = sample_problems(Search(deep_share=1), Split.TEST, PROBLEMS, SEED)
    model, twin = Reasoner(run / "model"), Reasoner(twin_run / "model")
    racing = describe(model, problems) | under_cap(model, problems)
    alone = describe(twin, problems) | under_cap(twin, problems)
    # No setting keeps a race open until every child has ended, so the scheduler is patched.
    with patch.object(Scheduler, "is_decided", lambda _, p: all(c.end for c in p.children)):
        waiting = describe(model, problems)
    nested = describe(model, deep) | under_cap(model, deep)
    flat = under_cap(model.using("threads.max_depth=1"), deep)
    tables = {
        "races": {
            "Races": racing,
            "The same model, waiting for every child": waiting,
            "Sequential twin": alone,
        },
        "nesting": {"Nested forks allowed": nested, "The same model, held to one level": flat},
    }
    tested = {problem.question for problem in [*problems, *deep]}
    goals = {
        "No test problem is in the SFT data.": not trained_questions(run, twin_run) & tested,
        "The twin never forks.": not alone["forked"],
        "Under the cap, the racing model is at least 20 points more accurate than the twin.": (
            racing["capped_accuracy"] >= alone["capped_accuracy"] + 0.2
        ),
        "Cancelling the losers of a race saves at least 25% of the tokens.": (
            racing["total_tokens"] <= 0.75 * waiting["total_tokens"]
        ),
        "At least 80% of the deep problems are answered correctly with a nested fork.": (
            nested["right_and_nested"] >= 0.8
        ),
    }
    return tables, goals


def main() -> int:
    run = train("search", "search", PLAIN_GRPO)
    twin = train("search", "search-twin", PLAIN_GRPO, "threads.max_width=1")
    return write_results("search", [SEED], *measure(run, twin))


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
