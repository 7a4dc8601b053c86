"""Picks the value that a sentence states from among its words and its other numbers."""

import re
from dataclasses import dataclass

from forkwise.data.answers.units import SCALES, changes_value, is_measure

HEDGE = re.compile(
    r"\b(?:or(?! rather| equivalently| about| approx| roughly)|maybe|perhaps|possibly|either"
    r"|alternatively|otherwise|(?:could|might|may|can)(?: also| well)? be|also be)\b",
    re.IGNORECASE,
)
REASON = re.compile(
    r"\b(?:because|since|as(?! well)|which|where|whereas|when|given|assuming)\b", re.IGNORECASE
)
NEGATION = re.compile(r"\b(?:not|never|cannot|neither|nor|except)\b|n['\u2019]t\b", re.IGNORECASE)

_GROUP = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"
# Maths is matched only so that no word or separator is found inside it.
_MATHS_OR_GAP = re.compile(
    r"\$\$.+?\$\$|\$(?!\d[\d,.]*+ +[A-Za-z]{2})(?:\\.|[^$\\])++\$(?!\d)"
    r"|\\\(.+?\\\)|\\\[.+?\\\]"
    rf"|\\begin\{{.+?\\end{_GROUP}|\\\{{.+?\\\}}|\\[A-Za-z]++(?:{_GROUP})*+|\\.|{_GROUP}"
    r"|[(\[](?:(?![A-Za-z]{3})[^()\[\]])*+[)\]]|\bRs\.? ?(?=\d)"
    r"|(?P<word>(?<![\dA-Za-z_^°])[A-Za-z\u00c0-\u00d6\u00df-\u00f6\u00f8-\u024f]++"
    r"(?:['\u2019-][A-Za-z]{2,}+|['\u2019][st]\b)*+(?!\d))"
    r"|(?P<mark>[,;](?!\d)|(?<! ):(?= )|[\"\u201c\u201d\u2014`]|<[^<>\s]*[A-Za-z|]>|->|=>|[→⇒]"
    r"|(?<=\d) (?=\([$\d.,% ]++[-+*/=\u00d7\u00f7][^()A-Za-z]*+\)(?! ?[-+*/^=(]))"
    r"|(?<= )\((?=[^()]*\b(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{3})"
    r"|[\u0400-\u1fff\u3000-\ud7af\uff0c\uff1a]++|\*\*++(?![\w(-])|(?<![\w)*])\*\*++)"
)
_FUNCTION = re.compile(r"sqrt|pi|(?:arc)?(?:sin|cos|tan)|cot|log|ln|exp|mod")
_SHORT_WORD = re.compile(r"a[mnst]|b[ey]|i[fnst]|o[fnr]|[dgnst]o|[hmw]e|u[ps]|my", re.IGNORECASE)
_OPERATOR = r"[-+*/^_=<>\u00d7\u00f7\u00b7\u2212≤≥±√]"
_LEADING_MARKS = re.compile(r"^(?:[\s):\]>#_]|\*(?! ?\$?\d)|\*(?=\d[^*]*\*(?!\d))|\.(?!\d))++")
_TRAILING_MARKS = re.compile(r"(?:[\s.,:;!?(\[_/]|(?<! )\*)++$")
_VALUE = re.compile(r"[\d\u00bc-\u00be\u2150-\u215e√π∞]|\\(?!text|[()\[\]])[A-Za-z]")
_VARIABLE = re.compile(r"[$\\(]++[A-Za-z]++(?:_\{?\w+\}?)?[$\\)]*+")

_CALCULATION = re.compile(r"^=|\d[^=]*=")
_SPELLED_SIGNS = [
    (re.compile(rf"(?:{words}) (?=\$?\.?\d)"), sign)
    for words, sign in [
        (r"(?<=\d) plus", " + "),
        (r"(?<=\d) minus", " - "),
        (r"(?<=\d) (?:times|multiplied by|x)|(?<=[a-z]s) x", " * "),
        (r"(?<=\d) (?:over|divided by)(?! \d+ [a-z])", " / "),
        (r"(?<=\d) to the power(?: of)?", "^"),
        (r"(?<=\d)(?<!/\d) and(?= \d+/\d)", " "),
    ]
]
_JUSTIFIED = re.compile(r"\W*\w.*?(?:\b(?:because|since)|, (?:as|which|where|when))\b")

