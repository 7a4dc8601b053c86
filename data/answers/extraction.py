"""Finds the answer that a text gives, in linear time. Replies and golds are both read here."""

import re
from collections import deque
from dataclasses import dataclass, replace
from typing import Literal

from forkwise.data.answers.latex import closing_brace
from forkwise.data.answers.prose_values import HEDGE, REASON, restates, stated_value

MAX_ANSWER_CHARS = 1000
_MAX_HEDGE_CHARS = 60
_MAX_MARKS = 64  # counted from the end of the text

_BOX = r"\\(?:boxed|fbox|framebox)"
_MARK = re.compile(
    rf"(?P<box>{_BOX}(?:\s*+\{{(?!\s*+\}})| (?=\d)))|(?P<tag><answer>)"
    # Markdown headings start with #### too, so it marks only a lone number or the last line.
    r"|(?P<hashes>####(?=[ \t]*+[-$]*+\d[\d,]*+(?:\.\d+)?[ \t\r]*\n|[^\n#]*+\s*+\Z))"
    r"|(?P<firm>\b(?:final|correct) )?\banswer[*_\" ]*+"
    r"(?:(?P<colon>[:=\uff1a]|(?(firm)\n|(?!)))|(?:is|(?:should|must|would|will) be)\b:?)",
    re.IGNORECASE,
)
_OPENING = re.compile(r"(?:\n *[-*] |[*_:\s])*+")
_SENTENCE = re.compile(
    r"(?:\$\$[^$]*+\$\$|\\\[(?s:.)*?\\\]|\b(?:Rs|approx|vs|sq|i\.e|e\.g)\."
    r"|(?![.?]\s|!\s+[A-Z])[^\n\u3002])*+"
)
# "This answer is consistent with ..." speaks of an answer that was given before.
_REMARK = re.compile(
    r"(?:(?:indeed|also|therefore|thus) )?(?:correct|right|consistent|valid|reasonable|verified"
    r"|confirmed|plausible|unique|the same|in |given|rounded|expressed)",
    re.IGNORECASE,
)
_CHECK = re.compile(r"\b(?:check|verify|confirm)(?:ing)? (?:our|my|the|this) \Z", re.IGNORECASE)
_CONDITION = re.compile(r"\W*+if\b")
_GUESS = re.compile(r"\d|^\W*\w+\W*$")
_RETRACTION = re.compile(r"(?:wrong|incorrect)\b", re.IGNORECASE)
_APPROXIMATION = re.compile(r"\b(?:about|approx|roughly|around)|≈", re.IGNORECASE)
_DENIAL = re.compile(r"(?:\bnot|n't|rather than|instead of)(?: be)?[ $*\\(]*+\Z")
_WORD = re.compile(
    r"(?<!\\)\b(?!(?:and|also|the|answer|option|guess|candidate)\b)[A-Za-z]{2,}", re.IGNORECASE
)
_NUMBER = r"-?\d+(?:[.,/]\d+)*+"
_ALTERNATIVE_AFTER = re.compile(
    rf"(?P<between>\D{{1,40}}?)(?P<number>{_NUMBER})(?P<unit> ?\\?%| [a-z]+|)"
    r"(?![\w^]| ?[-+*=:\u00d7]| ?\\[a-z])"
)
_ALTERNATIVE_BEFORE = re.compile(rf"\beither[ $]+({_NUMBER})[ $,]+or[ $]+\Z", re.IGNORECASE)
_LISTED_NUMBER = re.compile(rf"(?:[$.,\s]|[-*] )++{_NUMBER}[$.,]*+ *+(?:\n|\Z)")
_UNFINISHED_SUM = re.compile(r"\d++(?: *+[-+*] *+\d++)++")
_BARE_NUMBER = re.compile(rf"\$?({_NUMBER})\$?[.,?\s]*+")

Kind = Literal["box", "tag", "hashes", "marker", "prose"]


@dataclass(frozen=True)
class Statement:
    """A place where a text gives an answer."""

    kind: Kind
    value: str  # as LaTeX; empty if the statement is cut off or too long
    wording: str  # all that the box, tag or sentence holds
    start: int
    end: int


def final_answer(reply: str) -> str:
    """The value of a reply's final statement, as LaTeX. It is empty if the reply gives none."""
    return final_statement(reply).value


