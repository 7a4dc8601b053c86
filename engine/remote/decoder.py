"""A decoder on an engine that takes whole requests, as vLLM does: one for each stretch of a thread.

Such an engine works on requests in any order. So that races are still decided in tokens, each
episode keeps a clock of its own, and moves it only as far as all of its requests have come.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple, Protocol

from forkwise.data.trace import Ids, Span
from forkwise.engine.decoder import Request, RequestError

LOWEST_BIAS = -100  # the lowest logit bias that such engines accept
MAX_BANNED = 1024  # vLLM takes a logit bias for no more tokens in one request


class StreamUpdate(NamedTuple):
    key: int
    span: Span  # the tokens since the last update
    done: bool


class Backend(Protocol):
    """An engine that runs whole requests, each named by a key. It masks only `Request.banned`."""

    def start(self, key: int, context: Ids, request: Request) -> None: ...

    def cancel(self, key: int) -> None: ...

    def poll(self) -> Iterable[StreamUpdate]:
        """Make progress on the requests that were started."""


@dataclass
class _RemoteRequest:
    request: Request
    start: int  # on its episode's clock
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: bool = False
    rejected: Ids = ()  # the tokens that were drawn for its next position, and may not be sampled

    def extend(self, span: Span, count: int) -> None:
        self.ids += span.ids[:count]
        self.logprobs += span.logprobs[:count]
        if count:
            self.rejected = ()

    def end_time(self) -> int:
        return self.start + len(self.ids)

    def span(self, until: int) -> Span:
        count = max(until - self.start, 0)
        return Span(tuple(self.ids[:count]), sampled=True, logprobs=tuple(self.logprobs[:count]))


@dataclass
class _Timeline:
    clock: int = 0
    requests: dict[int, _RemoteRequest] = field(default_factory=dict)


class RemoteDecoder:
    """Bans as many of `never_sampled` as a request can take, and draws again for any other."""

    def __init__(
        self,
        backend: Backend,
        context_length: int,
        never_sampled: Sequence[int] = (),
        temperature: float = 0.0,
    ) -> None:
        self.context_length = context_length
        self._backend, self._temperature = backend, temperature
        self._banned, self._never = tuple(never_sampled[:MAX_BANNED]), frozenset(never_sampled)
        self._contexts: dict[int, Ids] = {}
        self._timelines: dict[int, _Timeline] = {}  # by episode
        self._episodes: dict[int, int] = {}  # by context, while it has a request
        self._unsent: dict[int, _RemoteRequest] = {}
        self._changed: set[int] = set()  # episodes whose clock may be able to move
        self._numbers = count()

    def open(self, prefix: Ids) -> int:
        number = next(self._numbers)
        self._contexts[number] = prefix
        return number

    def fork(self, context: int, keep: int | None = None) -> int:
        return self.open(self._contexts[context][:keep])

    def absorb(self, context: int, child: int) -> None:
        raise NotImplementedError("a request is a plain sequence, so it cannot take a cache join")

    def submit(self, context: int, request: Request) -> None:
        self._contexts[context] += request.inserted
        timeline = self._timelines.setdefault(request.episode, _Timeline())
        timeline.requests[context] = self._unsent[context] = _RemoteRequest(request, timeline.clock)
        self._episodes[context] = request.episode

    def peek(self, context: int) -> Span:
        """Return the tokens so far that no race can still cut, without the one that ends them."""
        if context not in self._episodes:
            return Span((), sampled=True)
        requests = self._timelines[self._episodes[context]].requests
        return requests[context].span(min(r.end_time() - r.done for r in requests.values()))

    def close(self, context: int) -> Span:
        del self._contexts[context]
        if context not in self._episodes:
            return Span((), sampled=True)
        clock = self._timelines[self._episodes[context]].clock
        pending = self._remove(context)
        if self._unsent.pop(context, None) is None and not pending.done:
            self._backend.cancel(context)
        return pending.span(clock)

    def advance(self) -> list[tuple[int, Span]]:
        for context, pending in self._unsent.items():
            self._send(context, pending)
        self._unsent.clear()
        if ended := self._move_clocks():
            return ended
        for context, span, done in self._backend.poll():
            self._changed.add(episode := self._episodes[context])
            pending = self._timelines[episode].requests[context]
            if not self._never.isdisjoint(span.ids):
                self._reject(context, pending, span)
            else:
                pending.extend(span, len(span.ids))
                pending.done = done
        return self._move_clocks()

    def _send(self, context: int, pending: _RemoteRequest) -> None:
        """Ask for what is left of a request."""
        request, sampled, rejected = pending.request, len(pending.ids), pending.rejected
        rest = replace(
            request,
            max_tokens=request.max_tokens - sampled,
            banned=(*request.banned, *rejected, *self._banned)[:MAX_BANNED],
            seed=hash((request.seed, sampled, rejected)) if rejected else request.seed,
            temperature=self._temperature if request.temperature is None else request.temperature,
        )
        self._backend.start(context, (*self._contexts[context], *pending.ids), rest)

    def _reject(self, context: int, pending: _RemoteRequest, span: Span) -> None:
        """Draw again from the first token that may not be sampled, which amounts to masking it."""
        self._backend.cancel(context)
        self._unsent[context] = pending
        pending.extend(span, at := [token in self._never for token in span.ids].index(True))
        pending.rejected += (span.ids[at],)
        if len(pending.rejected) > MAX_BANNED // 2:
            fault = "the model keeps choosing rows of its LM head that have no token"
            raise RequestError(fault, pending.request.episode)

    def _move_clocks(self) -> list[tuple[int, Span]]:
        ended = []
        changed, self._changed = sorted(self._changed & self._timelines.keys()), set()
        for timeline in [self._timelines[episode] for episode in changed]:
            now = min(pending.end_time() for pending in timeline.requests.values())
            for context, pending in list(timeline.requests.items()):
                if pending.done and pending.end_time() == now:
                    timeline.clock = now
                    self._contexts[context] += tuple(self._remove(context).ids)
                    ended.append((context, pending.span(now)))
        return ended

    def _remove(self, context: int) -> _RemoteRequest:
        """Remove a context's request, and with the episode's last request its timeline."""
        self._changed.add(episode := self._episodes.pop(context))
        pending = self._timelines[episode].requests.pop(context)
        if not self._timelines[episode].requests:
            del self._timelines[episode]
        return pending
