"""`calls`: reply to a request with the tool calls that it needs, each written by a thread.

    <spawn><task> weather<task> table</spawn>
    <thread><return>get_weather city: Oslo</thread><thread><return>book_table guests: 4</thread>

The parent writes nothing after the join, so the threads' results are the reply. The answer of a
problem is its calls, in the notation of `data/tool_calls.py`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any

from forkwise.configs.schema import Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.loaders.tool_rows import read_tool_row
from forkwise.data.markup import Branch, escape, spawn
from forkwise.data.problems import Problem
from forkwise.data.tool_calls import ToolCall, read_calls, write_calls
from forkwise.errors import UserError
from forkwise.tasks.builtin.common import split_at

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*")  # of snake_case and CamelCase


@dataclass(frozen=True)
class ToolCalls:
    list_tools: bool = True  # whether the prompt describes the tools of a row, or of a request

    def __post_init__(self) -> None:
        if not isinstance(self.list_tools, bool):
            raise UserError("task.options.list_tools must be true or false")

    def read(self, columns: Mapping[str, Any]) -> Problem | None:
        if columns.keys() >= {"question", "answer", "text"}:  # a row of a run's own trace file
            return None
        return read_tool_row(columns, list_tools=self.list_tools)

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        """Give each call a thread. Past `limits.max_width`, neighbouring calls share one."""
        calls = _gold(problem)
        if (width := min(len(calls), limits.max_width)) < 2:
            return escape(problem.answer)
        cuts = [len(calls) * n // width for n in range(1, width)]
        groups = zip(split_at(_tasks(calls), cuts), split_at(calls, cuts), strict=True)
        return spawn([Branch("".join(tasks), "", write_calls(own)) for tasks, own in groups])

    def is_correct(self, response: str, problem: Problem) -> bool:
        made = read_calls(reply_of(response))
        return made is not None and _values(made) == _values(_gold(problem))

    def final_answer(self, response: str) -> str:
        if (calls := read_calls(reply_of(response))) is None:
            return ""
        ordered = (ToolCall(call.name, dict(sorted(call.arguments.items()))) for call in calls)
        return "\n".join(sorted(write_calls([call]) for call in ordered)) or "no call"


def _gold(problem: Problem) -> list[ToolCall]:
    if (calls := read_calls(problem.answer)) is None:
        raise UserError(f"{problem.place()}: the answer must be calls, such as: f city: Oslo")
    return calls


def _values(calls: Sequence[ToolCall]) -> Counter[Any]:
    return Counter(call.value() for call in calls)


def _tasks(calls: Sequence[ToolCall]) -> list[str]:
    """Name each call as briefly as tells it from the earlier ones: tasks are on the critical path.

    That is the last word of its function's name. If an earlier call has the same, a word of its
    arguments follows that those calls lack, or else a number.
    """
    tasks: list[str] = []
    seen: dict[str, set[str]] = {}  # the words of the earlier calls, by their name's last word
    for call in calls:
        task = name = f" {(_NAME_WORD.findall(call.name) or [call.name])[-1].lower()}"
        words = [*_words(call.arguments)]
        if name in seen:
            new = next((word for word in words if word not in seen[name]), None)
            task += f" {new or next(n for n in count(2) if f'{name} {n}' not in tasks)}"
        seen.setdefault(name, set()).update(words)
        tasks.append(task)
    return tasks


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _words(item)
    else:
        yield from re.findall(r"\w{1,24}", str(value))
