"""Rejection sampling: keeping the model's own traces that are correct, complete and fast."""

import math
from collections import Counter, defaultdict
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
    block: range,
    *,
    batch_size: int,
    progress: Callable[[int, int], None],
) -> tuple[list[SftExample], Counter[str]]:
    """Sample traces to train on, with the very ids that were sampled, and count those dropped.

    Only the problems in `block` are answered, with the seeds that they have among all of them.
    """
    problems, _ = usable_prompts(problems, reasoner.config, reasoner.vocabulary, "self-training")
    questions = [problem.turns() for problem in problems]
    no_forks = replace(reasoner.inference.threads, max_depth=0)
    # Long answers take much memory, so each is judged as it arrives and only the kept ones stay.
    others = {index for index in range(len(problems)) if index not in block}
    repeated = [question for question in questions for _ in range(stage.samples)]
    skip = {number for number in range(len(repeated)) if number // stage.samples in others}
    total, bars = (len(problems) - len(others)) * (stage.samples + 1), dict[int, float]()
    sequential = reasoner.using(threads=no_forks)
    for index, answer in sequential.as_completed(questions, batch_size=batch_size, skip=others):
        bars[index] = latency_to_beat(task, problems[index], answer)
        progress(len(bars), total)
    samples = reasoner.as_completed(
        repeated, temperature=stage.temperature, batch_size=batch_size, skip=skip
    )
    unfinished: dict[int, dict[int, Response]] = defaultdict(dict)  # by problem, then by sample
    kept: dict[int, SftExample] = {}
    reasons: dict[int, str] = {}
    for done, (number, response) in enumerate(samples, len(bars) + 1):
        progress(done, total)
        unfinished[index := number // stage.samples][number] = response
        if len(unfinished[index]) < stage.samples:
            continue
        group, problem = dict(sorted(unfinished.pop(index).items())), problems[index]
        verdicts = reasons_to_drop(task, problem, [*group.values()], bars[index])
        for (place, sample), reason in zip(group.items(), verdicts, strict=True):
            if reason:
                reasons[place] = reason
            else:
                kept[place] = SftExample(replace(problem, text=sample.text), sample.trace)
    return [kept[n] for n in sorted(kept)], Counter(reasons[n] for n in sorted(reasons))


def latency_to_beat(task: Task, problem: Problem, sequential: Response) -> float:
    """Return the latency of the greedy answer with forks forbidden. A wrong one sets no bar."""
    return sequential.latency if judge_response(task, problem, sequential).correct else math.inf


def reasons_to_drop(
    task: Task, problem: Problem, samples: Sequence[Response], sequential_latency: float
) -> list[str | None]:
    """Give the reason to drop each sample of one problem, or None for a sample to keep."""
    right = [bool(judge_response(task, problem, sample).correct) for sample in samples]
    times = [sample.latency for sample, correct in zip(samples, right, strict=True) if correct]

    def reason(sample: Response, correct: bool) -> str | None:
        if sample.status is not Status.COMPLETE:
            return f"that did not complete ({sample.status})"
        if not correct:
            return "with a wrong answer"
        if sample.latency > sequential_latency:
            return "slower than the sequential answer"
        # The mean of equal floats may round to below them.
        if sample.latency > max(fmean(times), min(times)):
            return "slower than the mean of their problem's correct samples"
        return None

    return list(map(reason, samples, right))
