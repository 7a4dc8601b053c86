"""The KV cache: one pool of slots, the contexts that share it, and admission and eviction."""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from forkwise.data.packing import Segment
from forkwise.engine.decoder import CacheFull
from forkwise.models.attention.tiles import TokenRange, power_of_two

# An episode is admitted only if every thread can then go on for this many steps. With no headroom,
# the last one admitted would be evicted and prefilled again all the time.
_HEADROOM = 64


class KVCache:
    """A pool of KV slots. It allocates `initial_slots` (by default all), and doubles as needed."""

    def __init__(self, capacity: int, initial_slots: int | None = None) -> None:
        self._usual_capacity = capacity
        self._initial = initial_slots or capacity
        self._layers: list[Tensor] = []  # each [allocated, H, D of keys + D of values]
        self.reset()

    def reset(self) -> None:
        """Go back to the first size. No slot may be in use."""
        self.capacity = self._usual_capacity  # an episode that overflows it alone raises it
        self.limit: int | None = None  # on the capacity, once the device's memory is known
        self.peak = 0  # the most slots in use at once; no later slot has been touched
        self._free: list[int] = []

    def set_limit(self, slots: int) -> None:
        self.limit, self.capacity = slots, min(self.capacity, slots)

    def grow(self, needed: int) -> bool:
        """Raise the capacity until `needed` slots are free. Return whether the limit allows it."""
        limit = sys.maxsize if self.limit is None else self.limit
        if self.capacity - self.room() + needed > limit:
            return False
        self.capacity = min(self.capacity + max(needed, self.capacity // 4), limit)
        return True

    def room(self) -> int:
        return self.capacity - self.peak + len(self._free)

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        assert self.peak < self.capacity
        self.peak += 1
        return self.peak - 1

    def release(self, slots: list[int]) -> None:
        self._free += slots

    def allocated(self) -> int:
        """Count the slots that the next forward pass allocates. If it grows, the cache moves."""
        enough = self._initial if self.peak <= self._initial else power_of_two(self.peak, 1)
        return min(self.capacity, enough)

    def writer(self, slots: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function by which each layer of one forward pass in turn fills `slots`."""
        layer_indices = count()
        return lambda new: self._layer(next(layer_indices), new).index_copy_(0, slots, new)

    def float32_layers(self, count: int, heads: int, width: int) -> list[Tensor]:
        """Return the tensors of all layers on a CPU, for a forward pass that fills them itself."""
        if not self._layers:  # stored head by head, so that attention reads memory in order
            shape = heads, self.allocated(), width
            by_head = (torch.empty(shape, dtype=torch.float32) for _ in range(count))
            self._layers = [layer.transpose(0, 1) for layer in by_head]
        return [self._layer(index, layer) for index, layer in enumerate(self._layers)]

    def _layer(self, index: int, like: Tensor) -> Tensor:
        rows = self.allocated()
        if index == len(self._layers):
            # Left unwritten, so that on a CPU a slot takes memory only once it is used.
            self._layers.append(like.new_empty(rows, *like.shape[1:]))
        elif more := rows - (layer := self._layers[index]).shape[0]:
            self._layers[index] = torch.cat([layer, like.new_empty(more, *like.shape[1:])])
        return self._layers[index]


@dataclass(eq=False, slots=True)
class CachedSegment(Segment):
    """A segment that keeps its tokens, so that its KV entries can be evicted and recomputed."""

    slots: array[int]  # of the tokens that have been read
    tokens: list[int] = field(default_factory=list)
    references: int = 1
    device_slots: Tensor | None = None  # a copy of `slots`, for paged attention

    def drop(self, cache: KVCache) -> None:
        cache.release(self.slots.tolist())
        del self.slots[:]


class Context:
    """The segments that one thread attends to. Forks share them, by reference counting."""

    def __init__(self, segments: Iterable[CachedSegment] = ()) -> None:
        self.segments: tuple[CachedSegment, ...] = ()  # each comes after those that it sees
        self.episode: int | None = None  # of its latest request
        self._own: CachedSegment | None = None  # the last segment, while no other context has it
        self._attach(segments)

    def extend(self, tokens: Iterable[int]) -> None:
        if self._own is None:
            end = max((s.position + len(s.tokens) for s in self.segments), default=0)
            self._own = CachedSegment(end, self.segments, array("q"))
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
        self._attach(segment for segment in child.segments if segment not in known)

    def close(self, cache: KVCache) -> None:
        for segment in self.segments:
            segment.references -= 1
            if not segment.references:
                segment.drop(cache)

    def _attach(self, segments: Iterable[CachedSegment]) -> None:
        new = tuple(segments)
        for segment in new:
            segment.references += 1
        self.segments += new


class Admission:
    """The policy that decides which episodes get KV cache slots in a step, oldest first."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._served: set[int] = set()  # in the step before

    def admit(
        self, by_episode: Mapping[int, Sequence[Context]], contexts: Collection[Context]
    ) -> tuple[set[int], dict[CachedSegment, TokenRange]]:
        """Choose the episodes to serve, given the contexts of each that have a request.

        Return them with their unread tokens, which now have slots, in an order fit for reading.
        """
        cache, before, threads = self._cache, self._served, 0
        served: set[int] = set()
        to_read: dict[CachedSegment, TokenRange] = {}
        for episode in sorted(by_episode):
            seen = (segment for context in by_episode[episode] for segment in context.segments)
            unread = {s: n for s in seen if (n := len(s.tokens) - len(s.slots))}
            needed = sum(unread.values())
            threads += len(by_episode[episode])
            if served and episode not in before:
                if not self._evict(needed + threads * _HEADROOM, max(by_episode), contexts):
                    break
            elif needed > cache.room() and not self._evict(needed, episode, contexts):
                if served:
                    break
                if not cache.grow(needed):  # it is alone, so nothing can wait
                    raise CacheFull(
                        f"an answer was cut short: the GPU's free memory holds the keys and "
                        f"values of {cache.limit:,} tokens, and it needs more",
                        episode,
                    )
            served.add(episode)
            for segment, tokens in unread.items():
                to_read[segment] = TokenRange(segment, len(segment.slots), len(segment.tokens))
                segment.slots.extend([cache.take() for _ in range(tokens)])
        self._served = served
        return served, to_read

    def _evict(self, needed: int, episode: int, contexts: Collection[Context]) -> bool:
        """Evict what only episodes after `episode` hold, until `needed` slots are free.

        Return whether they are. Prompts that no episode uses go first, then the latest episodes.
        Of each, the end goes before the beginning, which other prompts may share.
        """
        if needed <= self._cache.room():
            return True
        earliest: dict[CachedSegment, float] = {}
        for context in contexts:
            holder = math.inf if context.episode is None else context.episode
            for segment in context.segments:
                earliest[segment] = min(earliest.get(segment, holder), holder)
        later = [segment for segment, holder in earliest.items() if holder > episode]
        for segment in sorted(later, key=lambda s: (earliest[s], s.position), reverse=True):
            if needed > self._cache.room():
                segment.drop(self._cache)
        return needed <= self._cache.room()
