"""The `Task` protocol, and judging a response by it. A user's own task needs no base class."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Protocol, runtime_checkable

from forkwise.configs.schema import Threads
from forkwise.data.answers.extraction import final_answer
from forkwise.data.answers.reply import reply_of
from forkwise.data.problems import Problem, RowReader
from forkwise.data.response import Response
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status
from forkwise.rewards import is_correct
from forkwise.rewards.calls import Failure, check_failures
from forkwise.rewards.math.letters import picked_letters
from forkwise.rewards.math.notation import normalize


@runtime_checkable
class Task(Protocol):
    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        """Write a correct response in the text form of a trace, or return None if there is none.

        It keeps to `limits.max_width` and `limits.max_depth`. At a width of 1 it is sequential.
        """

    def is_correct(self, response: str, problem: Problem) -> bool:
        """Judge a response's reply: the plain text after its last join and its thinking."""


@runtime_checkable
class ProceduralTask(Task, Protocol):
    """A task that generates its own problems, and so needs no files."""

    def draw(self, rng: Random) -> Problem: ...


def reader_of(task: Task | None) -> RowReader | None:
    """The task's optional `read` method, which parses rows that have columns of their own."""
    return getattr(task, "read", None)


def answer_of(task: Task, conclusion: str, choices: Sequence[str] = ()) -> str:
    """Extract the answer that a majority vote counts, by the task's `final_answer` if any."""
    extract = getattr(task, "final_answer", None)
    reply = reply_of(conclusion)
    if choices and not extract and (picked := picked_letters(reply, choices)) is not None:
        return ", ".join(sorted(picked))
    return str(extract(reply)) if extract else normalize(final_answer(reply))


def same_answer(task: Task, first: str, second: str) -> bool:
    """Whether two results of `answer_of` are equal, so that 1,000 and 1000.0 vote together."""
    has_own_format = hasattr(task, "final_answer")
    return first == second or (not has_own_format and is_correct(f"\\boxed{{{first}}}", second))


def judge_replies(
    task: Task, problems: Sequence[Problem], conclusions: Sequence[str]
) -> list[bool]:
    """Judge each conclusion as the answer to the problem at the same index, or else raise."""
    return [verdict is True for verdict in _verdicts(task, problems, conclusions, strict=True)]


def try_judging(
    task: Task, problems: Sequence[Problem], conclusions: Sequence[str]
) -> list[bool | str]:
    """Judge as `judge_replies` does, but give the message of each call that fails."""
    verdicts = _verdicts(task, problems, conclusions, strict=False)
    return [each.message if isinstance(each, Failure) else each for each in verdicts]


def checker_waits(task: Task) -> bool:
    """Whether the checker runs its calls side by side, so that more processes gain nothing."""
    return getattr(task, "judges_side_by_side", False) is True


def judge_all(
    task: Task,
    problems: Sequence[Problem],
    responses: Sequence[Response],
    samples: int = 1,
    *,
    strict: bool = True,
) -> list[Rollout]:
    """Judge each response to the problem at the same index. One that did not complete is wrong.

    Each `samples` in a row share a problem. Unless `strict`, a response that the checker fails on
    comes back `unscored`, and the caller uses `check_judged` to learn of a checker that is down.
    """
    rollouts = [
        Rollout(problem, response, False if problem.has_gold() else None, index % samples)
        for index, (problem, response) in enumerate(zip(problems, responses, strict=True))
    ]
    asked = [index for index, rollout in enumerate(rollouts) if _needs_verdict(rollout)]
    conclusions = [responses[index].conclusion for index in asked]
    verdicts = _verdicts(task, [problems[index] for index in asked], conclusions, strict=strict)
    for index, verdict in zip(asked, verdicts, strict=True):
        if isinstance(verdict, Failure):
            rollouts[index] = replace(rollouts[index], correct=None, unscored=verdict.message)
        else:
            rollouts[index] = replace(rollouts[index], correct=verdict)
    return rollouts


def check_judged(rollouts: Sequence[Rollout]) -> None:
    """Stop if the checker failed on most of the rollouts that it was asked about."""
    asked = [r for r in rollouts if _needs_verdict(r) and _has_reply(r.response.conclusion)]
    check_failures([rollout.unscored for rollout in asked if rollout.unscored], len(asked))


def judge_reply(task: Task, problem: Problem, conclusion: str) -> bool:
    return judge_replies(task, [problem], [conclusion])[0]


def _needs_verdict(rollout: Rollout) -> bool:
    return rollout.problem.has_gold() and rollout.response.status is Status.COMPLETE


def _has_reply(conclusion: str) -> bool:
    return not conclusion or bool(reply_of(conclusion))


def _verdicts(
    task: Task, problems: Sequence[Problem], conclusions: Sequence[str], *, strict: bool
) -> list[bool | Failure]:
    """Have the task judge the replies without their thinking. Thinking with no reply is wrong."""
    asked = {
        index: (reply_of(conclusion), problem)
        for index, (conclusion, problem) in enumerate(zip(conclusions, problems, strict=True))
        if _has_reply(conclusion)
    }
    if judge_together := getattr(task, "judge_together", None):  # a checker that waits
        verdicts = judge_together([*asked.values()], strict=strict)
    else:
        verdicts = [bool(task.is_correct(*pair)) for pair in asked.values()]
    found = dict(zip(asked, verdicts, strict=True))
    return [found.get(index, False) for index in range(len(problems))]