def final_statement(reply: str) -> Statement:
    """The last box, answer tag or "the answer is ...", or else the last sentence with maths."""
    found = statements(reply)
    return standing(reply, found) if found else _unmarked(reply)


def statements(reply: str) -> list[Statement]:
    """The boxes, answer tags and announced answers of a reply, in order."""
    marks = list(deque(_MARK.finditer(reply), maxlen=_MAX_MARKS))
    found: list[Statement] = []
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        if found and mark.start() < found[-1].end:
            continue
        if mark["box"]:
            statement = _boxed(reply, mark)
        elif mark["tag"]:
            statement = _tagged(reply, mark)
        else:
            statement = _announced(reply, mark, following)
        if statement:
            found.append(statement)
    return found


def standing(reply: str, found: list[Statement]) -> Statement:
    """The statement that stands as a reply's answer, listed with any alternatives it offers."""
    counted: list[Statement] = []
    for statement in found:
        is_boxed = bool(counted) and counted[-1].kind in ("box", "tag")
        if not is_boxed or statement.kind in ("box", "tag") or _overrules(reply, statement):
            counted.append(statement)
    offered = offered_together(reply, counted)
    first, last = offered[0], offered[-1]
    values = [statement.value for statement in offered]
    if last.value:
        earlier = _ALTERNATIVE_BEFORE.findall(_before(reply, first.start))
        values = [*earlier, *values, *_alternatives(reply, last)]
    if len(values := list(dict.fromkeys(values))) == 1:
        return last
    listed = ", ".join(values)
    return replace(last, value=listed, wording=listed, start=first.start)


def offered_together(reply: str, found: list[Statement]) -> list[Statement]:
    """The last statement, with the earlier ones that are offered alongside it and not replaced."""
    first = len(found) - 1
    while first and _stand_together(reply, found[first - 1], found[first]):
        first -= 1
    return found[first:]


def _stand_together(reply: str, earlier: Statement, later: Statement) -> bool:
    between = reply[earlier.end : later.start]
    if not earlier.value or not later.value:
        return False
    if len(between) > _MAX_HEDGE_CHARS:
        sentence = re.split(r"\n|\.\s", between[-MAX_ANSWER_CHARS:].rstrip())[-1]
        return bool(HEDGE.match(sentence.lstrip()))
    if HEDGE.search(between) or _CONDITION.match(between):
        return True
    # A sentence beside a box, or one with no value, only puts the answer in words.
    are_alike = earlier.kind == later.kind and (
        earlier.kind != "marker" or all(_GUESS.search(each.value) for each in (earlier, later))
    )
    return are_alike and not _WORD.search(between)


def _boxed(reply: str, mark: re.Match[str]) -> Statement | None:
    if _DENIAL.search(_before(reply, mark.start())):
        return None
    if mark[0].endswith(" "):
        bare = _matched(re.compile(_NUMBER), reply, mark.end())
        return Statement("box", bare[0], bare[0], mark.start(), bare.end())
    end = closing_brace(reply, mark.end(), mark.end() + MAX_ANSWER_CHARS + 1)
    if end is None:
        return Statement("box", "", "", mark.start(), mark.end())
    content = reply[mark.end() : end].strip()
    # A box inside a box is part of it, as in \boxed{1 + \boxed{2}}.
    while inner := re.search(rf"{_BOX}\s*\{{", content):
        close = closing_brace(content, inner.end(), len(content)) or len(content)
        content = content[: inner.start()] + content[inner.end() : close] + content[close + 1 :]
    return Statement("box", content, content, mark.start(), end + 1)


def _tagged(reply: str, mark: re.Match[str]) -> Statement:
    close = re.compile("</?answer>", re.IGNORECASE).search(reply, mark.end())
    if not close or close[0][1] != "/":
        return Statement("tag", "", "", mark.start(), mark.end())
    content = reply[mark.end() : close.start()].strip()
    if inner := statements(content):
        statement = standing(content, inner)
    elif _SENTENCE.fullmatch(content[:MAX_ANSWER_CHARS].rstrip(".")):
        statement = _sentence("tag", content, 0, 0)
    else:
        statement = replace(_unmarked(content), wording=content[:MAX_ANSWER_CHARS])
    return replace(statement, kind="tag", start=mark.start(), end=close.end())


