"""Checking that a teacher's rewrite marks threads in a piece, and changes little else."""

import re
from collections import Counter
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.data.trace import Fork, Tag, Thread, depth, forks, widths
from forkwise.data.vocabulary import Stretches, Vocabulary
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher.pieces import THINK_TAG, Piece
from forkwise.tasks.synthesis.teacher.prompts import NO_THREADS, marker_code
from forkwise.tasks.synthesis.teacher.replies import Fault, TeacherReply

_WORD = re.compile(r"[A-Za-z]+|\d+|\S")  # some scripts put no space between words
_FENCE = re.compile(r"^(`{3,}+)[^\n]*\n(.*)\1", re.DOTALL | re.MULTILINE)
# Models lay a block out on lines, and close its tasks as in XML. The grammar allows neither.
_LAYOUT = re.compile(r"(?<!\s)\s*+(?:</task>\s*+)?(?=<task>|</spawn>|<return>|</thread>)")


def verify(
    problem: Problem, piece: Piece, reply: TeacherReply, rules: Threads, max_change: float
) -> str | Fault:
    """Return the text that takes a piece's place, or what is wrong. The answer is not judged."""
    if fault := reply.fault():
        return fault
    if not (text := _unwrap(reply.text, piece, marker_code(problem, piece))):
        return Fault.MALFORMED
    if text.strip("`*.\"'") == NO_THREADS:
        return piece.text
    try:
        text.encode()  # JSON can carry half of a character, which no tokenizer takes
        root = parse(text, vocabulary := Stretches())
    except (UserError, UnicodeEncodeError):
        return Fault.MALFORMED
    if any(fork.race for fork in forks(root)):  # which would hide all threads but one
        return Fault.MALFORMED
    if len(THINK_TAG.findall(text)) > len(THINK_TAG.findall(piece.text)):
        return Fault.MALFORMED
    if max(widths(root), default=0) > rules.max_width or depth(root) > rules.max_depth:
        return Fault.PAST_LIMITS
    if not all(_is_useful(fork, vocabulary, rules) for fork in forks(root)):
        return Fault.USELESS_THREAD
    if edit_share(piece.text, text) > max_change:
        return Fault.TOO_FAR
    return text if forks(root) else piece.text


def edit_share(original: str, rewritten: str) -> float:
    """The edit distance between the work of two traces, in words, as a share of the longer."""
    vocabulary = Stretches()
    before, after = (_work(parse(text, vocabulary), vocabulary) for text in (original, rewritten))
    return Levenshtein.normalized_distance(before, after)


def _unwrap(reply: str, piece: Piece, code: str) -> str:
    """Strip the teacher's thinking, code fence and echoes, but keep what the piece itself has."""
    # Some chat templates open the thinking in the prompt, so only its end is sure to be here.
    own = piece.text.count("</think>")
    if reply.count("</think>") > own:
        reply = "</think>".join(reply.rsplit("</think>", own + 1)[1:])
    reply = re.sub(rf"(?s)\[(question|text \w+) {code}\].*?\[end of \1 {code}\]", "", reply)
    if reply.count("```") > piece.text.count("```") and (fenced := _FENCE.search(reply.strip())):
        reply = fenced[2]
    reply = re.sub(rf"\[(?:end of )?solution {code}\]", "", reply).strip()
    before, after = piece.surroundings()
    reply = reply if piece.text.startswith(before) else reply.removeprefix(before)
    reply = reply if piece.text.endswith(after) else reply.removesuffix(after)
    return _LAYOUT.sub("", reply).strip()


def _is_useful(fork: Fork, vocabulary: Vocabulary, rules: Threads) -> bool:
    must_return = rules.join == "results"
    threads = [_split(child, vocabulary) for child in fork.children]
    return len(threads) > 1 and all(body and (end or not must_return) for body, end in threads)


def _work(thread: Thread, vocabulary: Vocabulary) -> list[str]:
    """The words of a thread's work. A result adds only new words, so repeating a value is free."""
    body, result = _split(thread, vocabulary)
    return [*body, *(Counter(result) - Counter(body)).elements()]


def _split(thread: Thread, vocabulary: Vocabulary) -> tuple[list[str], list[str]]:
    """The words of a thread's body, its children's too, and of its result. Tasks are in neither."""
    body: list[str] = []
    result: list[str] = []
    for part in thread.parts:
        if isinstance(part, Fork):
            body += [word for child in part.children for word in _work(child, vocabulary)]
        elif part.sampled:
            # The tasks of a block, like a result, run from a span's first tag to its end.
            ids = [token for token in part.ids if token not in vocabulary.ends]
            cut = next((i for i, token in enumerate(ids) if token in vocabulary.tags), len(ids))
            body += _words(ids[:cut], vocabulary)
            if vocabulary.ids[Tag.RETURN] in ids:
                result = _words([t for t in ids[cut:] if t not in vocabulary.tags], vocabulary)
    return body, result


def _words(ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    return _WORD.findall(vocabulary.decode(ids))
