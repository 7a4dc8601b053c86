"""The verdict on a response: take its reply, find the answer, and compare that with the gold."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from forkwise.data.answers.extraction import MAX_ANSWER_CHARS, final_statement
from forkwise.data.answers.golds import stated_answer
from forkwise.data.answers.reply import reply_of
from forkwise.data.answers.units import Unit, is_measure, read_unit
from forkwise.rewards.math.equality import equal
from forkwise.rewards.math.letters import gold_letters, picked_letters
from forkwise.rewards.math.notation import normalize

_MAX_UNIT_CHARS = 40
_FOLLOWING_WORDS = re.compile(r"[ $]*+(?:\\text\{ ?)?((?:square |cubic )?([^\W\d_]+)[\w/^ -]*)")


def is_correct(response: str, gold: str | int | float, choices: Sequence[str] = ()) -> bool:
    """Whether the final answer of `response` equals `gold`, by the rules in docs/answers.md.

    With `choices`, the texts of choices A, B, ..., the gold is a letter. Safe in any thread or
    process. Raises RuntimeError if the comparison needs math-verify and its process cannot be run.
    """
    # A table's missing cell arrives as None or NaN, which must not match its own spelling.
    if gold is None or gold != gold:
        return False
    reply, gold = reply_of(response), str(gold)
    if stated := stated_answer(gold):
        gold = stated[0]
    if len(gold) > MAX_ANSWER_CHARS:
        return False
    if (letters := gold_letters(gold)) and (picked := picked_letters(reply, choices)) is not None:
        # Questions do repeat a choice, and then either letter is right.
        texts = dict(zip(ascii_uppercase, choices, strict=False))
        return {texts.get(each, each) for each in picked} == {texts.get(e, e) for e in letters}
    statement = final_statement(reply)
    if equal(statement.value, gold, _unit_behind(reply, statement.end)):
        return True
    # A gold such as "Apollo 11" is more than its number.
    has_words = re.search(r"(?<!\\)\b[^\W\d_]{3}", gold)
    wording = statement.wording
    return bool(has_words and statement.value) and _as_words(wording) == _as_words(gold) != []


def _unit_behind(reply: str, end: int) -> Unit | None:
    r"""The unit of measurement that follows a box, as in "\boxed{3} hours"."""
    following = reply[end : end + _MAX_UNIT_CHARS].partition("\n")[0]
    words = _FOLLOWING_WORDS.match(normalize(following))
    if not words or not is_measure(words[2]) or words[2] in ("in", "A"):
        return None
    return read_unit(re.split(r" (?:in|an?|and|or|to|for|of|at|after|before) ", words[1])[0])


def _as_words(text: str) -> list[str]:
    return re.sub(r"\\text\{|[{}]|\*\*", "", normalize(text.strip("*"))).casefold().split()