def _announced(
    reply: str, mark: re.Match[str], following: re.Match[str] | None
) -> Statement | None:
    start = _matched(_OPENING, reply, mark.end()).end()
    end = _matched(_SENTENCE, reply, start).end()
    if following and following.start() < max(end, start + 1):
        # "The answer is \boxed{5}" is one statement. "Answer: 8 or answer: 9" is two.
        end = following.start()
        if following["box"] or following["tag"] or not re.search(r"\d", reply[start:end]):
            return None
    sentence = reply[start:end]
    is_remark = not (mark["colon"] or mark["hashes"]) and _REMARK.match(sentence)
    if is_remark or _CHECK.search(_before(reply, mark.start())):
        return None
    return _sentence("hashes" if mark["hashes"] else "marker", sentence, mark.start(), end)


def _sentence(kind: Kind, sentence: str, start: int, end: int) -> Statement:
    if len(sentence) > MAX_ANSWER_CHARS:
        return Statement(kind, "", "", start, end)
    sentence = " ".join(sentence.split())
    if "{" not in sentence:
        sentence = sentence.removesuffix("}")  # of a JSON object
    words = sentence if HEDGE.search(sentence) else REASON.split(sentence)[0] or sentence
    value = stated_value(sentence, is_announced=True) or words.strip(' *_,;:.!"')
    return Statement(kind, value, sentence, start, end)


def _overrules(reply: str, later: Statement) -> bool:
    """Whether a sentence puts another answer in the place of an earlier box, or takes it back."""
    if _RETRACTION.match(later.wording):
        return True
    if not re.search(r"\d", later.value) or _APPROXIMATION.search(later.wording):
        return False
    mark = _matched(_MARK, reply, later.start)
    opens_with_value = re.match(r"[-$\\\d]", later.wording)
    return bool(opens_with_value or ((mark["firm"] or mark["colon"]) and ", " not in later.value))


def _alternatives(reply: str, statement: Statement) -> list[str]:
    r"""The number that is offered just after a statement, as in "\boxed{8} or maybe 9"."""
    found = _ALTERNATIVE_AFTER.match(reply, statement.end)
    if not found:
        return []
    if not (hedge := HEDGE.search(found["between"])):
        is_listed = _LISTED_NUMBER.match(reply, statement.end)
        return [found["number"]] if is_listed else []
    unit, words = found["between"][: hedge.start()], found["between"][hedge.end() :]
    is_offer = not _WORD.search(HEDGE.sub("", re.sub(r"\b(?:it|is|even)\b", "", words)))
    if not is_offer or "\\frac" in words or restates(statement.value + unit, found["unit"]):
        return []
    return [found["number"]]


def _unmarked(reply: str) -> Statement:
    """Find the answer of a reply that marks none: its last stated value, or its whole text."""
    start = max(0, len(reply) - MAX_ANSWER_CHARS)
    tail = reply[start:].strip()
    if start:  # The cut may fall inside an expression, of which no part is the answer.
        tail = "".join(re.split(r"\n|\.\s| (?=[a-z]{3,} )", tail, maxsplit=1)[1:])
    unlisted = re.sub(r"(?m)^ *[-*] ", "", tail)
    sentences = [" ".join(each.split()) for each in _SENTENCE.findall(unlisted) if each.strip()]
    column = []
    for sentence in reversed(sentences):
        if not (number := _BARE_NUMBER.fullmatch(sentence)):
            break
        column.append(number[1])
    value = ", ".join(dict.fromkeys(reversed(column))) if len(column) > 1 else ""
    for index in reversed(range(len(sentences))):
        # "It is 8. Or maybe 9." offers both.
        first = index - 1 if index and HEDGE.match(sentences[index]) else index
        value = value or stated_value(" ".join(sentences[first : index + 1]), is_announced=False)
    if _UNFINISHED_SUM.fullmatch(value):
        return Statement("prose", "", "", start, len(reply))
    whole = "" if start else tail
    return Statement("prose", value or whole.strip(" *.!"), whole, start, len(reply))


def _before(text: str, position: int) -> str:
    return text[max(0, position - _MAX_HEDGE_CHARS) : position]


def _matched(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    match = pattern.match(text, start, start + MAX_ANSWER_CHARS + _MAX_HEDGE_CHARS)
    assert match
    return match
