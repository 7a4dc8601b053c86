"""Having a model answer problems, and judging each answer."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from forkwise.data.files import write_rows
from forkwise.data.problems import Problem
from forkwise.data.response import Row, response_row
from forkwise.engine.episode import FixedFork
from forkwise.engine.reasoner import Reasoner
from forkwise.tasks.task import Task, judge_episode


def evaluate(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    *,
    batch_size: int,
    temperature: float = 0.0,
    samples: int = 1,
    fixed: FixedFork | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Row]:
    """`samples` rows for each problem in turn."""
    reasoner.check_prompts(problems)  # one that cannot start would count as a path of 0
    asked = [problem for problem in problems for _ in range(samples)]
    responses = reasoner.generate_batch(
        [problem.turns() for problem in asked],
        temperature=temperature,
        batch_size=batch_size,
        progress=progress,
        fixed=fixed,
    )
    return [
        {
            **response_row(response, reasoner.vocabulary),
            "sample": index % samples,
            "answer": problem.answer,
            "difficulty": problem.difficulty,
            "correct": judge_episode(task, problem, response.status, response.conclusion),
            "seconds": response.seconds,
        }
        for index, (problem, response) in enumerate(zip(asked, responses, strict=True))
    ]


def write_rollouts(path: Path, rows: Iterable[Row]) -> None:
    """With no time in them, so that the same samples give the same file."""
    write_rows(path, ({k: v for k, v in row.items() if k != "seconds"} for row in rows))
