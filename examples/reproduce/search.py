"""Check that a run of `search` gains from races and from nesting.

Usage: python .ci/check_search.py RUN TWIN_RUN
"""

import sys
from pathlib import Path
from random import Random
from statistics import fmean, median
from unittest.mock import patch

from check_learning import read_rows, report
from transformers import AutoTokenizer

from forkwise import Problem, Reasoner, Response
from forkwise.configs.load import load_config
from forkwise.configs.schema import Threads
from forkwise.data.text import parse
from forkwise.data.trace import critical_path
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.scheduler import Scheduler
from forkwise.tasks.builtin.search import Search
from forkwise.tasks.splits import Split, draw_problems


def answer(reasoner: Reasoner, problems: list[Problem]) -> list[Response]:
    questions = [problem.question for problem in problems]
    batches = (questions[start : start + 125] for start in range(0, len(questions), 125))
    return [response for batch in batches for response in reasoner.generate_batch(batch)]


def accuracy(responses: list[Response], problems: list[Problem], depth: int = 0) -> float:
    """Of right answers from trees at least this deep."""
    return fmean(
        r.status == "complete" and r.text.endswith(f" so {p.answer}") and r.depth >= depth
        for r, p in zip(responses, problems, strict=True)
    )


def main(run: Path, twin_run: Path) -> int:
    seed = load_config(str(run / "config.yaml")).seed
    problems = draw_problems(Search(), Split.TEST, 500, seed)
    deep = draw_problems(Search(deep_share=1), Split.TEST, 500, seed)
    vocabulary = ModelVocabulary(AutoTokenizer.from_pretrained(run / "model"))

    def sequential_median(among: list[Problem]) -> int:
        texts = (Search().trace(p, Random(0), Threads(max_width=1)) or "" for p in among)
        return int(median(critical_path(parse(text, vocabulary)) for text in texts))

    model, twin = Reasoner(run / "model"), Reasoner(twin_run / "model")
    cap = f"threads.max_tokens={sequential_median(problems)}"
    deep_cap = f"threads.max_tokens={sequential_median(deep)}"
    racing, alone, nested = answer(model, problems), answer(twin, problems), answer(model, deep)
    # The same model, with each race kept open until every child has ended.
    with patch.object(Scheduler, "is_decided", lambda _, p: all(c.end for c in p.children)):
        waiting = answer(model, problems)
    capped, twin_capped = (
        accuracy(answer(m.using(cap), problems), problems) for m in (model, twin)
    )
    tokens, waited = (fmean(r.total_tokens for r in rs) for rs in (racing, waiting))
    figures = {
        "accuracy": accuracy(racing, problems),
        "accuracy of the twin": accuracy(alone, problems),
        "critical path": fmean(r.critical_path for r in racing),
        "critical path of the twin": fmean(r.critical_path for r in alone),
        f"accuracy at {cap}": capped,
        f"accuracy of the twin at {cap}": twin_capped,
        "share that races": fmean("<race>" in r.text for r in racing),
        "tokens": tokens,
        "tokens when waiting for every child": waited,
        "deep problems: right, and two deep": accuracy(nested, deep, depth=2),
        **{
            f"deep problems: accuracy at {deep_cap} and {depth}": accuracy(
                answer(model.using(deep_cap, depth), deep), deep
            )
            for depth in ("threads.max_depth=2", "threads.max_depth=1")
        },
    }
    for name, value in figures.items():
        print(f"{name}: {value:.3f}")
    files = [*run.glob("traces/*.jsonl"), *twin_run.glob("traces/*.jsonl")]
    trained = {row["question"] for path in files for row in read_rows(path)}
    goals = {
        "test problems are held out": not trained & {p.question for p in [*problems, *deep]},
        "the twin is sequential": not any(r.widths for r in alone),
        "20 points above the twin under the cap": capped >= twin_capped + 0.2,
        "25% fewer tokens than waiting": tokens <= 0.75 * waited,
        "80% of deep problems are right and two deep": accuracy(nested, deep, depth=2) >= 0.8,
    }
    return 0 if report(goals) else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
