"""How well, and how soon, a model answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from forkwise.data.problems import Problem
from forkwise.data.trace import Fork, Thread
from forkwise.engine.reasoner import Reasoner, Response
from forkwise.tasks.task import Task, judge_episode

Row = dict[str, Any]


def response_row(response: Response) -> Row:
    """As `generate --json` prints it."""
    row = {name: value for name, value in vars(response).items() if name != "trace"}
    return row | {"ids": _ids(response.trace.root)}


def evaluate(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    *,
    batch_size: int,
    temperature: float = 0.0,
    progress: Callable[[int, int], None] | None = None,
) -> list[Row]:
    """One row for each problem."""
    reasoner.check_prompts(problems)  # one that cannot start would count as a path of 0
    questions = [problem.question for problem in problems]
    responses = reasoner.generate_batch(
        questions, temperature=temperature, batch_size=batch_size, progress=progress
    )
    rows: list[Row] = []
    for problem, response in zip(problems, responses, strict=True):
        correct = judge_episode(task, problem, response.status, response.conclusion)
        rows.append(response_row(response) | {"answer": problem.answer, "correct": correct})
    return rows


def summarize(rows: Sequence[Row]) -> Row:
    """The `eval` object."""
    forks = [width for row in rows for width in row["widths"]]
    return {
        "problems": len(rows),
        "accuracy": fmean(row["correct"] for row in rows),
        "critical_path": fmean(row["critical_path"] for row in rows),
        "latency": fmean(row["latency"] for row in rows),
        "total_tokens": fmean(row["total_tokens"] for row in rows),
        "spawn_rate": fmean(bool(row["widths"]) for row in rows),
        "nested_rate": fmean(row["depth"] > 1 for row in rows),
        "mean_width": fmean(forks) if forks else 0.0,
        "statuses": dict(Counter(str(row["status"]) for row in rows)),
    }


def _ids(thread: Thread) -> list[Row]:
    """The tree as it was sampled: text alone would not give the same ids back."""
    return [
        {"race" if part.race else "spawn": [_ids(child) for child in part.children]}
        if isinstance(part, Fork)
        else {"sampled" if part.sampled else "inserted": list(part.ids)}
        for part in thread.parts
    ]
