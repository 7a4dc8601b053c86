"""The prompts that a scheduler keeps open, so that later episodes start from their KV entries."""

from forkwise.data.prefixes import distinct_tokens
from forkwise.data.trace import Ids
from forkwise.engine.decoder import Decoder

# Of the prompts that no episode is known to need. The latest is kept whatever its length.
_MAX_RECENT, _MAX_RECENT_TOKENS = 64, 16384


class OpenPrompts:
    """Holds a decoder context for each prompt that is needed again, and for the latest others."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._needed: dict[Ids, int] = {}
        self._recent: dict[Ids, int] = {}  # the oldest first

    def fork(self, prompt: Ids, *, needed_again: bool) -> int:
        """Create a context that holds the prompt."""
        context = self._needed.pop(prompt, self._recent.pop(prompt, None))
        if context is None:
            context = self._decoder.open(prompt)
        recent = self._recent
        (self._needed if needed_again else recent)[prompt] = context
        while len(recent) > _MAX_RECENT or (
            len(recent) > 1 and distinct_tokens(recent) > _MAX_RECENT_TOKENS
        ):
            self._decoder.close(recent.pop(next(iter(recent))))
        return self._decoder.fork(context)

    def close(self) -> None:
        for contexts in (self._needed, self._recent):
            while contexts:
                self._decoder.close(contexts.popitem()[1])
