"""What each context of a local decoder consists of. A fork shares segments, and copies no keys."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from forkwise.data.layout import Segment
from forkwise.engine.cache import Cache


@dataclass(eq=False, slots=True)
class Held(Segment):
    """A segment keeps its tokens, so that its keys can be dropped and computed again."""

    slots: array[int]  # of the tokens that have been read
    tokens: list[int] = field(default_factory=list)
    holders: int = 1

    def drop(self, cache: Cache) -> None:
        cache.release(self.slots.tolist())
        del self.slots[:]


class Context:
    def __init__(self, segments: Iterable[Held] = ()) -> None:
        self.segments: tuple[Held, ...] = ()  # each comes after those that it sees
        self.episode: int | None = None  # of its latest request
        self._own: Held | None = None  # the last segment, while no other context has it
        self._hold(segments)

    def extend(self, tokens: Iterable[int]) -> None:
        if self._own is None:
            end = max((s.position + len(s.tokens) for s in self.segments), default=0)
            self._own = Held(end, self.segments, array("q"))
            self.segments += (self._own,)
        self._own.tokens += tokens

    def fork(self, keep: int | None) -> Context:
        self._own = None
        if keep is None:
            return Context(self.segments)
        kept = [segment for segment in self.segments if segment.position < keep]
        assert sum(len(segment.tokens) for segment in kept) == keep
        return Context(kept)

    def absorb(self, child: Context) -> None:
        self._own = child._own = None
        known = set(self.segments)
        self._hold(segment for segment in child.segments if segment not in known)

    def close(self, cache: Cache) -> None:
        for segment in self.segments:
            segment.holders -= 1
            if not segment.holders:
                segment.drop(cache)

    def _hold(self, segments: Iterable[Held]) -> None:
        new = tuple(segments)
        for segment in new:
            segment.holders += 1
        self.segments += new