_UNIT_WORD = re.compile(r"(?: +|/|(?<=\d))(?P<word>[^\W\d_]++)(?:\^\{?-?\d\}?|[²³])?(?![\w'-])")
_ENDS_UNIT = re.compile(
    r"a[st]?|an|and|or|but|so|is|are|was|were|has|have|had|will|would|in|on|of|to|for|from|with"
    r"|by|the|that|which|after|before|because|since|when|where|if|than|out|over|it|I|each|every"
    r"|total|left|altogether|remain\w*|now|then|later|ago|not|maybe|perhaps"
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:after|before|in|within|for|over|during|out of|per|each|every|at|on|with|from|by|if|step"
    r"|since|when|because|given|among|across|between|of(?= the| all))"
    r"(?: the| all| these| those| her| his| their| just| only)*+\W*+$",
    re.IGNORECASE,
)
_ALTERED = re.compile(
    r"\b(?:than|at least|at most|up to|negative|minus|twice|double|triple|half|squared?|cube|root"
    r"|reciprocal|factorial|divisible by|multiple|(?<=is )(?:above|below|under|over))"
    r"(?: of| or equal to)?\W*+$",
    re.IGNORECASE,
)
_ALTERING = re.compile(r"(?: +[a-z]+)?,? +(?:or (?!\W*\d|about|approx|rough)\w+|and an? half)")
_VERB = re.compile(
    r"\b(?:is|are|was|were|be|has|have|had|equals?|equal to|gets?|gives?|(?<!to )makes?|needs?"
    r"|takes?|totals?|total of|costs?|so|thus|therefore|hence)"
    r"(?: about| approximately| exactly| only| now)?\W*+$",
    re.IGNORECASE,
)
_JOINT = re.compile(r"[\s,;*]*+(?:and\b|to\b)?[\s*]*+")


@dataclass(frozen=True)
class _Mention:
    before: str  # the words since the mention before it
    text: str  # the maths, with its unit
    after: str
    is_aside: bool  # in brackets, or in a clause that gives a reason


def stated_value(sentence: str, *, is_announced: bool) -> str:
    """The value that a sentence states, as LaTeX. It is empty if the sentence has no maths.

    Values that the sentence offers side by side come back as a list, which equals none of them.
    With `is_announced` the sentence follows words such as "the answer is", and so may open with
    its value; otherwise it is working, which ends in it.
    """
    for pattern, sign in _SPELLED_SIGNS:
        sentence = pattern.sub(sign, sentence)
    mentions = _mentions(sentence)
    # In "yes, because 3 > 2" the answer is the word.
    if not mentions or (is_announced and _JUSTIFIED.match(mentions[0].before)):
        return ""
    groups = _grouped([each for each in mentions if not _VARIABLE.fullmatch(each.text)] or mentions)
    opening = groups[0] if is_announced and not groups[0][0].before.strip(" *") else []
    sums = [index for index, group in enumerate(groups) if _CALCULATION.search(group[-1].text)]
    if sums and len(opening) != 1:
        result, *later = groups[sums[-1] :]
        groups = [result, *(group for group in later if _VERB.search(group[0].before))]
    for is_dropped in (_is_aside, _is_denied, _is_circumstance):
        groups = [group for group in groups if not is_dropped(group)] or groups
    stated = [g for g in groups if g is opening or "=" in g[-1].text or _VERB.search(g[0].before)]
    groups = stated or groups
    chosen = [mention for group in (groups if is_announced else groups[-1:]) for mention in group]
    return ", ".join(dict.fromkeys(map(_spelled, chosen)))


