"""Turning a row into a problem: finding its gold, and putting its other parts together."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from forkwise.configs.schema import Columns
from forkwise.data.answers.golds import as_text, is_missing_mark, stated_answer
from forkwise.data.answers.reply import reply_of
from forkwise.data.loaders import choices as multiple_choice
from forkwise.data.loaders import prompts, responses
from forkwise.data.loaders.cells import (
    Note,
    Row,
    column_name,
    filled,
    find,
    is_blank,
    is_prose,
    missing_column,
    present,
    unpacked,
)
from forkwise.data.loaders.choices import AnswerKey, Choices, may_have_choices, read_choices
from forkwise.data.loaders.importers import TraceImportError, import_trace
from forkwise.data.loaders.responses import RowResponse, read_response
from forkwise.data.markup import MARK, escape
from forkwise.data.problems import Problem
from forkwise.data.trace import Status
from forkwise.errors import UserError

# Each in order of preference.
_ANSWER = (
    *("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "gold"),
    *("gold_answer", "correct_answer", "expected_answer", "answers"),
)
_VAGUE_ANSWER = ("target", "label")  # these also hold other things, so a solution comes first
_CHOICE = (
    *("answer_key", "answer_idx", "answer_index", "correct", "correct_option", "correct_choice"),
    *("correct_index", "gold_index", "cop", *_VAGUE_ANSWER),
)
_SOLUTION = ("solution", "rationale", "explanation")
_DIFFICULTY = ("difficulty", "level")
_PAIRED = tuple(name for pair in responses.REASONING_AND_REPLY for name in pair)
# For each key of `task.columns`: the columns that are ignored once it is set.
_RIVALS = {
    "question": (*(n for n in prompts.QUESTION if n not in (*prompts.CHAT, "input")), "body"),
    "answer": (*_ANSWER, *_CHOICE),
    "solution": _SOLUTION,
    "text": (*responses.RESPONSE, *_PAIRED),
    "difficulty": _DIFFICULTY,
    "system": prompts.SYSTEM,
    "choices": multiple_choice.LISTS[:-1],
    "reasoning": (*responses.REASONING, *_PAIRED[::2]),
}
KNOWN = frozenset(
    {*prompts.QUESTION, *prompts.SYSTEM, *prompts.HISTORY, *prompts.CONTEXT, *prompts.AFTER, "body"}
    | {*responses.RESPONSE, *responses.REASONING, *_PAIRED, "text"}
    | {*_ANSWER, *_CHOICE, *_SOLUTION, *multiple_choice.LISTS}
)

_ABOUT_THE_ROW = re.compile(
    r"(?:.*_)?(?:id|type|source|subject|topic|category|domain|title|url|license|metadata|level)"
)
_ONE_WORD_SENTENCE = re.compile(r"[^\W\d]{2,}[.!?\u3002\uff01]+")
_UNFINISHED = [status for status in Status if status is not Status.COMPLETE]
_DECIMAL_COMMA = re.compile(r"-?(?:\d+,\d\d?|0,\d+)")


class NoGold(UserError):
    """The row has the columns, but no answer in them."""


def known_names(columns: Columns) -> frozenset[str]:
    given = filter(None, asdict(columns).values())
    return KNOWN | {column_name(part) for name in given for part in (name, name.split(".")[0])}


def renamed(row: Row, columns: Columns) -> Row:
    """Give the columns named in `task.columns` their usual names, and drop competing columns."""
    given = {part: column_name(name) for part, name in vars(columns).items() if name}
    if not given:
        return row
    own = {part: find(row, [name]).get(name) for part, name in given.items()}
    gone = {name.split(".")[0] for part in given for name in _RIVALS[part]} | {*given.values()}
    return {name: value for name, value in row.items() if name not in gone} | own


def answer_key(rows: Iterable[Row]) -> AnswerKey:
    """Work out how the golds of these rows name their choices."""

    def golds() -> Iterator[tuple[Choices, str]]:
        for row in rows:
            with suppress(UserError):  # the row is named when it is read
                if choices := _choices(row):
                    yield choices, _choice_gold(row)

    return AnswerKey(golds())


def read_problem(row: Row, columns: Columns, key: AnswerKey, note: Note) -> Problem:
    """Read a row as a problem. One with a response needs no gold, and its answer is then empty."""
    gold = row.get("answer")
    if isinstance(gold, str) and gold.startswith("<think>") and not stated_answer(gold):
        row = {**row, "answer": None, "response": row.get("response") or gold}  # it is a response
    chat, choices = prompts.read_conversation(row, note), _choices(row)
    response = read_response(row, replace(chat, reply="") if columns.text else chat, note)
    solution = next(iter(filled(row, _SOLUTION).values()), None)
    bare_reply = response.reply if _is_bare(response.reply) else ""
    if _is_solution(response, solution):
        solution = solution or response.reply
        if not _ONE_WORD_SENTENCE.fullmatch(response.reply):  # "Hello!" is a whole response too
            response = RowResponse("", "")
    worked = solution.strip() if isinstance(solution, str) else ""
    try:
        answer, steps = _answer(row, solution, response, bool(choices), note)
    except NoGold:
        if not (response.reply or (worked and not _is_bare(worked) and not stated_answer(worked))):
            raise
        answer, steps = "", ""
        response = response if response.reply else replace(response, reply=worked)
    problem = Problem(chat.question, answer, steps, history=chat.history, bare_reply=bare_reply)
    if choices:
        letter = answer and key.letter(choices, answer, note)
        question = choices.after(chat.question)
        problem = replace(problem, question=question, answer=letter, choices=choices.texts)
    if response.thinking and not response.reply:
        response = replace(response, reply=_reply_of(problem))
    for name in _unread(row, choices):
        note(f"the column {name} is not read; if the model needs it, name it in task.columns")
    if row.get("status") in _UNFINISHED:  # a rollout that was cut short is no trace
        if not answer:
            raise NoGold("no answer, and the response was cut short")
        return problem
    try:
        return replace(problem, text=import_trace(response.text(), plain=response.plain))
    except TraceImportError as error:
        return replace(problem, fault=str(error))


def difficulty(row: Row) -> str:
    for value in filled(row, _DIFFICULTY).values():
        with suppress(UserError):  # only a label, so no reason to refuse the row
            return as_text(value).strip()
    return ""


def _choices(row: Row) -> Choices | None:
    return read_choices(row, _choice_gold(row)) if may_have_choices(row) else None


def _choice_gold(row: Row) -> str:
    found = filled(row, [*_ANSWER, *_CHOICE])
    with suppress(UserError):
        return _gold(next(iter(found.values()), None))[0]
    return ""


def _is_bare(text: str) -> bool:
    return len(text.split()) == 1 and not is_prose(text) and not stated_answer(text)


def _is_solution(response: RowResponse, solution: Any) -> bool:
    """Whether a response is no trace, but a bare answer or a GSM8K solution to find threads in."""
    reply = response.reply
    has_thinking = response.thinking or reply_of(reply) != reply
    if not reply or not response.plain or has_thinking or MARK.search(reply):
        return False
    try:
        if import_trace(reply) != escape(reply):
            return False
    except TraceImportError:
        return False
    if _is_bare(reply):
        return True
    stated = stated_answer(reply) if "####" in reply else None
    # Where a box gives the answer, the mark is a Markdown heading.
    return stated is not None and stated[1] != reply and solution in (None, reply)


def _reply_of(problem: Problem) -> str:
    """Compose the reply that follows the thinking, for a row that has no reply of its own."""
    if stated_answer(problem.solution):
        return problem.solution
    answer = problem.answer
    is_sentence = "\n" in answer or (is_prose(answer) and answer[-1] in ".!?。")
    last = answer if is_sentence else f"The answer is \\boxed{{{answer}}}."
    return f"{problem.solution}\n{last}" if is_prose(problem.solution) else last


def _answer(
    row: Row, solution: Any, response: RowResponse, has_choices: bool, note: Note
) -> tuple[str, str]:
    """Find a row's gold answer, and the worked steps that lead to it."""
    worked = solution if isinstance(solution, str) else ""
    found = filled(row, _ANSWER)
    if has_choices:  # its other columns name the same choice in other ways
        found = dict(list(filled(row, [*_ANSWER, *_CHOICE]).items())[:1])
    if not found and (stated := stated_answer(worked)):
        answer, steps = stated
    elif not found and _is_bare(bare := as_text(solution)):
        answer, steps = bare.strip(), ""
    elif found := found or find(row, _ANSWER) or _vague_answers(row, note):
        answer, steps = _from_columns(found, note)
        steps = _steps(worked) or steps
    elif own := _own_answer(response):
        # Sets of traces are often published with no gold, once the wrong ones have been removed.
        note("with no answer column, the trace's own answer counts as right")
        answer, steps = own, worked.strip()
    elif "solution" in row or worked or response.text():
        raise NoGold("no answer column, and no last line '#### 42' or \\boxed{42} in the solution")
    else:
        raise missing_column(row, "answer")
    if not answer or is_missing_mark(answer):
        raise NoGold(f"the answer is {answer or 'empty'}")
    if _DECIMAL_COMMA.fullmatch(answer) and not has_choices:
        note("an answer such as 3,5 is read as two numbers; write a decimal as 3.5")
    return answer, steps


