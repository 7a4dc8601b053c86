"""Which episodes a step serves when the cache cannot hold them all.

Earlier episodes go first. A later one waits, and gives up its keys if an earlier one needs the
room; they are computed again when its turn comes, so waiting changes no probability.
"""

from collections.abc import Collection, Mapping, Sequence

from forkwise.engine.cache import Cache
from forkwise.engine.contexts import Context, Held
from forkwise.engine.tiles import Run

# An episode is let in only if every thread can then go on for this many steps. With none,
# the last one in would be put out and read again all the time.
_HEADROOM = 64


class Admission:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._served: set[int] = set()  # in the step before

    def admit(
        self, asking: Mapping[int, Sequence[Context]], contexts: Collection[Context]
    ) -> tuple[set[int], dict[Held, Run]]:
        """Of the contexts with a request, by episode: those served, and the tokens due to be read.

        These have been given slots. They come in an order in which they can be read.
        """
        cache, before, threads = self._cache, self._served, 0
        self._served = set()
        due: dict[Held, Run] = {}
        for episode in sorted(asking):
            seen = (segment for context in asking[episode] for segment in context.segments)
            unread = {s: n for s in seen if (n := len(s.tokens) - len(s.slots))}
            needed = sum(unread.values())
            threads += len(asking[episode])
            if self._served and episode not in before:
                if needed + threads * _HEADROOM > cache.room():
                    break
            elif needed > cache.room() and not self._evict(needed, episode, contexts):
                if self._served:
                    break
                cache.capacity += max(needed, cache.capacity // 4)  # alone, so nothing can wait
            self._served.add(episode)
            for segment, count in unread.items():
                due[segment] = Run(segment, len(segment.slots), len(segment.tokens))
                segment.slots.extend([cache.take() for _ in range(count)])
        return self._served, due

    def _evict(self, needed: int, episode: int, contexts: Collection[Context]) -> bool:
        """Take keys from the latest episodes until there is room. Returns whether there is."""
        ranks = {c: float("inf") if c.episode is None else c.episode for c in contexts}
        kept = {segment for c in contexts if ranks[c] <= episode for segment in c.segments}
        for context in sorted(ranks, key=ranks.__getitem__)[::-1]:
            for segment in reversed(context.segments):
                if segment not in kept and needed > self._cache.room():
                    segment.drop(self._cache)
        return needed <= self._cache.room()
