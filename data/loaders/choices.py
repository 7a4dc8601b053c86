"""The choices of a multiple-choice row, and which of them its gold means."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from string import ascii_uppercase as LETTERS
from typing import Any

from forkwise.data.answers.golds import as_text
from forkwise.data.loaders.cells import (
    Note,
    Row,
    column_name,
    find,
    is_blank,
    parse_nested,
    present,
)
from forkwise.errors import UserError

LISTS = ("choices", "options", "answer_choices", "endings", "question.choices")

_COLUMN = re.compile(r"(|op|opt|option|choice|answer|ans|ending|sol)_?([a-j]|\d\d?)")
_DISTRACTOR = re.compile(r"(?:distractor|(?:incorrect|wrong)_?answer)(?:s|_?\d)")
_LABEL_KEYS, _TEXT_KEYS = ("label", "key", "letter", "id"), ("text", "value", "content")
_LABELLED = re.compile(r"\s*[(\[]?([A-Za-z]|\d\d?)(?: ?[)\]]|[.:](?=\s))\s*(\S.*)", re.DOTALL)
_GOLD = re.compile(
    r"(?:(?:the )?(?:correct )?(?:answer|option|choice)(?: is)?[:_ ]*)?[(\[]?([a-z]|\d\d?)"
    r"(?:\.0|[)\]]?\.?|(?: ?[)\]]|[.:](?=\s))\s*(.+))",
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile(r"-?[\d.,]+")
_SLIPS = 4  # a convention wins if it alone fits this many times the rows that another alone fits


class Naming(Enum):
    """A way for a gold to name a choice. Where all else is equal, the first is meant."""

    LABEL = auto()  # the choice's letter, or a number that the row itself gives it
    FROM_ZERO = auto()
    FROM_ONE = auto()
    TEXT = auto()


@dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the row's own, in upper case
    columns: tuple[str, ...] = ()  # the columns that they were read from

    def after(self, question: str) -> str:
        """The question with its choices spelled out, unless it lists them already."""
        lettered = list(zip(LETTERS, self.texts, strict=False))
        flat = " ".join(question.split())
        marks = (") ", ". ", ": ", ")")
        if all(any(f"{k}{m}{' '.join(v.split())}" in flat for m in marks) for k, v in lettered):
            return question
        return "\n".join([question.rstrip(), *(f"{k}. {text}" for k, text in lettered)])

    def readings(self, gold: str) -> dict[Naming, int]:
        """The index of the choice that this gold means, under each naming convention that fits."""
        found = {}
        same = [index for index, text in enumerate(self.texts) if text == gold] or [
            index for index, text in enumerate(self.texts) if _plain(text) == _plain(gold)
        ]
        if len(same) == 1:
            found[Naming.TEXT] = same[0]
        if not (named := _GOLD.fullmatch(gold)):
            return found
        label, text = named[1].upper(), named[2]
        labels = self.labels if label in self.labels else tuple(LETTERS[: len(self.texts)])
        if label in labels:
            index = labels.index(label)
            if not text or _plain(text) == _plain(self.texts[index]):
                found[Naming.LABEL] = index
        for naming, first in ((Naming.FROM_ZERO, 0), (Naming.FROM_ONE, 1)):
            if label.isdigit() and not text and 0 <= int(label) - first < len(self.texts):
                found[naming] = int(label) - first
        return found


class AnswerKey:
    """How the golds of one file name their choices. A 2 alone may mean B, C or the choice "2"."""

    def __init__(self, golds: Iterable[tuple[Choices, str]]) -> None:
        self._fits = fits = Counter[Naming]()
        numbers: list[KeysView[Naming]] = []
        for choices, gold in golds:
            fits.update(namings := choices.readings(gold).keys())
            numbers += [namings] if _NUMBER.fullmatch(gold) else []
        rows = {way: {i for i, ways in enumerate(numbers) if way in ways} for way in Naming}
        best, *rest = sorted(Naming, key=lambda way: (-len(rows[way]), -fits[way], way.value))
        tied = [way for way in rest if rows[way] == rows[best] and fits[way] == fits[best]]
        self._assumed = best is Naming.FROM_ZERO and Naming.FROM_ONE in tied
        # A few rows that fit only another way are slips. Many are a second convention.
        rivals = [
            way
            for way in rest
            if _SLIPS * len(rows[way] - rows[best]) > len(rows[best] - rows[way])
            or (way is Naming.TEXT and way in tied)
        ]
        self._for_numbers = [best, *rivals]

    def letter(self, choices: Choices, gold: str, note: Note) -> str:
        """The letter of the choice that a gold names. Raises if it names none, or several."""
        found = choices.readings(gold)
        number = _NUMBER.fullmatch(gold)
        most = max((self._fits[way] for way in found), default=0)
        ways = self._for_numbers if number else [w for w in found if self._fits[w] == most]
        meant = {found[way] for way in ways if way in found}
        if len(meant) > 1:
            raise UserError(
                "the answer may be a choice's text, its label, or its index from 0 or from 1, "
                "and the other rows do not tell which"
            )
        if not meant:
            raise UserError("the answer names no single choice")
        if number and self._assumed:
            note(
                "the answer is read as an index from 0; if 1 means the first choice, write letters"
            )
        return LETTERS[meant.pop()]


def may_have_choices(row: Row) -> bool:
    """Whether a row's column names suggest choices. This spares most rows the full search."""
    named = (_COLUMN.fullmatch(name) or _DISTRACTOR.fullmatch(name) for name in row)
    return bool(find(row, LISTS)) or any(named)


