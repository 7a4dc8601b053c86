"""A decoder on an engine that takes whole requests, as vLLM does: one for each stretch of a thread.

Such an engine finishes requests in any order. So that races are still decided in tokens, each
episode keeps a clock of its own, and moves it only when all of its requests have come back.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from forkwise.data.trace import Ids, Span
from forkwise.engine.decoder import Request


class Backend(Protocol):
    def start(self, key: int, context: Ids, request: Request) -> None: ...

    def finished(self) -> Iterable[tuple[int, Span]]:
        """Make progress on the requests that were started. Returns those that ended, once."""


@dataclass
class _Job:
    request: Request
    start: int  # on its episode's clock
    span: Span | None = None


class RemoteDecoder:
    def __init__(self, backend: Backend, context_length: int) -> None:
        self.context_length = context_length
        self._backend = backend
        self._contexts: dict[int, Ids] = {}
        self._jobs: dict[int, _Job] = {}
        self._unsent: dict[int, _Job] = {}
        self._clocks: dict[int, int] = {}  # by episode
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
        job = _Job(request, self._clocks.setdefault(request.episode, 0))
        self._jobs[context] = self._unsent[context] = job

    def close(self, context: int) -> Span:
        del self._contexts[context]
        self._unsent.pop(context, None)
        job = self._jobs.pop(context, None)
        if job is None or job.span is None:
            return Span((), sampled=True)
        so_far = self._clocks[job.request.episode] - job.start
        return Span(job.span.ids[:so_far], sampled=True, logprobs=job.span.logprobs[:so_far])

    def advance(self) -> list[tuple[int, Span]]:
        for context, job in self._unsent.items():
            self._backend.start(context, self._contexts[context], job.request)
        self._unsent.clear()
        while not (ended := self._next_to_end()):
            while not (finished := list(self._backend.finished())):
                pass
            for context, span in finished:
                self._jobs[context].span = span
        for context, span in ended:
            del self._jobs[context]
            self._contexts[context] += span.ids
        return ended

    def _next_to_end(self) -> list[tuple[int, Span]]:
        waiting = {job.request.episode for job in self._jobs.values() if job.span is None}
        ends = [
            (job.start + len(job.span.ids), job.request.episode, context, job.span)
            for context, job in self._jobs.items()
            if job.span is not None and job.request.episode not in waiting
        ]
        self._clocks |= {episode: end for end, episode, *_ in sorted(ends, reverse=True)}
        return [(c, span) for end, episode, c, span in ends if end == self._clocks[episode]]
