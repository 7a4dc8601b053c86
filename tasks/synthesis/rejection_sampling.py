"""Rejection sampling: keeping the model's own traces that are correct, complete and fast."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from forkwise.configs.schema import SftStage
from forkwise.data.problems import Problem
from forkwise.data.response import Response
from forkwise.data.tokenization import SftExample
from forkwise.data.trace import Status
from forkwise.engine.reasoner import Reasoner
from forkwise.models.context import usable_prompts
from forkwise.tasks.task import Task, judge_response


def sample_traces(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    stage: SftStage,
    *,
    batch_size: int,
    progress: Callable[[int, int], None],
) -> tuple[list[SftExample], Counter[str]]:
    """Sample traces to train on, with the very ids that were sampled, and count those dropped."""
    problems, _ = usable_prompts(problems, reasoner.config, reasoner.vocabulary, "self-training")
    kept: list[tuple[Problem, Response]] = []
    dropped: Counter[str] = Counter()
    questions = [problem.turns() for problem in problems]
    no_forks = replace(reasoner.inference.threads, max_depth=0)
    sequential = reasoner.using(threads=no_forks).generate_batch(questions, batch_size=batch_size)
    repeated = [question for question in questions for _ in range(stage.samples)]
    samples = reasoner.generate_batch(
        repeated, temperature=stage.temperature, batch_size=batch_size, progress=progress
    )
    for index, problem in enumerate(problems):
        group = samples[index * stage.samples : (index + 1) * stage.samples]
        reasons = reasons_to_drop(task, problem, group, sequential[index])
        dropped.update(filter(None, reasons))
        kept += [(problem, s) for s, reason in zip(group, reasons, strict=True) if not reason]
    return [SftExample(replace(p, text=s.text), s.trace) for p, s in kept], dropped


def reasons_to_drop(
    task: Task, problem: Problem, samples: Sequence[Response], sequential: Response
) -> list[str | None]:
    """Give the reason to drop each sample of one problem, or None for a sample to keep.

    `sequential` is the greedy answer with forks forbidden.
    """
    *right, solved_alone = (
        bool(judge_response(task, problem, response).correct) for response in [*samples, sequential]
    )
    times = [sample.latency for sample, correct in zip(samples, right, strict=True) if correct]

    def reason(sample: Response, correct: bool) -> str | None:
        if sample.status is not Status.COMPLETE:
            return f"that did not complete ({sample.status})"
        if not correct:
            return "with a wrong answer"
        if solved_alone and sample.latency > sequential.latency:
            return "slower than the sequential answer"
        # The mean of equal floats may round to below them.
        if sample.latency > max(fmean(times), min(times)):
            return "slower than the mean of their problem's correct samples"
        return None

    return list(map(reason, samples, right))
