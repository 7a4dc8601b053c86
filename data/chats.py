"""Chat messages in a row: OpenAI's and verl's `role` and `content`, or ShareGPT's."""

from collections.abc import Mapping
from typing import Any

from forkwise.configs.errors import UserError

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def read_chat(messages: list[Any]) -> tuple[str, str]:
    """The question and the reply. Either may be missing, and a system turn is left out."""
    turns = [turn for turn in map(_turn, messages) if turn[0] != "system"]
    roles, texts = [role for role, _ in turns], dict(turns)
    if roles not in (["user"], ["assistant"], ["user", "assistant"]):
        raise UserError(
            "the messages must be one 'user' turn and at most one reply, "
            f"not {', '.join(roles[:6]) or 'a system turn alone'}"
        )
    return texts.get("user", ""), texts.get("assistant", "")


def _turn(message: Any) -> tuple[str, str]:
    if not isinstance(message, Mapping):
        raise UserError("each message must have a role and a content")
    fields = {str(key).lower(): value for key, value in message.items()}
    role = str(fields.get("role") or fields.get("from")).lower()
    content = fields.get("content") or fields.get("value") or ""
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("a message must hold text alone")
    return _ROLES.get(role, role[:20]), "\n".join(texts)
