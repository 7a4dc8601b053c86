"""Continuous batching: requests are answered as they come, all in one batch.

One thread owns the model and its tokenizer. Other threads only submit requests and cancel them.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from forkwise.data.problems import Turn
from forkwise.data.response import Response
from forkwise.data.text import render_settled
from forkwise.engine.decoder import RequestError
from forkwise.engine.episode import Episode, Sampling
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import UserError
from forkwise.models.context import context_length

_STREAM_SECONDS = 0.02
_CHARACTERS_PER_TOKEN = 8  # more than in any usual text

_log = logging.getLogger(__name__)

# A request gets its text so far any number of times, then a response, an error or None (cancelled).
Event = str | Response | Exception | None


class QueueFull(Exception):
    """The queue has no room."""


@dataclass(eq=False)
class PendingRequest:
    turns: Sequence[Turn]
    sampling: Sampling
    notify: Callable[[Event], None]
    streams: bool = False
    cancelled: bool = field(default=False, init=False)


class Service:
    def __init__(self, reasoner: Reasoner, at_once: int, queue: int) -> None:
        self._reasoner, self._batch_size, self._capacity = reasoner, at_once, at_once + queue
        self._scheduler = reasoner.scheduler()
        self._changed = threading.Condition()
        self._requests: set[PendingRequest] = set()  # all that have not ended
        self._new: deque[PendingRequest] = deque()
        self._waiting: dict[PendingRequest, Episode] = {}
        self._active: dict[PendingRequest, Episode] = {}
        self._stopping = self._broken = False
        self._next_stream = 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, request: PendingRequest) -> None:
        with self._changed:
            if len(self._requests) >= self._capacity:
                raise QueueFull
            self._requests.add(request)
            self._new.append(request)
            self._changed.notify()

    def load(self) -> dict[str, int]:
        """Count the active and waiting requests, and the threads that are running."""
        active, total, threads = len(self._active), len(self._requests), self._scheduler.threads()
        return {"active": active, "waiting": max(total - active, 0), "threads": threads}

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requests or self._stopping)
            if self._stopping:
                return
            try:
                self._admit()
                self._step()
            except Exception as error:  # such as a full device: later requests may fare better
                _log.error("decoding failed: %r", error)
                with self._changed:
                    failed, self._new = list(self._requests), deque()
                for request in failed:
                    self._end(request, RuntimeError(f"decoding failed: {error}"))
                self._broken = True

    def _admit(self) -> None:
        if self._broken:
            self._scheduler, self._broken = self._reasoner.scheduler(), False
        while self._new:
            request = self._new.popleft()
            try:
                self._waiting[request] = self._episode(request)
            except Exception as error:  # a chat template may raise anything
                self._end(request, UserError(str(error)))
        for request, episode in [*self._active.items(), *self._waiting.items()]:
            if request.cancelled:
                self._scheduler.cancel(episode)
                self._end(request, None)
        for request in list(self._waiting)[: self._batch_size - len(self._active)]:
            self._active[request] = self._waiting.pop(request)
            self._scheduler.start(self._active[request])

    def _episode(self, request: PendingRequest) -> Episode:
        vocabulary, limit = self._reasoner.vocabulary, context_length(self._reasoner.config)
        # Every client waits while a prompt is encoded, so a huge one is refused by its start alone.
        content, enough = "".join(text for _, text in request.turns), _CHARACTERS_PER_TOKEN * limit
        if len(content) > enough and len(vocabulary.encode(content[:enough])) >= limit:
            raise UserError(f"the messages are far too long: the context has {limit} tokens")
        if len(prompt := vocabulary.conversation(request.turns)) >= limit:
            raise UserError(f"the messages take {len(prompt)} tokens, and the context has {limit}")
        return self._scheduler.prepare(prompt, request.sampling)

    def _step(self) -> None:
        try:
            if self._scheduler.threads():
                self._scheduler.advance()
        except RequestError as failure:
            for request, episode in list(self._active.items()):
                if episode.number == failure.episode:
                    self._scheduler.cancel(episode)
                    self._end(request, failure)
        if due := time.monotonic() >= self._next_stream:
            self._next_stream = time.monotonic() + _STREAM_SECONDS
        for request, episode in list(self._active.items()):
            if episode.status:
                self._end(request, self._reasoner.response(request.turns[-1][1], episode))
            elif request.streams and due:
                so_far = self._scheduler.so_far(episode.root)
                request.notify(render_settled(so_far, self._reasoner.vocabulary))

    def _end(self, request: PendingRequest, event: Event) -> None:
        self._active.pop(request, None)
        self._waiting.pop(request, None)
        with self._changed:
            self._requests.remove(request)
        request.notify(event)
