"""Reading a row's prompt: its system prompt, earlier turns, context and question."""

import json
import re
from dataclasses import replace
from typing import Any

from forkwise.data.loaders.cells import Note, Row, filled, find, is_prose, missing_column, present
from forkwise.data.loaders.chats import Chat, chat_in, paragraphs, read_history, with_system
from forkwise.data.loaders.importers import without_instruction
from forkwise.data.loaders.responses import RESPONSE
from forkwise.errors import UserError

# Each in order of preference.
CHAT = ("messages", "conversations", "conversation")
QUESTION = (
    *("question.stem", "question", "problem", "prompt", "query", "instruction"),
    *(*CHAT, "input"),
)
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "developer")
HISTORY = ("history", "chat_history", "conversation_history")
_MAYBE_AN_ID = ("article", "paragraph", "story", "document", "documents", "background", "table")
CONTEXT = ("context", "contexts", "passage", "passages", "facts", *_MAYBE_AN_ID)
AFTER = ("input", "starter_code")
TOOLS = ("tools", "functions")
_MEDIA = re.compile(r"(?:decoded_)?(?:image|img|audio|video)s?(?:_(?:\d|url|path|file))?")
_NUMBERS = re.compile(r"[\d\s,\[\]]*")


def read_conversation(row: Row, note: Note) -> Chat:
    """The conversation of a row, with the reply that its messages hold, if they hold one."""
    if unusable := present(row, [*TOOLS, *filter(_MEDIA.fullmatch, row)]):
        raise UserError(f"the model is given text alone, and the row needs its {min(unusable)}")
    name, chat = _asked(row, note)
    cells = filled(row, [*QUESTION, "context", *RESPONSE])
    chats = {key: found for key in cells if key != name and (found := chat_in(cells[key], note))}
    replies = {str(cells[key]).strip() for key in RESPONSE if key in cells and key not in chats}
    before = [key for key in chats if key == "context" or _leads_up(chats[key], chat, replies)]
    for other in (key for key in chats if key not in before):
        chat = _joined(chat, chats[other])
    history, context = list(chat.history), []
    for other, cell in present(row, [*HISTORY, *CONTEXT, *before]).items():
        earlier = read_history(cell, note) if other in (*HISTORY, *before) else None
        if earlier is not None:
            history[:0] = earlier if list(earlier) != history[: len(earlier)] else ()
        elif is_prose(text := _as_prose(cell)) or other not in _MAYBE_AN_ID:
            context.append(text)  # also a `history` column that is prose, such as a patient's
    if system := [_as_prose(cell) for cell in present(row, SYSTEM).values()]:
        history = list(with_system(system, history))

    whole = _whole_question(row, name, chat.question, context, chats)
    for other, cell in filled(row, QUESTION).items():
        said = chats[other].question if other in chats else str(cell)
        if other not in (name, name.partition(".")[0], *before) and said.strip() not in whole:
            note(f"the question is read from {name}, and leaves out {other}")
    if (question := without_instruction(whole)) != whole:
        note("the request for <Parallel> tags before the problem is left out")
    return replace(chat, history=tuple(history), question=question)


def _asked(row: Row, note: Note) -> tuple[str, Chat]:
    """The name of the column that holds the question, and its content as a conversation."""
    if not (found := filled(row, QUESTION) or find(row, QUESTION)):
        raise missing_column(row, "question")
    name, cell = next(iter(found.items()))
    if name == "input" and _NUMBERS.fullmatch(str(cell)):  # a puzzle's numbers
        raise missing_column(row, "question")
    if not (chat := chat_in(cell, note)) and name in CHAT:
        raise UserError(f"the column {name} must hold a list of messages, as JSON")
    chat = chat or Chat(question=cell if isinstance(cell, str) else "")
    if not chat.question.strip():
        raise UserError("the question must be text, and not empty")
    return name, replace(chat, history=with_system((), chat.history))


def _leads_up(other_chat: Chat, chat: Chat, replies: set[str]) -> bool:
    """Whether another column's messages came before the question, which they never ask."""
    if _asks(other_chat, chat.question) or not (other_chat.question and other_chat.reply):
        return False
    several = any(role == "user" for role, _ in other_chat.history)
    return other_chat.reply.strip() not in replies and (several or bool(replies))


def _asks(chat: Chat, question: str) -> bool:
    asked = [chat.question, *(text for role, text in chat.history if role == "user")]
    return any(question.strip() in text for text in asked)


def _joined(chat: Chat, other_chat: Chat) -> Chat:
    """Add the messages of another column: the same conversation, or its start or its end."""
    if not chat.history and other_chat.history:
        # UltraChat's `prompt` is only the first of its questions.
        question = other_chat.question if _asks(other_chat, chat.question) else chat.question
        chat = replace(chat, history=with_system((), other_chat.history), question=question)
    if chat.reply or chat.thinking:
        return chat
    return replace(chat, thinking=other_chat.thinking, reply=other_chat.reply)


def _whole_question(
    row: Row, name: str, question: str, context: list[str], chats: dict[str, Chat]
) -> str:
    def extra(*columns: str) -> list[str]:
        """The texts of these columns that are neither part of the question nor a rewording."""
        cells = present(row, [c for c in columns if c != name and c not in chats])
        texts = map(_as_prose, cells.values())
        return [t for t in texts if t.strip() not in question and question.strip() not in t]

    before = row.get("body") if name == "question" else ""  # SVAMP and ASDiv
    alpaca = name == "instruction" and isinstance(row.get("input"), str) and "input" not in chats
    after = [row["input"], *extra(*AFTER[1:])] if alpaca else extra(*AFTER)
    lines = [line for line in (before, question, *after) if isinstance(line, str) and line.strip()]
    asked = "\n".join(lines)
    context = [text for text in dict.fromkeys(context) if text.strip() not in asked]
    return paragraphs(*extra("instruction"), *context, asked)


def _as_prose(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return paragraphs(*cell)
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)
