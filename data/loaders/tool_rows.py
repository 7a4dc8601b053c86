"""Reading a row of OpenAI `messages` with `tool_calls`, and optional `tools`, as a problem."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from forkwise.data.loaders.cells import Row, filled, list_columns, parse_nested, present
from forkwise.data.loaders.columns import KNOWN
from forkwise.data.loaders.prompts import CHAT, SYSTEM, TOOLS
from forkwise.data.loaders.rows import Source, read_rows
from forkwise.data.problems import Problem
from forkwise.data.tool_chats import calls_of, has_calls, role_of, tool_names, tool_turns
from forkwise.errors import UserError

# TRL's other layout for a conversation is `prompt` and then `completion`.
_MESSAGES = (*((name,) for name in CHAT), ("prompt", "completion"))
_FIRST_ROWS = 100
_SPELLED_CALL = re.compile(
    r"<(?:\|?tool_call|function|\|python_tag)|\[TOOL_CALLS\]|^> \s*\[\w[\w.]*\("
    r"""|["']name["']\s*:[^{}]{1,200}["'](?:arguments|parameters)["']\s*:"""
)


def holds_tool_calls(source: Source) -> bool:
    """Whether most of a source's first rows have messages, and offer tools or call one."""
    found = [*map(_uses_tools, islice(_rows(source), _FIRST_ROWS))]
    return 2 * sum(found) > len(found)


def offers_tools(source: Source) -> bool:
    return any(present(row, TOOLS) for row in _rows(source))


def _rows(source: Source) -> Iterator[Row]:
    with suppress(UserError):  # the reading of its problems names any fault
        yield from (row for _, row in read_rows(source, KNOWN) if isinstance(row, dict))


def _uses_tools(row: Row) -> bool:
    messages = _messages(row)
    return bool(messages and present(row, TOOLS)) or any(map(has_calls, messages))


def read_tool_row(row: Row, *, list_tools: bool) -> Problem:
    """Read a row whose gold is its last message with calls, or with none, its last reply."""
    if not (messages := _messages(row)):
        raise UserError(f"no column with a list of messages (found: {list_columns(row)})")
    # OpenAI's files mark a reply that is not to be learned with a weight of 0.
    replies = [
        at for at, m in enumerate(messages) if role_of(m) == "assistant" and m.get("weight") != 0
    ]
    if not replies:
        raise UserError("the messages need the assistant's reply, as OpenAI's role and tool_calls")
    first = last = max((at for at in replies if has_calls(messages[at])), default=replies[-1])
    while first - 1 in replies:  # some logs give each of the parallel calls its own message
        first -= 1
    gold = [message for message in messages[first : last + 1] if has_calls(message)]
    tools = next(iter(present(row, TOOLS).values()), None)
    called = [call.name for message in gold for call in calls_of(message)]
    if tools is not None and (unknown := {*called} - {*tool_names(tools)}):
        raise UserError(f"the reply calls {min(unknown)}, which is not among the row's tools")
    if not (gold or messages[last].get("content")):
        raise UserError("the assistant's reply has neither tool_calls nor content")
    system = [{"role": "system", "content": cell} for cell in present(row, SYSTEM).values()]
    said = [*system, *messages[:first], *(gold or [messages[last]])]
    turns = tool_turns(said, tools if list_tools else None)
    if len(turns) < 2 or turns[-2][0] != "user" or not turns[-2][1].strip():
        raise UserError("the reply must follow a user's message, or a tool's result")
    if not gold and _SPELLED_CALL.search(turns[-1][1]):
        raise UserError("the reply spells a call out in its content; put that in tool_calls")
    label = f"{len(called)} call{'s' * (len(called) != 1)}"
    return Problem(turns[-2][1], turns[-1][1], history=turns[:-2], difficulty=label)


def _messages(row: Row) -> list[Mapping[str, Any]]:
    for names in _MESSAGES:
        cells = [*map(parse_nested, filled(row, names).values())]
        if len(cells) == len(names) and all(isinstance(cell, list) for cell in cells):
            messages = [parse_nested(message) for cell in cells for message in cell]
            if all(isinstance(message, Mapping) for message in messages):
                return [{str(key).lower(): value for key, value in m.items()} for m in messages]
    return []
