"""The `Task` protocol, and judging a response by it. A user's own task needs no base class."""

from collections.abc import Sequence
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


def judge_reply(task: Task, problem: Problem, conclusion: str) -> bool:
    """Have the task judge the reply without its thinking. Thinking with no reply is wrong."""
    reply = reply_of(conclusion)
    if conclusion and not reply:
        return False
    return task.is_correct(reply, problem)


def judge_response(task: Task, problem: Problem, response: Response, sample: int = 0) -> Rollout:
    """Judge a response, for rewards and evaluation alike. One that did not complete is wrong."""
    if not problem.has_gold():
        return Rollout(problem, response, None, sample)
    correct = response.status is Status.COMPLETE and judge_reply(task, problem, response.conclusion)
    return Rollout(problem, response, correct, sample)


def judge_replies(
    task: Task, problems: Sequence[Problem], conclusions: Sequence[str]
) -> list[bool]:
    """Judge each conclusion as the answer to the problem at the same index."""
    return [judge_reply(task, *pair) for pair in zip(problems, conclusions, strict=True)]


def judge_all(
    task: Task, problems: Sequence[Problem], responses: Sequence[Response], samples: int = 1
) -> list[Rollout]:
    """Judge each response to the problem at the same index. `samples` in a row share a problem."""
    pairs = enumerate(zip(problems, responses, strict=True))
    return [judge_response(task, *pair, index % samples) for index, pair in pairs]
