"""Rejection sampling: keeping the model's own traces that are correct, complete and fast."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from forkwise.configs.schema import Reward, SftStage
from forkwise.data.problems import Problem
from forkwise.data.response import Response
from forkwise.data.rollout import Rollout
from forkwise.data.tokenization import SftExample
from forkwise.data.trace import Status
from forkwise.engine.reasoner import Reasoner
from forkwise.tasks.task import Task, check_judged, judge_all

_UNSCORED = "that the checker failed on"
_MIN_PROBLEMS = 4  # judged together, so that one bad problem does not pass for a broken checker

_log = logging.getLogger(__name__)


def sample_traces(
    reasoner: Reasoner,
    task: Task,
    problems: Sequence[Problem],
    stage: SftStage,
    block: range,
    *,
    batch_size: int,
    progress: Callable[[int, int], None],
    concurrency: int = Reward.concurrency,
) -> tuple[list[SftExample], Counter[str]]:
    """Sample traces to train on, with the very ids that were sampled, and count those dropped.

    Only the problems in `block` are answered, with the seeds that they have among all of them.
    """
    questions = [problem.turns() for problem in problems]
    no_forks = replace(reasoner.inference.threads, max_depth=0)
    # Long answers take much memory, so they are judged as they arrive and only the kept ones stay.
    others = {index for index in range(len(problems)) if index not in block}
    repeated = [question for question in questions for _ in range(stage.samples)]
    skip = {number for number in range(len(repeated)) if number // stage.samples in others}
    total, done = (len(problems) - len(others)) * (stage.samples + 1), 0

    def judged(
        responses: Iterable[tuple[int, Response]], samples: int
    ) -> Iterator[tuple[int, Rollout]]:
        nonlocal done
        size = max(concurrency, _MIN_PROBLEMS * samples)
        waiting: list[tuple[int, Response]] = []
        for pair in responses:
            progress(done := done + 1, total)
            waiting.append(pair)
            if len(waiting) == 2 * size:  # some stay, so that the last batch is no small one
                yield from _judge(task, problems, waiting[:size], samples)
                del waiting[:size]
        yield from _judge(task, problems, waiting, samples)

    sequential = reasoner.using(threads=no_forks)
    answers = sequential.as_completed(questions, batch_size=batch_size, skip=others)
    bars = {index: latency_to_beat(answer) for index, answer in judged(answers, 1)}
    samples = reasoner.as_completed(
        repeated, temperature=stage.temperature, batch_size=batch_size, skip=skip
    )
    unfinished: dict[int, dict[int, Rollout]] = defaultdict(dict)  # by problem, then by sample
    kept: dict[int, SftExample] = {}
    reasons: dict[int, str] = {}
    for number, rollout in judged(samples, stage.samples):
        unfinished[index := number // stage.samples][number] = rollout
        if len(unfinished[index]) < stage.samples:
            continue
        group = dict(sorted(unfinished.pop(index).items()))
        verdicts = reasons_to_drop([*group.values()], bars[index])
        for (place, sample), reason in zip(group.items(), verdicts, strict=True):
            if reason:
                reasons[place] = reason
            else:  # nothing will read the columns again
                problem = replace(sample.problem, text=sample.response.text, columns={})
                kept[place] = SftExample(problem, sample.response.trace)
    return [kept[n] for n in sorted(kept)], Counter(reasons[n] for n in sorted(reasons))


def _judge(
    task: Task, problems: Sequence[Problem], numbered: Sequence[tuple[int, Response]], samples: int
) -> Iterator[tuple[int, Rollout]]:
    numbers, responses = [n for n, _ in numbered], [response for _, response in numbered]
    rollouts = judge_all(task, [problems[n // samples] for n in numbers], responses, strict=False)
    check_judged(rollouts)
    if unscored := [rollout.unscored for rollout in rollouts if rollout.unscored]:
        _log.warning("%s. %d samples have no verdict.", unscored[0], len(unscored))
    return zip(numbers, rollouts, strict=True)


def latency_to_beat(sequential: Rollout) -> float:
    """Return the latency of the greedy answer with forks forbidden. A wrong one sets no bar."""
    return math.inf if sequential.correct is False else sequential.response.latency


def reasons_to_drop(samples: Sequence[Rollout], sequential_latency: float) -> list[str | None]:
    """Give the reason to drop each sample of one problem, or None for a sample to keep."""
    times = [sample.response.latency for sample in samples if sample.correct]

    def reason(sample: Rollout) -> str | None:
        response = sample.response
        if response.status is not Status.COMPLETE:
            return f"that did not complete ({response.status})"
        if not sample.correct:
            return _UNSCORED if sample.unscored else "with a wrong answer"
        if response.latency > sequential_latency:
            return "slower than the sequential answer"
        # The mean of equal floats may round to below them.
        if response.latency > max(fmean(times), min(times)):
            return "slower than the mean of their problem's correct samples"
        return None

    return list(map(reason, samples))
