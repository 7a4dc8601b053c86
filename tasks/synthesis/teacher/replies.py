"""A teacher's reply, how it is read from a chat completion, and why it may be of no use."""

import json
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from forkwise.tasks.synthesis.synthesize import UNJUDGED

_END_OF_STREAM = b"[DONE]"


class Fault(StrEnum):
    """Why a reply gives no trace. Each value completes the words "dropped 3 ..."."""

    REFUSED = "that the teacher refused"
    UNANSWERED = "that the teacher did not answer"
    CUT_OFF = "with a reply that was cut off"
    EMPTY = "with an empty reply"
    UNJUDGED = UNJUDGED
    UNREADABLE = "with a solution that cannot be read"
    UNSOLVED = "that the teacher got wrong"
    MALFORMED = "with a malformed rewrite"
    PAST_LIMITS = "with a rewrite past max_width or max_depth"
    USELESS_THREAD = "with a lone, empty or silent thread"
    TOO_FAR = "with a rewrite too far from the original (max_change)"
    WRONG = "with a wrong answer after rewriting"


_UNFINISHED = {
    **dict.fromkeys(("length", "max_tokens"), Fault.CUT_OFF),
    **dict.fromkeys(("content_filter", "refused"), Fault.REFUSED),
    **dict.fromkeys(("abort", "error"), Fault.UNANSWERED),
}


@dataclass(frozen=True)
class TeacherReply:
    """What came of one request. One that failed has an `error`, and no text."""

    text: str
    finish_reason: str
    thinking: str = ""  # where the server sends it apart from the text
    prompt_tokens: int = 0  # 0, as is the next, if the server gave no count
    completion_tokens: int = 0
    error: str = ""  # completes the words "the teacher ..."
    room: int = 0  # of a reply that stayed cut off: the larger limit that did not help

    def __post_init__(self) -> None:
        if any(type(getattr(self, field.name)) is not field.type for field in fields(self)):
            raise TypeError("a field of the reply has the wrong type")

    @classmethod
    def failed(cls, error: str, *, refused: bool = False) -> "TeacherReply":
        return cls("", "refused" if refused else "error", error=error)

    def fault(self) -> Fault | None:
        """Why the reply is not whole: it is unfinished, or holds nothing besides thinking."""
        is_empty = not self.text.rpartition("</think>")[2].strip()
        return _UNFINISHED.get(self.finish_reason, Fault.EMPTY if is_empty else None)

    def rank(self) -> tuple[bool, int]:
        """Order the replies to one request: a whole one is best, and else the one that got far."""
        return (False, self.room or self.completion_tokens) if self.fault() else (True, 0)


def read_completion(body: bytes) -> TeacherReply | None:
    """Read a streamed or a plain chat completion. Anything else, or a part of one, gives None."""
    events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    try:
        chunks = [json.loads(event) for event in events or [body] if event != _END_OF_STREAM]
        choices = [choice for chunk in chunks for choice in chunk["choices"] or ()]
        parts = [(choice.get("delta") or {}) if events else choice["message"] for choice in choices]
        finish = _last(choices, "finish_reason") or ""
        is_complete = finish or not events or _END_OF_STREAM in events
        if not (choices and is_complete):
            return None
        usage = _last(chunks, "usage") or {}
        return TeacherReply(
            "".join(part.get("content") or "" for part in parts),
            finish,
            # vLLM has renamed the field, and some of its releases send both.
            "".join(part.get("reasoning_content") or part.get("reasoning") or "" for part in parts),
            int(usage.get("prompt_tokens") or 0),
            int(usage.get("completion_tokens") or 0),
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _last(objects: list[Any], key: str) -> Any:
    return next((each[key] for each in reversed(objects) if each.get(key)), None)
