"""Finding which choices of a multiple-choice question a reply picks."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from forkwise.data.answers import extraction
from forkwise.data.answers.extraction import MAX_ANSWER_CHARS, Statement, statements
from forkwise.data.answers.prose_values import HEDGE, NEGATION
from forkwise.rewards.math.equality import equal

_MARKUP = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm)|mbox|boxed|left|right|q?quad)(?![A-Za-z])"
    r"|\\[ ,;:!()\[\]]|[{}$*~`\"]|</?answer>"
)
_DASHES = " -\u2013\u2014"
_NOUN = r"(?i:(?:option|choice|letter|answer)s?) "
_ALONE = r"(?![\w'\u2019-]|\.[A-Za-z])"
_GOLD = re.compile(r"\(?[A-Z]\)?(?:, ?\(?[A-Z]\)?)*\.?")
_LOWER_CASE = re.compile(rf"^((?:{_NOUN})?\(?)([a-e])(?=\)|\.?$)")
# "A" and "I" also open sentences, and any letter may open an expression such as A + B.
_LEADING = re.compile(
    rf"(?:(?i:the )?{_NOUN})?(?:[(\[](?P<enclosed>[A-Z])[)\]](?! ?[+^_/=])"
    rf"|(?P<bare>[A-Z])(?=$|\)|[.:,;!?/]|(?<![AI]) [A-Za-z]{{2}}"
    rf"| (?:[A-Z]{_ALONE}|[\d(\u2013\u2014&]"
    r"|- (?![A-Za-z\d]$)|(?:is|and|or|because|since|as)\b)))[).:]*"
)
_LABELLED = re.compile(
    rf"(?<![\w()])\(?([A-Z])\)|\b{_NOUN}([A-Z]){_ALONE}|(?<![\w(])([A-Z])[.:](?= \S)"
)
_NAMED = re.compile(
    rf"(?<![\w)])\(([A-Z])\)|\b{_NOUN}([A-Z]){_ALONE}|"
    r"(?:\b(?i:is|be|it's|therefore|thus|hence),? |是)([A-Z])(?=[.,]|$| or\b)"
)
_LETTER = re.compile(rf"(?<![\w'\u2019\\-])(?!I [a-z]|A (?!or|and|is)[a-z])([A-Z]){_ALONE}")
_LISTED = re.compile(
    rf"(?:[ ,;/&.()]|\?|(?:and|then|as well as)\b)*+([A-Z]){_ALONE}(?! (?!and\b)[A-Za-z]{{2}}|, II)"
)
_VERDICT = re.compile(
    r"\b(?:(?:correct|right|best|final|my) (?:option|choice)(?: is:?|:)|^(?:option|choice):"
    r"|I(?:'ll| will| would)? (?:choose|pick|select|go with)) (?P<after>.+)"
    r"|(?P<before>(?-i:\(?\b[A-Z]\)?(?:(?:,| or| and) \(?[A-Z]\)?){0,25}))"
    r" (?:is|are) (?:the )?(?:correct|right|best|answer)\b",
    re.IGNORECASE,
)
_DISMISSAL = re.compile(r"\b(?:wrong|incorrect|false|eliminat\w+|ruled? out)\b", re.IGNORECASE)
_DENIED = re.compile(r"is(?:n't| not| wrong| incorrect)\b")
_SUBJECT = re.compile(rf"(?:{_NOUN})?\(?[A-Z]\)? (?:is|as|[a-z]+s)\b")
_MAX_REPLY_CHARS = 8 * MAX_ANSWER_CHARS  # counted from the end


def gold_letters(gold: str) -> frozenset[str]:
    r"""The letters of a gold such as `C`, `\text{(C)}` or `A, C`. Any other gold has none."""
    gold = _plain(gold)
    return frozenset(re.findall("[A-Z]", gold) if _GOLD.fullmatch(gold) else ())


def picked_letters(reply: str, choices: Sequence[str]) -> frozenset[str] | None:
    """The letters that a reply picks, or None if it speaks of no choice.

    A reply that hedges, contradicts itself or denies its choice picks none.
    """
    finder = _ChoiceFinder(choices)
    reply = reply[-_MAX_REPLY_CHARS:]
    found = statements(reply)
    # What follows the last box or announcement may overrule it.
    if chosen := finder.in_verdicts(_lines(reply[found[-1].end if found else 0 :])):
        return chosen
    for count in range(len(found), 0, -1):
        offered = extraction.offered_together(reply, found[:count])
        picks = [finder.in_statement(reply, each, count == len(found)) for each in offered]
        if any(picked is not None for picked in picks):
            named = [picked for picked in picks if picked is not None]
            between = reply[offered[0].end : offered[-1].start]
            is_hedged = len(set(named)) > 1 and HEDGE.search(between)
            return frozenset() if is_hedged or not all(named) else frozenset().union(*named)
    if (picked := finder.in_lines(_lines(reply))) is not None or found:
        return picked
    return finder.by_value(extraction.final_statement(reply).value)


class _ChoiceFinder:
    """Finds picked choices in text: by letter, and by the choices' texts where those are known."""

    def __init__(self, choices: Sequence[str]) -> None:
        self._choices = dict(zip(ascii_uppercase, choices, strict=False))
        self._letters = frozenset(self._choices or ascii_uppercase)
        self._keys = {letter: _key(text) for letter, text in self._choices.items()}

    def in_statement(self, reply: str, said: Statement, is_last: bool) -> frozenset[str] | None:
        rest, *below = reply[said.end : said.end + MAX_ANSWER_CHARS].split("\n")
        rest = rest[: min((each.start for each in statements(rest)), default=len(rest))]
        wording = _plain(said.wording)
        if said.kind in ("marker", "hashes"):
            wording, rest = _plain(said.wording + rest), ""
        picked = self.in_wording(wording)
        if picked is None and is_last:
            picked = self.by_value(said.value)
        if picked is None:
            picked = self._named(_plain(rest)) or self._by_mention(wording)
        if not picked:
            return picked
        for line in map(_plain, below):  # a column of letters under "Answer:"
            line = line.removeprefix("- ")
            lead = _LEADING.match(line)
            if not lead or NEGATION.search(line) or _DISMISSAL.search(line):
                break
            picked |= {lead["enclosed"] or lead["bare"]} & self._letters
        following = " ".join([rest, *(line for line in below[:2] if HEDGE.match(line))])
        return frozenset() if self._hedged(_plain(following)) - picked else picked

    def in_wording(self, wording: str) -> frozenset[str] | None:
        """The letters picked by a phrase given as the answer, such as "(C) 42" or "Jupiter"."""
        wording = _capitalized(wording)
        lead = _LEADING.match(wording)
        letter = lead and (lead["enclosed"] or lead["bare"])
        if not lead or letter not in self._letters:
            if quoted := self._by_text(wording):
                return quoted
            if NEGATION.match(wording) or _DISMISSAL.match(wording):
                return frozenset()
            return self._named(wording)
        rest = wording[lead.end() :].strip(_DASHES)
        if rest and (quoted := self._by_text(wording)):  # a choice such as "B cells"
            return quoted
        if quoted := self._by_text(rest):
            return frozenset([letter]) & quoted
        if _DENIED.match(rest) or self._hedged(rest) - {letter}:
            return frozenset()
        # Later sentences go through the other choices.
        rest = _claim(re.split(rf"\. {_NOUN}", wording[lead.end() - 1 :])[0][1:]).strip(_DASHES)
        picked = {letter, *_found(_LABELLED, rest)}
        is_label = wording[lead.end() - 1] == ")" and re.match(r"[A-Z]\b(?![).])", rest)
        position = 0
        while not is_label and (listed := _LISTED.match(rest, position)):
            picked.add(listed[1])
            position = listed.end()
        return frozenset(picked) & self._letters

    def in_verdicts(self, lines: Sequence[str]) -> frozenset[str]:
        """The choices that are called correct, or the last one after words like "I choose"."""
        picked: frozenset[str] = frozenset()
        for line in lines:
            for verdict in _VERDICT.finditer(line):
                own = self.in_wording(verdict["after"] or verdict["before"])
                if own is not None:
                    picked = own if verdict["after"] and not HEDGE.match(line) else picked | own
                    picked |= self._hedged(line[verdict.end() :])
        return picked

    def in_lines(self, lines: Sequence[str]) -> frozenset[str] | None:
        """The letters picked by a reply that marks no answer, but opens or ends with a choice."""
        if not lines:
            return None
        is_phrase = len(lines) == 1 and not _GOLD.fullmatch(lines[0])
        if is_phrase and (quoted := self._by_text(lines[0])):
            return quoted
        lines = [_capitalized(line) for line in lines]
        leading = [line for line in lines if _LEADING.match(line) and not _SUBJECT.match(line)]
        if leading and leading[-1] == lines[-1] and _GOLD.fullmatch(lines[-1]):
            return frozenset().union(*map(gold_letters, leading))
        if leading and leading[0] == lines[0]:
            kept = [line for line in leading if line == lines[0] or _claim(line) == line]
            picks = [self.in_wording(line) or frozenset() for line in kept]
            hedged = self._hedged(" ".join(line for line in lines[1:] if HEDGE.match(line)))
            return frozenset().union(*picks, hedged)
        sentences = [part for line in lines for part in re.split(r"(?<=[.!?]) ", line)]
        named = [self._named(sentence) or frozenset() for sentence in sentences]
        if picked := frozenset().union(*named):
            return picked
        # A reply that ends in a list of the choices has not picked the last of them.
        ending = " ".join(leading) if lines[-1] in leading else lines[-1]
        is_list = len(sentences) > 1 and all(map(self._by_text, sentences[-2:]))
        if is_list or len(set(_found(_LABELLED, ending))) > 1:
            return frozenset()
        return self._by_mention(sentences[-1])

    def by_value(self, value: str) -> frozenset[str] | None:
        """The choices that equal a value. A bare 3 equals both 3 hours and 3 minutes."""
        if not re.search(r"\d|\\[a-z]|[-+/^]", value):
            return None
        equals = [letter for letter, text in self._choices.items() if equal(value, text)]
        return frozenset(equals) or None

    def _named(self, text: str) -> frozenset[str] | None:
        """The choices that prose calls "(B)" or "option B", and does not turn down."""
        claims = [_claim(part) for part in re.split(r", but\b|;", text)]
        named = {letter for claim in claims for letter in _found(_NAMED, claim)} & self._letters
        if not named or all(_DISMISSAL.search(claim) for claim in claims):
            return None
        offers_others = any(self._hedged(claim) - named for claim in claims)
        is_hedged = offers_others or (HEDGE.search(text) and len(named) > 1)
        return frozenset(() if is_hedged else named)

    def _hedged(self, text: str) -> frozenset[str]:
        """The choices that a text offers after a word such as "or"."""
        hedge = HEDGE.search(text := _claim(text))
        offered = re.split(r"(?<![A-Z])\. ", text[hedge.end() :])[0] if hedge else ""
        by_letter = frozenset(_LETTER.findall(offered)) & self._letters
        return by_letter | (self._by_text(offered) or set())

    def _by_text(self, text: str) -> frozenset[str] | None:
        key = _key(text)
        return frozenset(letter for letter, own in self._keys.items() if key and own == key) or None

    def _by_mention(self, sentence: str) -> frozenset[str] | None:
        """The choices whose words a sentence holds. Numbers are left to `by_value`."""
        sentence = _key(sentence)
        found = set()
        for letter, key in sorted(self._keys.items(), key=lambda item: -len(item[1])):
            if re.search(r"[^\W\d_]{3}", key) and not re.match(r"\W*\d", key):
                sentence, count = re.subn(rf"(?<![\w-]){re.escape(key)}(?![\w-])", letter, sentence)
                found |= {letter} if count else set()
        if not found:
            return None
        claimed = re.findall("[A-Z]", _claim(sentence))
        return frozenset(() if _DISMISSAL.search(sentence) else claimed)


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split()).replace("( ", "(").replace(" )", ")")


def _lines(text: str) -> list[str]:
    return [line.removeprefix("- ") for line in map(_plain, text.splitlines()) if line]


def _capitalized(wording: str) -> str:
    """Put a phrase's leading "b)" or lone "b" in upper case."""
    return _LOWER_CASE.sub(lambda lead: lead[1] + lead[2].upper(), wording)


def _key(text: str) -> str:
    """Normalize a choice's text, dropping the markup, case and punctuation that quotes change."""
    return _plain(text).casefold().replace("\u2019", "'").strip(" .,")


def _claim(text: str) -> str:
    """Strip a phrase of its reasons and denials, which name the other choices."""
    if negation := NEGATION.search(text):
        text = text[: negation.start()]
        # "B is not right" denies what stands before the "not", and "B, not C" does not.
        if re.search(r"\b(?:is|are|does|do) ?$", text):
            text = text[: max(map(text.rfind, ".,;")) + 1]
    return re.split(r"\b(?:because|since|whereas|while)\b", text)[0]


def _found(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    return ("".join(groups) for groups in pattern.findall(text))
