"""Having a model answer problems, and judging each answer."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from forkwise.data.problems import Problem
from forkwise.data.response import Row, response_row
from forkwise.data.trace import Status
from forkwise.engine.episode import FixedFork
from forkwise.engine.reasoner import Reasoner
from forkwise.storage.files import write_rows
from forkwise.tasks.task import Task, judge_episode


def evaluate(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    *,
    batch_size: int,
    temperature: float = 0.0,
    samples: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> list[Row]:
    """Answer and judge the problems, which gives `samples` rows for each in turn."""
    answers: dict[int, Row] = {}
    for index, row in answer_rows(
        reasoner, problems, batch_size=batch_size, temperature=temperature, samples=samples
    ):
        answers[index] = row
        if progress:
            progress(len(answers), samples * len(problems))
    return judge_rows(task, problems, samples, answers)


def answer_rows(
    reasoner: Reasoner,
    problems: Sequence[Problem],
    *,
    batch_size: int,
    temperature: float,
    samples: int,
    fixed: FixedFork | None = None,
    skip: Container[int] = (),
) -> Iterator[tuple[int, Row]]:
    """Yield each answer as it ends, with its index among all samples of all problems."""
    reasoner.check_prompts(problems)  # one that cannot start would count as a path of 0
    asked = [problem.turns() for problem in problems for _ in range(samples)]
    for index, response in reasoner.as_completed(
        asked, temperature=temperature, batch_size=batch_size, fixed=fixed, skip=skip
    ):
        yield index, response_row(response, reasoner.vocabulary) | {"seconds": response.seconds}


def judge_rows(
    task: Task, problems: Sequence[Problem], samples: int, answers: Mapping[int, Row]
) -> list[Row]:
    """The rows of `answer_rows` in order, each with a verdict, which is None with no gold."""
    rows = []
    for index, row in sorted(answers.items()):
        problem, status = problems[index // samples], Status(row["status"])
        verdict = None
        if problem.has_gold():
            verdict = judge_episode(task, problem, status, row["conclusion"])
        about = {
            "sample": index % samples,
            "answer": problem.answer,
            "difficulty": problem.difficulty,
        }
        rows.append({**row, "status": status, **about, "correct": verdict})
    return rows


def write_rollouts(path: Path, rows: Iterable[Row]) -> None:
    """With no time in them, so that the same samples give the same file."""
    write_rows(path, ({k: v for k, v in row.items() if k != "seconds"} for row in rows))