def _own_answer(response: RowResponse) -> str:
    """The answer that a response ends in. A box in the thinking may be a guess."""
    text = response.text()
    if (reply := reply_of(text)) != text and _is_bare(reply):
        return reply
    return (stated_answer(text) or ("", ""))[0]


def _steps(solution: str) -> str:
    """Strip GSM8K's last line from a solution. With more after it, `####` is a heading."""
    steps, mark, last = solution.strip().rpartition("\n####")
    heading = last.count("\n") > 1 or "\\boxed" in last.partition("\n")[2]
    return (steps if mark and not heading else solution).strip()


def _vague_answers(row: Row, note: Note) -> dict[str, Any]:
    found = find(row, _VAGUE_ANSWER)
    if found and len(row) > 2:
        note(f"the answer is read from {next(iter(found))}; if not, set task.columns.answer")
    return found


def _gold(cell: Any) -> tuple[str, str]:
    """Split a cell into the gold and its worked steps, which GSM8K keeps in one column."""
    gold = as_text(unpacked(cell, list)).strip()
    return stated_answer(gold) or (gold, "")


def _from_columns(found: Mapping[str, Any], note: Note) -> tuple[str, str]:
    (name, value), *others = found.items()
    answer, steps = _gold(value)
    if isinstance(parts := unpacked(value, list), list) and parts[1:]:
        note("a list of answers is read as one answer, which needs all of its parts")
    for other, rival in others:
        with suppress(UserError):  # it is no answer at all
            if _gold(rival)[0] != answer:
                note(f"the answer is read from {name}, and {other} differs")
    return answer, steps


def _unread(row: Row, choices: Choices | None) -> Iterator[str]:
    """The columns that reach no part of the problem, though they hold choices or prose."""
    taken = choices.columns if choices else ()
    yield from (name for name in present(row, multiple_choice.LISTS) if name not in taken)
    for name, cell in row.items():
        if name in KNOWN or name in taken or _ABOUT_THE_ROW.fullmatch(name) or is_blank(cell):
            continue
        text = cell[0] if isinstance(cell, list) else cell
        if isinstance(text, str) and is_prose(text):
            read = (str(value) for known, value in row.items() if known in KNOWN)
            if not any(text.strip() in value for value in read):
                yield name
