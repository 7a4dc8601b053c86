"""Recognising a held-out problem among other problems, however its copy was worded.

Case and white space never count. Two conversations that are otherwise the same are copies. So
are two of which one has the other's question inside it, as when an instruction is wrapped round
it, provided that their answers agree: "What is 2+3" is also inside "What is 2+3+4".
"""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product, starmap, takewhile

from forkwise.data.problems import Problem, Turn
from forkwise.rewards import is_correct

_TOKEN = re.compile(r"\w+|\S")
_WORD = re.compile(r"\w+|[-+*/^=]")  # other marks differ between copies, as $x$ and \(x\) do
_SENTENCE_END = re.compile(r"[?!:。\n]|\.(?!\d)")
_INSTRUCTION_SHARE = 0.1  # a sentence in this share of a file's questions is part of none
_FEWEST_WORDS = 5  # shared words that prove a copy, where one side has no gold
_LONG = 30  # two different problems hardly ever share this many words

_Words = tuple[str, ...]
_Trigram = tuple[str, str, str]


@dataclass(frozen=True)
class _Entry:
    problem: Problem
    sentences: Sequence[_Words]  # of its question
    core: _Words  # the question without the instructions that its file puts round every question
    words: _Words  # of all its turns


class HeldOutIndex:
    """Held-out problems, indexed so that a large training file is searched in one pass."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._entries = list(_entries(list(dict.fromkeys(problems))))
        self._conversations = {_exact(entry.problem.turns()) for entry in self._entries}
        self._openings = {
            _exact([("user", entry.problem.question)])
            for entry in self._entries
            if len(_user_turns(entry.problem)) == 1
        }
        self._by_trigram: dict[_Trigram, list[_Entry]] = defaultdict(list)
        for entry in self._entries:
            for trigram in set(_trigrams(entry.words)):
                self._by_trigram[trigram].append(entry)
        # A text that contains a core contains its rarest trigram, and few other texts do.
        self._by_anchor: dict[_Trigram, list[_Entry]] = defaultdict(list)
        self._by_core: dict[_Words, list[_Entry]] = defaultdict(list)
        for entry in self._entries:
            self._by_core[entry.core].append(entry)
            if anchor := self._rarest(entry.core):
                self._by_anchor[anchor].append(entry)

    def partition(self, problems: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
        """Split problems into those that are not held out, and the copies of held-out ones."""
        if not self._entries:
            return list(problems), []
        kept, copies = list[Problem](), list[Problem]()
        for entry in _entries(problems):
            is_copy = self._repeats(entry.problem) or self._rewords(entry)
            (copies if is_copy else kept).append(entry.problem)
        return kept, copies

    def _repeats(self, problem: Problem) -> bool:
        """Whether a problem asks a held-out question verbatim, in any turn, whatever its gold."""
        turns = _exact(problem.turns())
        if not problem.history:
            return turns in self._openings
        asked = [at for at, (role, _) in enumerate(turns) if role == "user"]
        # A last turn that follows others may lean on them, as "And then?" does.
        return any(turns[: at + 1] in self._conversations for at in asked) or any(
            (turns[at],) in self._conversations for at in asked[:-1] or asked
        )

    def _rewords(self, entry: _Entry) -> bool:
        """Whether an entry's question contains a held-out question, or is contained in one."""
        pairs = [(other, entry) for other in self._by_core.get(entry.core, ())]
        for anchor in self._by_anchor.keys() & _trigrams(entry.words):
            pairs += [(other, entry) for other in self._by_anchor[anchor]]
        known = all(trigram in self._by_trigram for trigram in _trigrams(entry.core))
        if known and (rarest := self._rarest(entry.core)):
            pairs += [(entry, other) for other in self._by_trigram[rarest]]
        return any(_is_inside(inner, outer) and _agree(inner, outer) for inner, outer in pairs)

    def _rarest(self, words: _Words) -> _Trigram | None:
        return min(_trigrams(words), key=lambda t: len(self._by_trigram[t]), default=None)


def _entries(problems: Sequence[Problem]) -> Iterator[_Entry]:
    """Index the problems of one file. Text that repeats across them counts as an instruction."""
    histories = defaultdict(set)
    for problem in problems:
        histories[_user_turns(problem)].add(problem.history)

    def asked(problem: Problem) -> tuple[str, ...]:
        """The texts that hold a problem: its user turns, or all turns if rows share those."""
        said = _user_turns(problem)
        texts = said if len(histories[said]) == 1 else [text for _, text in problem.turns()]
        return (*texts[:-1], _stem(problem))

    questions = {texts: _sentences(texts) for texts in map(asked, problems)}
    wrapper = _Wrapper([*questions.values()])
    for problem in problems:
        sentences = questions[asked(problem)]
        words = _joined(sentences)
        if problem.history or problem.choices:
            # The user's turns come twice: side by side, and among the others.
            texts = [*_user_turns(problem), *(text for _, text in problem.turns())]
            words = _joined(_sentences(texts))
        yield _Entry(problem, sentences, wrapper.strip(sentences), words)