def _grouped(mentions: list[_Mention]) -> list[list[_Mention]]:
    """Group the mentions that are listed together or offered in each other's place."""
    groups: list[list[_Mention]] = []
    for mention in mentions:
        if groups and (HEDGE.search(mention.before) or mention.after.startswith(" otherwise")):
            if not restates(groups[-1][-1].text, mention.text):
                groups[-1].append(mention)
        elif groups and _continues(groups[-1], mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    return groups


def _continues(group: list[_Mention], mention: _Mention) -> bool:
    if mention.is_aside and not group[-1].is_aside and mention.text[-1] != group[-1].text[-1]:
        return False
    if mention.before.strip() == "," and _is_circumstance(group):
        return False
    if _CALCULATION.search(mention.text):
        return False
    return bool(_JOINT.fullmatch(mention.before))


def restates(first: str, second: str) -> bool:
    """Whether "first or second" gives one value in two units, as "2 hours or 120 minutes" does."""
    measures = [
        {word.removesuffix("s") for word in re.findall(r"%|[A-Za-z]{2,}", text) if _measures(word)}
        for text in (first, second)
    ]
    return measures[0] != measures[1] and (all(measures) or "%" in first + second)


def _measures(word: str) -> bool:
    return word == "%" or (word != "in" and is_measure(word))


def _is_aside(group: list[_Mention]) -> bool:
    return group[0].is_aside


def _is_denied(group: list[_Mention]) -> bool:
    clause = re.split(r"[,;]|\b(?:but|so)\b", group[0].before)[-1]
    clause = re.sub(r"\b(?:who|that|which) .* (?=(?:is|are) )", "", clause)
    return bool(NEGATION.search(clause) or re.search(r"(?:instead of|rather than)\W*$", clause))


def _is_circumstance(group: list[_Mention]) -> bool:
    before, after = group[0].before, group[-1].after
    return bool(_CIRCUMSTANCE.search(before) or re.match(r" (?:later|ago)\b", after))


def _spelled(mention: _Mention) -> str:
    """Write a mention with any words that change its value, so that it differs from its number."""
    if _is_denied([mention]):
        return rf"\text{{not}} {mention.text}"
    if altered := _ALTERED.search(mention.before):
        word = altered[0].strip()
        is_sign = word.lower() in ("negative", "minus")
        return f"-{mention.text}" if is_sign else rf"\text{{{word}}} {mention.text}"
    if (altering := _ALTERING.match(mention.after)) and not _VALUE.search(mention.after):
        return rf"{mention.text} \text{{{altering[0]}}}"
    return mention.text


def _mentions(sentence: str) -> list[_Mention]:
    gaps = [gap.span() for gap in _MATHS_OR_GAP.finditer(sentence) if _is_gap(gap)]
    starts = [0, *(end for _, end in gaps)]
    ends = [*(start for start, _ in gaps), len(sentence)]
    mentions: list[_Mention] = []
    done = 0
    for start, end in zip(starts, ends, strict=True):
        start = max(start, done)
        stretch = sentence[start:end]
        maths = _LEADING_MARKS.sub("", stretch)
        if maths.startswith("- ") and start and not _VERB.search(sentence[:start]):
            maths = maths[2:]  # a dash, as in "Total - 42"
        start += len(stretch) - len(maths)
        maths = _TRAILING_MARKS.sub("", maths)
        if maths.count(")") + maths.count("]") > maths.count("(") + maths.count("["):
            maths = maths.removesuffix(")")
        if not (_VALUE.search(maths) or re.search(r"\$.+\$|\\[(\[]", maths)):
            continue
        unit, end = _unit_after(sentence, start + len(maths))
        before = sentence[done:start]
        in_brackets = sentence.count("(", 0, start) > sentence.count(")", 0, start)
        is_aside = in_brackets or bool(mentions and maths[0] == "(" and before.isspace())
        # A reason that opens the sentence ends at a comma, where the statement begins.
        reason = REASON.search(sentence, 2, start)
        if reason and not re.search(r"\b(?:so|thus)\b", sentence[reason.end() : start]):
            is_aside = True
        if maths.startswith("+ "):  # the second term of "radius + 5"
            maths = rf"\text{{{''.join(before.split()[-1:])}}} {maths}"
        mentions.append(_Mention(before, maths + unit, sentence[end:], is_aside))
        done = end
    return mentions


def _is_gap(match: re.Match[str]) -> bool:
    """Whether a match is prose. One or two letters are a variable where they touch other maths."""
    if not (word := match["word"]):
        return bool(match["mark"])
    before, after = match.string[: match.start()][-2:], match.string[match.end() :][:2]
    if _FUNCTION.fullmatch(word):
        return not re.search(rf"\d|{_OPERATOR}|[({{\\]", before + after)
    if len(word) > 2 or _SHORT_WORD.fullmatch(word):
        return True
    if word == "x" and re.fullmatch(r"[\d)] x [\d(]", before + word + after):
        return False
    before, after = before.replace("**", ""), after.replace("**", "")
    follows_maths = re.search(rf"(?:{_OPERATOR} ?|\))$", before)
    return not (follows_maths or re.match(rf" ?{_OPERATOR}|\(", after))


def _unit_after(sentence: str, start: int) -> tuple[str, int]:
    """The words that say what a number counts or measures, as LaTeX, and where they end."""
    end = start
    while found := _UNIT_WORD.match(sentence, end):
        word = found["word"]
        if _ENDS_UNIT.fullmatch(word) and sentence[start:].rstrip(".") != " in":
            break
        # Later words say more of the thing counted, as in "5 apples plus tax".
        if not word.isascii() or (end > start and word not in SCALES and changes_value(word)):
            break
        end = found.end()
    # The words between two numbers, as in "8 children share 9", end in no unit but in a verb.
    if re.match(r" \$?\d", sentence[end:]) and len(sentence[start:end].split()) > 1:
        end = sentence.rindex(" ", start, end)
    words = sentence[start:end]
    return (rf" \text{{{words.strip()}}}" if words else ""), end
