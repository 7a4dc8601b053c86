"""Having a model answer problems, and judging each answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkwise.configs.sampling import EvalSampling
from forkwise.data.problems import Problem
from forkwise.data.response import Response, Row
from forkwise.data.rollout import Rollout
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.metrics import summarize
from forkwise.storage.files import write_rows
from forkwise.tasks.held_out import ProblemSet, coverage
from forkwise.tasks.task import Task, judge_all


def evaluate(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    *,
    batch_size: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    samples: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> list[Rollout]:
    """Answer and judge the problems, which gives `samples` rollouts for each in turn."""
    responses: dict[int, Response] = {}
    decoding = {
        "batch_size": batch_size,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
    }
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
    order = sorted(responses)
    judged = judge_all(task, [problems[i // samples] for i in order], [responses[i] for i in order])
    return [replace(each, sample=i % samples) for i, each in zip(order, judged, strict=True)]


def score(
    rollouts: Sequence[Rollout],
    sets: Sequence[ProblemSet],
    sampling: EvalSampling,
    max_tokens: int,
    others: Sequence[Rollout] = (),
) -> Row:
    """Compute the `eval` object of the answers to these sets, with what they were measured on."""
    terms = coverage(sets) | {"max_tokens": max_tokens} | sampling.stored()
    return summarize(rollouts, others) | terms


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    write_rows(path, map(Rollout.to_json, rollouts))
