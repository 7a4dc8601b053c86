"""Detecting empty and duplicate threads, which a policy may drift toward unnoticed."""

from forkwise.data.trace import End, Fork, Ids, Thread, sampled_spans
from forkwise.data.vocabulary import Vocabulary


def has_empty_thread(fork: Fork, vocabulary: Vocabulary) -> bool:
    """Whether a child ended with nothing but tags and white space."""
    texts = ([t for t in _sampled(child) if t not in vocabulary.tags] for child in _ended(fork))
    return any(not vocabulary.decode(text).strip() for text in texts)


def has_duplicate_threads(fork: Fork) -> bool:
    """Whether two children of a fork sampled exactly the same tokens."""
    texts = [_sampled(child) for child in _ended(fork)]
    return len(set(texts)) < len(texts)


def _ended(fork: Fork) -> list[Thread]:
    """The children that ended by themselves. One that was stopped is short for another reason."""
    return [child for child in fork.children if child.end in (End.RETURNED, End.GAVE_UP)]


def _sampled(thread: Thread) -> Ids:
    return tuple(token for span in sampled_spans(thread) for token in span.ids)
