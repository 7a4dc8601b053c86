"""Having a model answer problems, and judging each answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkwise.data.problems import Problem
from forkwise.data.response import Response
from forkwise.data.rollout import Rollout
from forkwise.engine.reasoner import Reasoner
from forkwise.storage.files import write_rows
from forkwise.tasks.task import Task, judge_response


def evaluate(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    *,
    batch_size: int,
    temperature: float = 0.0,
    samples: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> list[Rollout]:
    """Answer and judge the problems, which gives `samples` rollouts for each in turn."""
    responses: dict[int, Response] = {}
    decoding = {"batch_size": batch_size, "temperature": temperature}
    for index, response in sample_responses(reasoner, problems, samples=samples, **decoding):
        responses[index] = response
        if progress:
            progress(len(responses), samples * len(problems))
    return judge_responses(task, problems, samples, responses)


def sample_responses(
    reasoner: Reasoner, problems: Sequence[Problem], *, samples: int, **decoding: Any
) -> Iterator[tuple[int, Response]]:
    """Yield each response as it ends, with its index among all samples of all problems."""
    reasoner.check_prompts(problems)  # one that is too long would count as a critical path of 0
    prompts = [problem.turns() for problem in problems for _ in range(samples)]
    return reasoner.as_completed(prompts, **decoding)


def judge_responses(
    task: Task, problems: Sequence[Problem], samples: int, responses: Mapping[int, Response]
) -> list[Rollout]:
    """Judge the responses of `sample_responses`, and put them in order."""
    return [
        judge_response(task, problems[index // samples], responses[index], index % samples)
        for index in sorted(responses)
    ]


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    write_rows(path, map(Rollout.to_json, rollouts))
