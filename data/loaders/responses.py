"""Reading a row's response: its thinking and its reply, from whichever columns hold them."""

import re
from dataclasses import dataclass
from typing import Any

from forkwise.data.loaders.cells import Note, Row, filled, is_blank, present
from forkwise.data.loaders.chats import THINKING, Chat, chat_in, paragraphs
from forkwise.errors import UserError

# Each in order of preference.
RESPONSE = ("output", "response", "completion", "generated_solution", "generation", "chosen")
REASONING = (*THINKING, "thoughts", "chain_of_thought", "cot", "complex_cot", "reasoning_trace")
REASONING_AND_REPLY = (
    ("response_reasoning", "response_content"),  # ThreadWeaver
    ("deepseek_thinking_trajectory_parallel", "deepseek_attempt"),  # Multiverse
    ("deepseek_thinking_trajectory", "deepseek_attempt"),  # s1K-1.1
    ("gemini_thinking_trajectory", "gemini_attempt"),
    ("thinking_trajectories", "attempt"),  # s1K
    ("deepseek_reasoning", "deepseek_solution"),  # OpenThoughts
)

_SWITCH = re.compile(r"on|off|true|false|yes|no|low|medium|high", re.IGNORECASE)
_THINK_TAG = re.compile(r"</?think>", re.IGNORECASE)
_ONE_BLOCK = re.compile(r"<think>(?:(?!</?think>).)*+</think>", re.DOTALL)
_BLOCK_END = re.compile(r"</think>", re.IGNORECASE)


@dataclass(frozen=True)
class RowResponse:
    thinking: str
    reply: str
    plain: bool = True  # or else it is in the text form of a trace

    def text(self) -> str:
        """The whole response, with all its thinking in one block before the reply."""
        reply = self.reply
        if not self.thinking and not reply.lstrip().startswith("<Think>"):
            return reply
        # A reply may repeat the thinking, or go on with it.
        *inline, reply = _BLOCK_END.split(reply)
        if not inline and _ONE_BLOCK.fullmatch(self.thinking):
            return f"{self.thinking}\n{reply.strip()}".strip()
        first, second = (_THINK_TAG.sub("", t).strip() for t in (self.thinking, "".join(inline)))
        thinking = second if first in second else paragraphs(first, second)
        if not inline and not self.thinking:  # it was cut short, and must not look finished
            return f"<think>\n{_THINK_TAG.sub('', reply).strip()}"
        return f"<think>\n{thinking}\n</think>\n{reply.strip()}".strip()


def read_response(row: Row, chat: Chat, note: Note) -> RowResponse:
    """The response of a row whose conversation is `chat`. Its parts may be empty."""
    # These come first: beside them, `text` holds the whole conversation in a chat template.
    if pairs := [names for names in REASONING_AND_REPLY if present(row, names[:1])]:
        names, *others = pairs
        for other in (other[0] for other in others if other[1] != names[1]):
            note(f"the thinking is read from {names[0]}, and leaves out {other}")
        thinking, reply = (_text(row, name).strip() for name in names)
        return RowResponse(thinking, reply or _reply(row, chat, note).reply)
    found = _reply(row, chat, note)
    thoughts = [chat.thinking.strip()]
    for name, cell in present(row, REASONING).items():
        if not _SWITCH.fullmatch(str(cell).strip()):  # some datasets hold an on/off flag here
            thoughts.append(_text(row, name).strip())
    # Thinking that the reply spells out already is not said twice.
    new = (text for text in dict.fromkeys(thoughts) if text not in found.reply)
    return RowResponse(paragraphs(*new), found.reply, found.plain)


def _reply(row: Row, chat: Chat, note: Note) -> RowResponse:
    cells = filled(row, [*RESPONSE, *(reply for _, reply in REASONING_AND_REPLY)])
    replies = {"the messages": chat.reply.strip()} | {
        name: cell.strip()
        for name, cell in cells.items()
        if isinstance(cell, str) and not chat_in(cell, note)
    }
    name, reply = next(((name, text) for name, text in replies.items() if text), ("", ""))
    plain = True
    if not chat.reply and (text := _text(row, "text")).strip():
        # Alpaca's `text` is its prompt and its output, in a template.
        asked = chat.question.strip().partition("\n")[0]
        if not (reply and reply in text and asked in text.rpartition(reply)[0]):
            name, reply, plain = "text", text, False
    for other, rival in replies.items():
        if rival not in reply:
            note(f"the response is read from {name}, and leaves out {other}")
    return RowResponse("", reply, plain)


def _text(row: Row, name: str) -> str:
    cell: Any = row.get(name)
    if is_blank(cell):
        return ""
    steps = cell if isinstance(cell, list) else [cell]
    if not all(isinstance(step, str) for step in steps):
        raise UserError(f"the column {name!r} must hold a trace as text")
    return paragraphs(*steps)
