"""The `Decoder` protocol: what the scheduler needs from anything that samples tokens."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from forkwise.data.trace import Ids, Span
from forkwise.errors import UserError


@dataclass(frozen=True, slots=True)
class Request:
    """A request to prefill `inserted`, then sample until a token in `stops` or `max_tokens`."""

    inserted: Ids
    max_tokens: int
    stops: Collection[int]
    banned: Ids = ()  # for this request, beyond the tokens that are never sampled
    episode: int = 0  # when not all can be served, lower numbers go first
    seed: int = 0  # the only source of its randomness
    temperature: float | None = None  # in place of the decoder's own
    top_p: float = 1.0  # the bans apply first, then the temperature, `top_k` and `top_p`
    top_k: int = 0  # 0 keeps every token


class RequestError(UserError):
    """A request could not be served. The decoder can go on with the other episodes."""

    def __init__(self, message: str, episode: int) -> None:
        super().__init__(message)
        self.episode = episode


class CacheFull(RequestError):
    """An episode alone needs more keys and values than the device has memory for."""


class Decoder(Protocol):
    """A sampler that holds contexts. Each is a growing sequence of tokens, named by a number."""

    context_length: int

    def open(self, prefix: Ids) -> int:
        """Create a context that holds `prefix`. It may share a beginning with other open ones."""

    def fork(self, context: int, keep: int | None = None) -> int:
        """Create a context as a copy of an idle one, or of its first `keep` tokens.

        `keep` is a length at which the context, or one that it is a copy of, was forked before.
        """

    def absorb(self, context: int, child: int) -> None:
        """Let an idle context attend to all of an idle child, and go on from the later position."""

    def submit(self, context: int, request: Request) -> None: ...

    def advance(self) -> list[tuple[int, Span]]:
        """Make progress on all requests. Returns those that ended, with what they sampled.

        One call is one step of the scheduler's clock. Races are decided in tokens, whatever else
        is in the batch, as long as a step gives one token to each request of an episode or to none.
        """

    def peek(self, context: int) -> Span:
        """Return what a context's unfinished request, if any, has sampled so far."""

    def close(self, context: int) -> Span:
        """Free a context. Returns what its unfinished request, if any, had sampled."""
