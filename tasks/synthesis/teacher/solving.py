"""Having the teacher solve the problems that come with an answer and no solution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from forkwise.configs.schema import Teacher
from forkwise.data.loaders.responses import RowResponse
from forkwise.data.markup import escape
from forkwise.data.problems import Problem
from forkwise.data.tokenization import split_thinking
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher.client import TeacherClient
from forkwise.tasks.synthesis.teacher.judging import judge_traces
from forkwise.tasks.synthesis.teacher.prompts import solving_request
from forkwise.tasks.synthesis.teacher.replies import Fault, TeacherReply
from forkwise.tasks.task import Task, try_judging

_HOPELESS = (Fault.REFUSED, Fault.UNJUDGED)  # another attempt would meet the same


@dataclass(frozen=True)
class Attempt:
    """One of the teacher's attempts at a problem. With no `fault`, its text is a correct trace."""

    number: int  # from 0
    text: str
    fault: Fault | None


def solve(
    task: Task, problems: Sequence[Problem], client: TeacherClient, teacher: Teacher, stage: str
) -> list[Attempt]:
    """Return the correct attempt at each problem, or else the last."""
    if not problems:
        return []
    try_judging(task, problems[:1], [problems[0].answer])  # raises if the task may not judge
    attempts = range(1 if teacher.temperature == 0 else teacher.attempts)
    made: list[dict[int, Attempt]] = [{} for _ in problems]

    def judge(number: int, replies: Mapping[int, TeacherReply]) -> None:
        tried = _judge(task, [problems[row] for row in replies], [*replies.values()], number)
        for row, attempt in zip(replies, tried, strict=True):
            made[row][number] = attempt

    def open_rows(number: int) -> list[int]:
        return [
            row
            for row, tried in enumerate(made)
            if number not in tried
            and all(a.fault not in (None, *_HOPELESS) for a in tried.values())
        ]

    # Whole replies in the cache come first, or a failed attempt before them would be paid again.
    for number in attempts:
        cached = {i: client.cached(solving_request(problems[i], number)) for i in open_rows(number)}
        judge(number, {row: reply for row, reply in cached.items() if reply and not reply.fault()})
    for number in attempts:
        requests = {row: solving_request(problems[row], number) for row in open_rows(number)}
        replies = client.ask(requests.values(), f"{stage} attempt {number + 1}")
        judge(number, {row: replies[request] for row, request in requests.items()})
    return [max(tried.values(), key=lambda a: (not a.fault, a.number)) for tried in made]


def _judge(
    task: Task, problems: Sequence[Problem], replies: Sequence[TeacherReply], number: int
) -> list[Attempt]:
    attempts = [_read(reply, number) for reply in replies]
    readable = [index for index, attempt in enumerate(attempts) if not attempt.fault]
    traces = [(problems[index], attempts[index].text) for index in readable]
    faults = judge_traces(task, traces, Fault.UNSOLVED, Fault.UNREADABLE)
    for index, fault in zip(readable, faults, strict=True):
        attempts[index] = replace(attempts[index], fault=fault)
    return attempts


def _read(reply: TeacherReply, number: int) -> Attempt:
    """Make a reply a sequential trace, with all of its thinking in one block before the answer."""
    if fault := reply.fault():
        return Attempt(number, reply.error or reply.thinking + reply.text, fault)
    text = reply.text.strip()
    try:
        (reply.thinking + text).encode()  # JSON can carry half of a character
        inline, answer = split_thinking(text) or ("", text)
    except (UserError, UnicodeEncodeError):
        return Attempt(number, text, Fault.UNREADABLE)
    thinking = reply.thinking.strip()
    response = RowResponse(thinking, text) if thinking else RowResponse(inline.strip(), answer)
    return Attempt(number, escape(response.text().strip()), None)
