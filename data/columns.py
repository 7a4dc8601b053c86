"""Which columns of a row hold its question, its gold answer and its trace."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Columns
from forkwise.data.chats import is_chat, read_chat
from forkwise.data.foreign import Fault, import_trace, without_instruction
from forkwise.data.golds import as_text, stated_answer
from forkwise.data.markup import MARK
from forkwise.data.problems import Problem
from forkwise.data.table_rows import column_name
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
_RIVALS = {"question": _QUESTION[:-1], "answer": _ANSWER, "difficulty": _DIFFICULTY}
KNOWN = frozenset([*_QUESTION, *_ANSWER, *_VAGUE_ANSWER, *_RESPONSE, "solution", "text"])

_UNFINISHED = [status for status in Status if status is not Status.COMPLETE]
_NESTED = re.compile(r"\s*(?:\[\s*\{|[\[{])\s*[\"']")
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
    for part, name in given.items():
        if not _find(row, [column_name(name)]):
            raise UserError(f"task.columns.{part}: no column named {name} (found: {_names(row)})")
    gone = {name.split(".")[0] for part in given for name in _RIVALS.get(part, ())} - {*_CHAT}
    gone |= {*map(column_name, given.values())}
    gone |= {pair[0] for pair in _REASONING_AND_REPLY if "text" in given}
    own = {part: _find(row, [column_name(name)])[0][1] for part, name in given.items()}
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
    return Problem(question, answer, steps, text, difficulty=difficulty(row), fault=fault)


def difficulty(row: Row) -> str:
    for _, value in _find(row, _DIFFICULTY):
        with suppress(UserError):  # only a label, so no reason to refuse the row
            return as_text(value).strip()
    return ""


def _question(row: Row, note: Note) -> tuple[str, str]:
    """And the reply, where the row has a chat."""
    found = _find(row, _QUESTION)
    if not found or (found[0][0] == "input" and _NUMBERS.fullmatch(str(found[0][1]))):
        raise _missing(row, "question")
    chats = {name: read_chat(value) for name, value in found[:1] if is_chat(value)}
    with suppress(UserError):  # beside a question, a chat is only looked at for its reply
        chats |= {name: read_chat(value) for name, value in found[1:] if is_chat(value)}
    name, question = found[0]
    if name in chats:
        question = chats[name][0]
    elif name in _CHAT or re.match(r"\s*\[\s*\{\s*[\"'](role|content)", str(question)):
        raise UserError(f"the column {name} must hold a list of messages, as JSON")
    if not isinstance(question, str) or not question.strip():
        raise UserError("the question must be text, and not empty")
    _note_rival(found, [n for n, _ in found if n not in chats and n != "input"], "question", note)
    before = row.get("body") if name == "question" else ""  # SVAMP and ASDiv
    after = row.get("input") if name == "instruction" else ""  # Alpaca
    question = "\n".join(p for p in (before, question, after) if isinstance(p, str) and p.strip())
    return without_instruction(question), next((r for _, r in chats.values() if r), "")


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
    values = [reply, *(read_chat(v)[1] if is_chat(v) else v for _, v in _find(row, _RESPONSE))]
    return next((v.strip() for v in values if isinstance(v, str) and v.strip()), ""), True


def _answer(row: Row, solution: Any, response: str, note: Note) -> tuple[str, str]:
    """And the worked steps."""
    worked = solution if isinstance(solution, str) else ""
    stated = stated_answer(worked)
    found = _find(row, _ANSWER)
    if not found and not stated and len(worked.split()) != 1 and worked == (solution or ""):
        found = _find(row, _VAGUE_ANSWER)
    if found:
        _note_rival(found, [name for name, _ in found], "answer", note)
        if isinstance(found[0][1], list) and len(found[0][1]) > 1:
            note("a list of answers is read as one answer, which needs all of its parts")
        gold = as_text(found[0][1]).strip()
        answer, steps = stated_answer(gold) or (gold, "")  # GSM8K has both in one column
        steps = worked.partition("\n####")[0].strip() or steps
    elif stated:
        answer, steps = stated
    elif solution is not None and len((gold := as_text(solution)).split()) == 1:
        answer, steps = gold.strip(), ""
    elif own := stated_answer(response):
        # Sets of traces are often published with no gold, once the wrong ones have been removed.
        note("with no answer column, the trace's own answer counts as right")
        answer, steps = own[0], worked.strip()
    elif "solution" in row or response:
        raise NoGold("no answer column, and no last line '#### 42' or \\boxed{42} in the solution")
    else:
        raise _missing(row, "answer")
    if not answer:
        raise NoGold("the answer is empty")
    return answer, steps


def _find(row: Row, names: Sequence[str]) -> list[tuple[str, Any]]:
    """Those that the row has, with their values. A dot leads into a nested column."""
    found = []
    for name in names:
        outer, _, inner = name.partition(".")
        if name in row:
            found.append((name, _unpacked(row[name])))
        elif inner and isinstance(nested := _unpacked(row.get(outer)), Mapping):
            inside = {column_name(str(key)): value for key, value in nested.items()}
            found += [(name, value) for _, value in _find(inside, [inner])]
    return found


def _unpacked(value: Any) -> Any:
    """A table holds a list or an object as text: as JSON, or from pandas as Python."""
    if isinstance(value, str) and _NESTED.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _note_rival(found: list[tuple[str, Any]], names: list[str], part: str, note: Note) -> None:
    values = dict(found)
    for other in names[1:]:
        if values[other] not in (None, "") and str(values[other]).strip() not in str(
            values[names[0]]
        ):
            note(
                f"the {part} is read from {names[0]}, and {other} differs; see task.columns.{part}"
            )


def _text(row: Row, name: str) -> str:
    text = row.get(name) or ""
    if not isinstance(text, str):
        raise UserError(f"the column {name!r} must hold a trace as text")
    return text


def _missing(row: Row, part: str) -> UserError:
    return UserError(f"no column for the {part} (found: {_names(row)}){_HINT.format(part)}")


def _names(row: Row) -> str:
    return ", ".join(name[:40] for name in list(row)[:30]) or "none"
