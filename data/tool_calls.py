"""Tool calls, and the notation in which a model writes them: one call on each line.

    get_weather city: New York days: 3
    send_mail to: ["a@example.org"] subject: "Re: lunch"

A value is JSON, but a string goes without quotes wherever it still reads back the same. A reply in
words, which calls nothing, starts with `WORDS`.
"""

import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forkwise.data.answers.reply import reply_of

TASK, LIST_TOOLS = "calls", "list_tools"  # the task that teaches this notation, and its option
WORDS = "> "
MAX_NESTING = 32

NAME = re.compile(r"[\w.-]{1,128}")
_STRING = r'"(?:[^"\\]|\\.)*+"'
_KEY = re.compile(rf" ([\w.-]++|{_STRING}):(?: |$)")
_BARE = re.compile(r'[^\s"\[{](?:[^"]*[^\s"])?')
_MARK_START = re.compile(r"[<\[](?=/?[A-Za-z|])")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]

    def value(self) -> Hashable:
        """Return what equal calls share: the order of keys does not count, and 1 equals 1.0."""
        return self.name, _comparable(self.arguments, 0)


def write_calls(calls: Iterable[ToolCall]) -> str:
    return "\n".join(
        call.name + "".join(f" {_key(k)}: {_value(v)}" for k, v in call.arguments.items())
        for call in calls
    )


def read_calls(reply: str) -> list[ToolCall] | None:
    """Read the calls of a reply. One in words has none, and one that is neither gives None."""
    if reply.lstrip().startswith(WORDS.strip()):
        return []
    try:
        return [_read_call(line.strip()) for line in reply.split("\n") if line.strip()] or None
    except (ValueError, RecursionError):
        return None


def _read_call(line: str) -> ToolCall:
    if not (name := NAME.match(line)):
        raise ValueError("no name")
    arguments, at = dict[str, Any](), name.end()
    while at < len(line):
        if not (found := _KEY.match(line, at)):
            raise ValueError("no key")
        key = json.loads(found[1]) if found[1].startswith('"') else found[1]
        if key in arguments:
            raise ValueError("a key is repeated")
        arguments[key], at = _read_value(line, found.end())
    (call := ToolCall(name[0], arguments)).value()  # raises unless JSON can hold it
    return call


def _read_value(line: str, start: int) -> tuple[Any, int]:
    """Read the value that starts here, and return it with the index of its end."""
    if line.startswith(('"', "[", "{"), start):
        return json.JSONDecoder().raw_decode(line, start)
    end = following.start() if (following := _KEY.search(line, start)) else len(line)
    if not (text := line[start:end].strip()):
        raise ValueError("no value")
    with suppress(ValueError):
        return json.loads(text), end
    return text, end


def _key(key: str) -> str:
    return key if NAME.fullmatch(key) else _json(key)


def _value(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable() and _BARE.fullmatch(value)
    if is_plain and _read_value(value, 0)[0] == value == reply_of(value):
        return str(value)
    return _json(value)


def _json(value: Any) -> str:
    """Write JSON in which no string can be taken for the start or the end of a model's thinking."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if reply_of(text) == text:
        return text
    return re.sub(_STRING, lambda s: _MARK_START.sub(lambda m: f"\\u{ord(m[0]):04x}", s[0]), text)


def _comparable(value: Any, depth: int) -> Hashable:
    if depth > MAX_NESTING:
        raise ValueError(f"they nest over {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return frozenset((key, _comparable(item, depth + 1)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *(_comparable(item, depth + 1) for item in value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is no JSON number")
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"a {type(value).__name__} is no JSON value")
    if isinstance(value, str):
        value.encode()  # raises for half of a surrogate pair
    return isinstance(value, bool), value
