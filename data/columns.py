"""Which columns of a row hold its question, its gold answer and its trace."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Columns
from forkwise.data.cells import column_name, filled, find, unpacked
from forkwise.data.chats import is_chat, read_chat
from forkwise.data.foreign import Fault, import_trace, without_instruction
from forkwise.data.golds import as_text, is_missing_mark, stated_answer
from forkwise.data.markup import MARK
from forkwise.data.problems import Problem
from forkwise.data.trace import Status

# Each in order of preference.
_CHAT = ("messages", "conversations", "conversation")
_QUESTION = ("question", "problem", "prompt", "query", "instruction", *_CHAT, "input")
_VERL_GOLD = "reward_model.ground_truth"
_ANSWER = (
    *("answer", _VERL_GOLD, "ground_truth", "final_answer", "gold", "gold_answer"),
    *("correct_answer", "expected_answer", "answers"),
)
_VAGUE_ANSWER = ("target", "label")  # these also hold other things, so a solution comes first
_RESPONSE = ("output", "response", "completion")
_DIFFICULTY = ("difficulty", "level")
_REASONING_AND_REPLY = (
    ("response_reasoning", "response_content"),  # ThreadWeaver
    ("deepseek_thinking_trajectory_parallel", "deepseek_attempt"),  # Multiverse
)
_BESIDE_THE_QUESTION = ("input", "context", "passage", "choices", "options")
_RIVALS = {"question": (*_QUESTION[:-1], "body"), "answer": _ANSWER, "difficulty": _DIFFICULTY}
KNOWN = frozenset([*_QUESTION, *_ANSWER, *_VAGUE_ANSWER, *_RESPONSE, "solution", "text"])

_UNFINISHED = [status for status in Status if status is not Status.COMPLETE]
_DECIMAL_COMMA = re.compile(r"-?(?:\d+,\d\d?|0,\d+)")
_NUMBERS = re.compile(r"[\d\s,\[\]]*")
_HINT = "; name it with task.columns.{}, or choose a task that reads this file with --task"

Row = Mapping[str, Any]
Note = Callable[[str], None]  # takes what the user should know of this row


class NoGold(UserError):
    """The row has the columns, but no answer in them."""


def known_names(columns: Columns) -> frozenset[str]:
    given = filter(None, asdict(columns).values())
    return KNOWN | {column_name(part) for name in given for part in (name, name.split(".")[0])}


def renamed(row: Row, columns: Columns) -> Row:
    """With the columns that were set by hand under their usual names, and their rivals gone."""
    given = {part: name for part, name in vars(columns).items() if name}
    if not given:
        return row
    own = {}
    for part, name in given.items():
        if not (found := find(row, [column_name(name)])):
            raise UserError(f"task.columns.{part}: no column named {name} (found: {_names(row)})")
        (own[part],) = found.values()
    gone = {name.split(".")[0] for part in given for name in _RIVALS.get(part, ())} - {*_CHAT}
    gone |= {*map(column_name, given.values())}
    gone |= {pair[0] for pair in _REASONING_AND_REPLY if "text" in given}
    return {name: value for name, value in row.items() if name not in gone} | own


def read_problem(row: Row, note: Note) -> Problem:
    question, reply = _question(row, note)
    response, plain = _response(row, reply)
    text = fault = ""
    if row.get("status") not in _UNFINISHED:  # a rollout that was cut short is no trace
        try:
            text = import_trace(response, plain=plain)
        except Fault as error:
            fault = str(error)
    solution = row.get("solution")
    # GSM8K's marks let the task find the threads, and a bare answer is no trace.
    stated = stated_answer(response) if "####" in response else None
    bare = len(response.split()) == 1 and not stated_answer(response)
    if plain and (stated or bare) and not MARK.search(text) and not fault:
        solution, text, response = solution or response, "", ""
    answer, steps = _answer(row, solution, response, note)
    return Problem(question, answer, steps, text, fault=fault)


def difficulty(row: Row) -> str:
    for value in filled(row, _DIFFICULTY).values():
        with suppress(UserError):  # only a label, so no reason to refuse the row
            return as_text(value).strip()
    return ""


def _question(row: Row, note: Note) -> tuple[str, str]:
    """And the reply, where the row has a chat."""
    if not (found := filled(row, _QUESTION) or find(row, _QUESTION)):
        raise _missing(row, "question")
    (name, question), *others = found.items()
    if name == "input" and _NUMBERS.fullmatch(str(question)):  # a puzzle's numbers
        raise _missing(row, "question")
    reply = ""
    if is_chat(chat := unpacked(question, list)):
        question, reply = read_chat(chat)
    elif name in _CHAT or re.match(r"\s*\[\s*\{\s*[\"'](role|content)", str(question)):
        raise UserError(f"the column {name} must hold a list of messages, as JSON")
    if not isinstance(question, str) or not question.strip():
        raise UserError("the question must be text, and not empty")
    before = row.get("body") if name == "question" else ""  # SVAMP and ASDiv
    after = row.get("input") if name == "instruction" else ""  # Alpaca
    question = "\n".join(p for p in (before, question, after) if isinstance(p, str) and p.strip())
    for other, value in (dict(others) | filled(row, _BESIDE_THE_QUESTION)).items():
        if is_chat(chat := unpacked(value, list)):
            with suppress(UserError):  # beside a question, a chat is only looked at for its reply
                reply = reply or read_chat(chat)[1]
        elif str(value).strip() not in question:
            note(f"the question is read from {name}, and leaves out {other}")
    return without_instruction(question), reply


def _response(row: Row, reply: str) -> tuple[str, bool]:
    """The row's response, if any, and whether its column is one for plain text."""
    # These come first: beside them, `text` holds the whole conversation in a chat template.
    for names in _REASONING_AND_REPLY:
        if names[0] in row:
            reasoning, said = (_text(row, name).strip() for name in names)
            if reasoning and not reasoning.lower().startswith("<think>"):
                reasoning = f"<think>\n{reasoning}\n</think>"
            return f"{reasoning}\n{said}".strip(), True
    if not reply and (text := _text(row, "text")).strip():
        return text, False
    cells = filled(row, _RESPONSE).values()
    values = [
        reply,
        *(read_chat(chat)[1] if is_chat(chat := unpacked(v, list)) else v for v in cells),
    ]
    return next((v.strip() for v in values if isinstance(v, str) and v.strip()), ""), True


