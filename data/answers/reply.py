"""Separates what a reasoning model replies from what it thinks."""

import re

# Both ends of a think block, as model families and public trace sets spell them.
THINK_MARKS = (
    *((f"<{name}>", f"</{name}>") for name in ("think", "thinking", "seed:think", "seed:thinking")),
    ("[THINK]", "[/THINK]"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_OPENS, _CLOSES = ("|".join(map(re.escape, marks)) for marks in zip(*THINK_MARKS, strict=True))
_THINK_TAG = re.compile(f"(?P<opens>{_OPENS})|{_CLOSES}", re.IGNORECASE)
_CHANNEL = "<|channel|>"
_FINAL_HEADER = re.compile(r"\s*final\b.{0,40}?<\|message\|>")
_MESSAGE_END = re.compile(r"<\|(?:end|return|call|start)\|>")


def reply_of(response: str) -> str:
    """The text that follows a response's thinking. It is empty if the thinking never ends.

    The thinking may have been opened earlier, in the prompt or before a join. A response that
    shows no thinking is returned as it is.
    """
    if _CHANNEL in response:
        # gpt-oss replies in its final channel. The others hold thinking and tool calls.
        message = response.rpartition(_CHANNEL)[2]
        if not (header := _FINAL_HEADER.match(message)):
            return ""
        response = _MESSAGE_END.split(message[header.end() :], maxsplit=1)[0].strip()
    if not (tags := list(_THINK_TAG.finditer(response))):
        return response
    return "" if tags[-1]["opens"] else response[tags[-1].end() :].strip()