def _stem(problem: Problem) -> str:
    """The question without its choices, which copies reorder and introduce in their own ways."""
    if not problem.choices:
        return problem.question
    first = r"\s+".join(map(re.escape, problem.choices[0].split()))
    stem = re.split(rf"\(?\bA[).:]\s*{first}", problem.question, maxsplit=1)[0]
    return stem if stem.strip() else problem.question


class _Wrapper:
    """The instructions round a file's questions: sentences that many have, or words that all do."""

    def __init__(self, questions: Sequence[Sequence[_Words]]) -> None:
        counts = Counter(sentence for sentences in questions for sentence in set(sentences))
        least = max(2, _INSTRUCTION_SHARE * len(questions))
        self._instructions = {sentence for sentence, count in counts.items() if count >= least}
        texts = [*map(_joined, questions)]
        self._opening = _shared_start(texts)
        self._closing = _shared_start([words[::-1] for words in texts])

    def strip(self, sentences: Sequence[_Words]) -> _Words:
        words = _joined(sentences)
        lead, tail = (
            sum(map(len, takewhile(self._instructions.__contains__, each)))
            for each in (sentences, reversed(sentences))
        )
        # Shared words may be the question's own, as "What is" are, so enough must be left.
        starts, ends = (max(lead, self._opening), lead), (max(tail, self._closing), tail)
        for start, end in product(starts, ends):
            if len(words) - start - end >= _FEWEST_WORDS:
                return words[start : len(words) - end]
        return words[lead : len(words) - tail] or words


def _is_inside(inner: _Entry, outer: _Entry) -> bool:
    """Whether one question is the other with an instruction round it.

    A short one that runs on into more numbers is only the start of a longer problem.
    """
    if not _contains(outer.words, inner.core):
        return False
    outer_numbers = sum(map(str.isdigit, outer.core))
    inner_numbers = sum(map(str.isdigit, _joined(inner.sentences)))
    shared = _joined(sentence for sentence in inner.sentences if sentence in outer.sentences)
    stands_apart = _contains(shared, inner.core)
    return outer_numbers <= inner_numbers or len(inner.core) >= _LONG or stands_apart


def _agree(inner: _Entry, outer: _Entry) -> bool:
    if not (inner.problem.answer and outer.problem.answer):
        return len(inner.core) >= _FEWEST_WORDS
    ours, theirs = _golds(inner.problem, outer.problem), _golds(outer.problem, inner.problem)
    return any(starmap(_same_value, product(ours, theirs)))


def _shared_start(texts: Sequence[_Words]) -> int:
    """The number of leading words that all the texts have in common."""
    columns = zip(*texts, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


@lru_cache(maxsize=4096)
def _same_value(first: str, second: str) -> bool:
    return _tokens(first) == _tokens(second) or is_correct(f"\\boxed{{{first}}}", second)


def _golds(problem: Problem, other: Problem) -> list[str]:
    """The gold, or the text of its choice. The letter counts where `other` lists that text too."""
    choices = {chr(ord("A") + at): text for at, text in enumerate(problem.choices)}
    if (text := choices.get(problem.answer)) is None:
        return [problem.answer]
    is_listed = not other.choices and _tokens(text) in _tokens(other.question)
    return [text, problem.answer] if is_listed else [text]


def _user_turns(problem: Problem) -> tuple[str, ...]:
    return tuple(text for role, text in problem.turns() if role == "user")


def _exact(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    return tuple((role, _tokens(text)) for role, text in turns)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _tokens(text: str) -> str:
    return " ".join(_TOKEN.findall(_folded(text)))


def _sentences(texts: Iterable[str]) -> list[_Words]:
    parts = (part for text in texts for part in _SENTENCE_END.split(_folded(text)))
    return [tuple(map(sys.intern, _WORD.findall(part))) for part in parts]


def _joined(sentences: Iterable[_Words]) -> _Words:
    return tuple(chain.from_iterable(sentences))


def _trigrams(words: _Words) -> Iterator[_Trigram]:
    return zip(words, words[1:], words[2:], strict=False)


def _contains(whole: _Words, part: _Words) -> bool:
    return bool(part) and f" {' '.join(part)} " in f" {' '.join(whole)} "
