"""OpenAI's messages with tool calls, as the plain turns that a model is trained and served on.

Files and requests both come through here, so that a model is asked as it was taught. No chat
template needs to know of tools.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from forkwise.data.answers.reply import reply_of
from forkwise.data.loaders.cells import is_empty, parse_nested
from forkwise.data.loaders.chats import text_of, with_system
from forkwise.data.problems import Turn
from forkwise.data.tool_calls import NAME, WORDS, ToolCall, write_calls
from forkwise.errors import UserError

_TOOLS = "Tools:"
_RESULT = "Result: "
_CALL_FIELDS = ("tool_calls", "function_call")  # the second is OpenAI's earlier form
_ARGUMENTS = ("arguments", "args", "parameters", "input")  # as OpenAI, LangChain, Llama, Anthropic


def role_of(message: Mapping[str, Any]) -> str:
    return str(message.get("role")).strip().lower()


def has_calls(message: Mapping[str, Any]) -> bool:
    return bool(_given_calls(message))


def calls_of(message: Mapping[str, Any]) -> list[ToolCall]:
    return [*map(_call, _given_calls(message))]


def tool_names(tools: Any) -> list[str]:
    return [function["name"] for function in _functions(tools)]


def tool_turns(messages: Sequence[Mapping[str, Any]], tools: Any) -> tuple[Turn, ...]:
    """Write a conversation as turns. Tools go in the system prompt, and results in a user turn."""
    turns: list[Turn] = []
    for message in _in_order_of_calls(messages):
        role, text = _turn(message)
        if turns and turns[-1][0] == role:  # many templates want the roles to alternate
            text = f"{turns.pop()[1]}\n{text}"
        turns.append((role, text))
    if not (functions := _functions(tools)):
        return with_system((), turns)
    listed = "\n".join(
        json.dumps(f, ensure_ascii=False, sort_keys=True, default=str) for f in functions
    )
    return with_system([f"{_TOOLS}\n{listed}"], turns)


def _in_order_of_calls(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Sort each run of results as their calls were, since the prompt shows no ids."""
    ids: list[Any] = []
    for role, run in groupby(messages, role_of):
        own = [*run]
        if role == "assistant":
            calls = [parse_nested(call) for message in own for call in _given_calls(message)]
            ids = [call.get("id") for call in calls if isinstance(call, Mapping)]
        elif role == "tool" and all(message.get("tool_call_id") in ids for message in own):
            own.sort(key=lambda message: ids.index(message.get("tool_call_id")))
        yield from own


def _given_calls(message: Mapping[str, Any]) -> list[Any]:
    given = (parse_nested(message[f]) for f in _CALL_FIELDS if not is_empty(message.get(f)))
    return [call for calls in given for call in _listed(calls)]


def _result(content: Any) -> str:
    """Write a tool's result, which is text, a list of text parts, or any other JSON."""
    parts = content if isinstance(content, list) else [content]
    is_text = all(isinstance(p, Mapping) and p.get("type") == "text" for p in parts)
    if isinstance(content, str | None) or (parts and is_text):
        return text_of(content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _turn(message: Mapping[str, Any]) -> Turn:
    role, content = role_of(message), message.get("content")
    if role in ("tool", "function"):
        return "user", _RESULT + _result(content)
    if role == "assistant":
        return role, write_calls(calls_of(message)) or WORDS + reply_of(text_of(content))
    if role not in ("system", "developer", "user"):
        wanted = "system, user, assistant or tool"
        raise UserError(f"a message's role must be {wanted}, not {role[:20]!r}")
    return "user" if role == "user" else "system", text_of(content)


def _call(given: Any) -> ToolCall:
    function = _function(given, "tool call")
    name = function["name"]
    arguments = next((function[k] for k in _ARGUMENTS if function.get(k) is not None), None)
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}")
        else:
            arguments = _without_nulls({} if arguments is None else arguments)
        if not isinstance(arguments, Mapping):
            raise ValueError("they are no object")
        (call := ToolCall(name, arguments)).value()
    except (ValueError, RecursionError) as error:
        wanted = "a JSON object, best as text"
        raise UserError(f"the arguments of {name} must be {wanted}: {error}") from None
    return call


def _functions(tools: Any) -> list[dict[str, Any]]:
    listed = [] if is_empty(tools) else _listed(parse_nested(tools))
    try:
        return [_without_nulls(_function(tool, "tool")) for tool in listed]
    except RecursionError:
        raise UserError("a tool's description is nested too deeply") from None


def _function(given: Any, kind: str) -> Mapping[str, Any]:
    """Take the function out of a tool or a call, whether or not it is wrapped in `function`."""
    if isinstance(function := parse_nested(given), Mapping):
        function = parse_nested(function.get("function") or function)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise UserError(f"each {kind} needs a function's name, of letters, digits and _ . -")
    return {key: value for key, value in function.items() if key != "type"}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    """Drop an object's nulls, since Parquet gives each row the keys of all the others as null."""
    if isinstance(value, Mapping):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