def _answer(row: Row, solution: Any, response: str, note: Note) -> tuple[str, str]:
    """And the worked steps."""
    worked = solution if isinstance(solution, str) else ""
    found = filled(row, _ANSWER)
    if not found and (stated := stated_answer(worked)):
        answer, steps = stated
    elif not found and len((bare := as_text(solution)).split()) == 1:
        answer, steps = bare.strip(), ""
    elif found := found or find(row, _ANSWER) or _vague_answers(row, note):
        answer, steps = _from_columns(found, note)
        steps = worked.partition("\n####")[0].strip() or steps
    elif own := stated_answer(response):
        # Sets of traces are often published with no gold, once the wrong ones have been removed.
        note("with no answer column, the trace's own answer counts as right")
        answer, steps = own[0], worked.strip()
    elif "solution" in row or response:
        raise NoGold("no answer column, and no last line '#### 42' or \\boxed{42} in the solution")
    else:
        raise _missing(row, "answer")
    if not answer or is_missing_mark(answer):
        raise NoGold(f"the answer is {answer or 'empty'}")
    if _DECIMAL_COMMA.fullmatch(answer):
        note("an answer such as 3,5 is read as two numbers; write a decimal as 3.5")
    return answer, steps


def _vague_answers(row: Row, note: Note) -> dict[str, Any]:
    found = find(row, _VAGUE_ANSWER)
    if found and len(row) > 2:
        note(f"the answer is read from {next(iter(found))}; if not, set task.columns.answer")
    return found


def _from_columns(found: Mapping[str, Any], note: Note) -> tuple[str, str]:
    """Of the first. GSM8K has the answer and its steps in one column."""

    def read(value: Any) -> tuple[str, str]:
        gold = as_text(unpacked(value, list)).strip()
        return stated_answer(gold) or (gold, "")

    (name, value), *others = found.items()
    answer, steps = read(value)
    if isinstance(parts := unpacked(value, list), list) and parts[1:]:
        note("a list of answers is read as one answer, which needs all of its parts")
    for other, rival in others:
        with suppress(UserError):  # it is no answer at all
            if read(rival)[0] != answer:
                note(f"the answer is read from {name}, and {other} differs")
    return answer, steps


def _text(row: Row, name: str) -> str:
    text = row.get(name) or ""
    if not isinstance(text, str):
        raise UserError(f"the column {name!r} must hold a trace as text")
    return text


def _missing(row: Row, part: str) -> UserError:
    return UserError(f"no column for the {part} (found: {_names(row)}){_HINT.format(part)}")


def _names(row: Row) -> str:
    return ", ".join(name[:40] for name in list(row)[:30]) or "none"