def read_choices(row: Row, gold: str) -> Choices | None:
    """The choices of a row in any usual shape, or None if it has none."""
    for name, cell in present(row, LISTS).items():
        if found := _in_cell(parse_nested(cell)):
            return _checked(*found, (name,))
        if name != "options":  # which may be settings
            raise UserError(f"the column {name} must hold a list, or choices under their letters")
    return _in_columns(row, gold) or _with_distractors(row, gold)


def _in_cell(cell: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The texts in one cell, and their labels if they have any."""
    if isinstance(cell, str):
        return _split(cell), ()
    if isinstance(cell, Mapping):
        label, text = _labelled(cell)
        if isinstance(text, list):  # ARC
            return text, label if isinstance(label, list) and len(label) == len(text) else ()
        keys = {key: _COLUMN.fullmatch(column_name(str(key).strip("().:"))) for key in cell}
        by_label = {match[2]: cell[key] for key, match in keys.items() if match}
        return _in_order(by_label) if len(by_label) == len(cell) else None
    if not isinstance(cell, list | tuple):
        return None
    if all(isinstance(item, Mapping) for item in cell):
        labels, texts = zip(*map(_labelled, cell), strict=True)
        return texts, () if None in labels else labels
    return cell, ()


def _labelled(item: Mapping[Any, Any]) -> tuple[Any, Any]:
    fields = {str(key).lower(): value for key, value in item.items()}
    label = next((fields[key] for key in _LABEL_KEYS if key in fields), None)
    text = next((fields[key] for key in _TEXT_KEYS if key in fields), None)
    return label, text


def _split(text: str) -> list[str]:
    """Split choices that were typed into one cell, at their letters or at a separator."""
    starts, end = [], 0
    for letter in LETTERS:
        mark = re.compile(rf"(?<![^\s,;|])\(?{letter}(?: ?\)|[.:](?=\s))", re.IGNORECASE)
        if not (found := mark.search(text, end)):
            break
        starts.append(found.start())
        end = found.end()
    if starts[1:] and not text[: starts[0]].strip():
        return [text[a:b].strip(" \n,;|") for a, b in zip(starts, [*starts[1:], None], strict=True)]
    separator = next((mark for mark in ("\n", "|", ";") if mark in text.strip()), ", ")
    return text.strip().split(separator)


def _in_order(by_label: Mapping[str, Any]) -> tuple[list[Any], list[str]]:
    labels = sorted(by_label, key=lambda label: label.zfill(2))
    return [by_label[label] for label in labels], labels


def _in_columns(row: Row, gold: str) -> Choices | None:
    families: dict[tuple[str, bool], dict[str, str]] = {}
    for name in row:
        if found := _COLUMN.fullmatch(name):
            families.setdefault((found[1], found[2].isdigit()), {})[found[2]] = name
    for (prefix, numbered), names in families.items():
        texts, labels = _in_order({label: row[name] for label, name in names.items()})
        given = [str(text) for text in texts if not is_blank(text)]
        if len(given) < 2 or labels[:2] not in (["a", "b"], ["0", "1"], ["1", "2"]):
            continue
        # Columns a, b and c may be a problem's numbers, and answer_1 one of several answers.
        numbers = len(given) < 4 and all(map(_NUMBER.fullmatch, given))
        if not prefix and numbers and gold.lower() not in labels:
            continue
        if numbered and prefix in ("", "answer", "ans", "sol") and gold not in (*labels, "0"):
            continue
        return _checked(texts, labels, tuple(names.values()))
    return None


def _with_distractors(row: Row, gold: str) -> Choices | None:
    """Mix the gold in among its distractors (GPQA, SciQ), so that its position is no hint."""
    if not gold or not (found := present(row, list(filter(_DISTRACTOR.fullmatch, row)))):
        return None
    cells = [parse_nested(cell) if name.endswith("s") else cell for name, cell in found.items()]
    wrong = [text for cell in cells for text in (cell if isinstance(cell, list) else [cell])]
    texts = list(dict.fromkeys(_text(text) for text in (gold, *wrong)))
    seed = repr((row.get("question"), sorted(texts)))
    texts.sort(key=lambda text: hashlib.sha256(f"{seed}{text}".encode()).digest())
    return _checked(texts, (), tuple(found))


def _checked(cells: Sequence[Any], labels: Sequence[Any], columns: tuple[str, ...]) -> Choices:
    texts = list(map(_text, cells))
    while texts and not texts[-1]:  # tables pad the rows that have fewer choices
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS) or not all(texts):
        raise UserError(f"a row needs from 2 to {len(LETTERS)} choices, with none of them empty")
    marked = [found for text in texts if (found := _LABELLED.fullmatch(text))]
    marks = [found[1].upper() for found in marked]
    if marks in (list(LETTERS[: len(texts)]), [str(n + 1) for n in range(len(texts))]):  # AQuA
        texts, labels = [found[2] for found in marked], labels or marks
    own = tuple(str(label).strip().upper() for label in labels[: len(texts)])
    return Choices(tuple(texts), own, columns)


def _text(cell: Any) -> str:
    if isinstance(cell, Mapping | list):
        raise UserError("each choice must be text or a number")
    return as_text(cell).strip()


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
