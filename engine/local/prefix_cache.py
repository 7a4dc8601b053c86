"""Starting a prompt from the KV entries of an earlier one that begins with the same tokens."""

from collections.abc import Iterable

from forkwise.data.prefixes import MIN_SHARED, common_length
from forkwise.data.trace import Ids
from forkwise.engine.local.kv_cache import CachedSegment, Context


class PrefixCache:
    """The prompts of the contexts that are open. It holds nothing once they are closed."""

    def __init__(self) -> None:
        self._prompts: dict[Context, Ids] = {}

    def open(self, prompt: Ids, contexts: Iterable[Context]) -> Context:
        """Create a context that holds `prompt`. All open `contexts` learn of a split segment."""
        context, shared = Context(), 0
        if source := self._closest(prompt):
            length = common_length(self._prompts[source], prompt)
            for segment in source.segments:
                if (inside := length - shared) < len(segment.tokens):
                    if inside >= MIN_SHARED:
                        _split(segment, inside, contexts)
                        shared = length
                    break
                shared += len(segment.tokens)
            context = source.fork(shared)
        if shared < len(prompt):
            context.extend(prompt[shared:])
        self._prompts[context] = prompt
        return context

    def close(self, context: Context) -> None:
        self._prompts.pop(context, None)

    def _closest(self, prompt: Ids) -> Context | None:
        """Find the context that shares the most. In sorted order, it is one of two neighbours."""
        key = self._prompts.__getitem__
        below = max((c for c in self._prompts if key(c) <= prompt), key=key, default=None)
        above = min((c for c in self._prompts if key(c) > prompt), key=key, default=None)
        neighbours = filter(None, (below, above))
        return max(neighbours, key=lambda c: common_length(key(c), prompt), default=None)


def _split(tail: CachedSegment, length: int, contexts: Iterable[Context]) -> None:
    """Move a segment's first `length` tokens to a new one, which all that saw them now see."""
    head = CachedSegment(
        tail.position, tail.sees, tail.slots[:length], tail.tokens[:length], tail.references
    )
    if (listed := tail.device_slots) is not None:
        head.device_slots, tail.device_slots = listed[:length].clone(), listed[length:].clone()
    del tail.slots[:length], tail.tokens[:length]
    tail.position, tail.sees = tail.position + length, (*tail.sees, head)
    holders = [context for context in contexts if tail in context.segments]
    for context in holders:
        at = context.segments.index(tail)
        context.segments = (*context.segments[:at], head, *context.segments[at:])
    for later in {segment for context in holders for segment in context.segments}:
        if tail in later.sees:
            at = later.sees.index(tail)
            later.sees = (*later.sees[:at], head, *later.sees[at:])
