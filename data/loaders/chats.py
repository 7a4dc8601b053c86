"""Chat messages in a row: OpenAI's, Anthropic's, Gemini's, ShareGPT's and Alpaca's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forkwise.data.loaders.cells import Note, is_empty, parse_nested, unpacked
from forkwise.data.problems import Turn
from forkwise.errors import UserError

THINKING = ("reasoning_content", "reasoning", "thinking", "thought")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
_CONTENT = ("content", "value", "text", "parts")
_NOT_TEXT = ("images", "image", "audio", "attachments")
_TOOLS = "tool calls and their results are read by the task `calls` alone"
_SPELLED = re.compile(r"\s*\[\s*\{\s*[\"'](role|content)")


@dataclass(frozen=True)
class Chat:
    """A conversation, cut at its last user turn. Any part may be missing."""

    history: tuple[Turn, ...] = ()
    question: str = ""
    thinking: str = ""
    reply: str = ""


@dataclass(frozen=True)
class _Message:
    role: str
    text: str
    thinking: str = ""


def chat_in(cell: Any, note: Note) -> Chat | None:
    """The conversation that a cell holds, or None if it holds no list of messages."""
    if not _is_chat(messages := _listed(cell)):
        if isinstance(cell, str) and _SPELLED.match(cell):
            raise UserError("a list of messages must be valid JSON")
        return None
    parsed = [message for each in messages for message in _messages(each)]
    last = max((i for i, message in enumerate(parsed) if message.role == "user"), default=-1)
    system = [message for message in parsed[last + 1 :] if message.role == "system"]
    replies = [message for message in parsed[last + 1 :] if message.role == "assistant"]
    return Chat(
        _turns([*parsed[: max(last, 0)], *system], note),
        parsed[last].text if last >= 0 else "",
        paragraphs(*(message.thinking for message in replies)),
        paragraphs(*(message.text for message in replies)),
    )


def read_history(cell: Any, note: Note) -> tuple[Turn, ...] | None:
    """Read earlier turns, as messages or as Alpaca's pairs. None if the cell holds no list."""
    if not isinstance(items := parse_nested(cell), list):
        return None
    if _is_chat(items := _listed(items)):
        return _turns([message for item in items for message in _messages(item)], note)
    pairs = all(isinstance(item, list | tuple) and len(item) == 2 for item in items)
    texts = [text for pair in items for text in pair] if pairs else items
    if len(texts) % 2 or not all(isinstance(text, str) for text in texts):
        raise UserError("a history must hold messages, or pairs of a question and its reply")
    return tuple((("user", "assistant")[index % 2], text) for index, text in enumerate(texts))


def with_system(system: Sequence[str], history: Sequence[Turn]) -> tuple[Turn, ...]:
    """Put system prompts before a history, in one turn, which is all that many templates take."""
    count = next((i for i, (role, _) in enumerate(history) if role != "system"), len(history))
    leading = [*system, *(text for _, text in history[:count])]
    prompt = paragraphs(*{text.strip(): text for text in leading}.values())
    return (("system", prompt), *history[count:]) if prompt else tuple(history[count:])


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def text_of(content: Any) -> str:
    """The text of a message's content, which may be missing, or a list of parts."""
    return "" if content is None else _content(content)[0]


def _listed(cell: Any) -> Any:
    """Parse a cell's list of messages. `datasets` stores each as JSON if their fields differ."""
    items = unpacked(cell, list)
    return [unpacked(item, dict) for item in items] if isinstance(items, list) else items


def _is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return False
    return any(str(key).lower() in ("role", "from", *_ROLES) for key in value[0])


def _turns(messages: Sequence[_Message], note: Note) -> tuple[Turn, ...]:
    if any(message.thinking for message in messages):
        note("the thinking of earlier replies is left out, as chat templates leave it out")
    if any(message.role == "user" and not message.text.strip() for message in messages):
        raise UserError("an earlier user turn is empty")
    said = (m for m in messages if m.text.strip() or not (m.thinking or m.role == "system"))
    return tuple((message.role, message.text) for message in said)


def _messages(message: Any) -> list[_Message]:
    """Read one message, or a whole exchange such as `{"human": ..., "assistant": ...}`."""
    if not isinstance(message, Mapping):
        raise UserError("each message must have a role and a content")
    fields = {str(key).lower(): value for key, value in message.items()}
    name = str(fields.get("role") or fields.get("from") or "").strip().lower()
    if not name and (said := {_ROLES[key]: fields[key] for key in fields if key in _ROLES}):
        order = ("system", "user", "assistant")
        return [_Message(role, *_content(said[role])) for role in order if said.get(role)]
    uses_tools = not all(is_empty(fields.get(key)) for key in ("tool_calls", *_TOOL_ROLES))
    if name in _TOOL_ROLES or uses_tools:
        raise UserError(_TOOLS)
    if name not in _ROLES:
        raise UserError(f"a message's role must be system, user or assistant, not {name[:20]!r}")
    if not all(is_empty(fields.get(key)) for key in _NOT_TEXT):
        raise UserError("a message must hold text alone")
    content = next((fields[k] for k in _CONTENT if fields.get(k) or fields.get(k) == 0), "")
    text, thinking = _content(content)
    if fields.get("channel") == "analysis":  # gpt-oss thinks in a message of its own
        text, thinking = "", text
    thoughts = [_content(fields[key])[0] for key in THINKING if fields.get(key)]
    return [_Message(_ROLES[name], text, paragraphs(*dict.fromkeys([*thoughts, thinking])))]


def _content(content: Any) -> tuple[str, str]:
    """The text and the thinking of a message's content, which may be a list of parts."""
    texts, thoughts = list[str](), list[str]()
    for part in content if isinstance(content, list) else [content]:
        text, thinks = part, False
        if isinstance(part, Mapping):
            kind = str(part.get("type"))
            if "tool" in kind:
                raise UserError(_TOOLS)
            thinks = kind in THINKING or part.get("thought") is True
            keys = ("text", "content", *((kind,) if thinks else ()))
            text = next((part[key] for key in keys if part.get(key) is not None), None)
        if isinstance(text, Mapping | list | bytes | None):
            raise UserError("a message must hold text alone")
        (thoughts if thinks else texts).append(str(text))
    return "\n".join(texts), "\n".join(thoughts)
