"""Answering requests as they come, all in one batch.

One thread owns the model and its tokenizer. Others only hand in orders and cancel them.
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
from forkwise.engine.decoder import Failure
from forkwise.engine.episode import Episode, Sampling
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import UserError
from forkwise.models.context import context_length

_STREAM_SECONDS = 0.02
_CHARACTERS_A_TOKEN = 8  # more than in any usual text

_log = logging.getLogger(__name__)

# The text so far, any number of times, and then one of the others. None: it was cancelled.
Event = str | Response | Exception | None


class QueueFull(Exception):
    """The queue has no room."""


@dataclass(eq=False)
class PendingRequest:
    turns: Sequence[Turn]
    sampling: Sampling
    tell: Callable[[Event], None]
    streams: bool = False
    cancelled: bool = field(default=False, init=False)


class Service:
    def __init__(self, reasoner: Reasoner, at_once: int, queue: int) -> None:
        self._reasoner, self._at_once, self._room = reasoner, at_once, at_once + queue
        self._scheduler = reasoner.scheduler()
        self._changed = threading.Condition()
        self._orders: set[PendingRequest] = set()  # all that have not been told their end
        self._new: deque[PendingRequest] = deque()
        self._waiting: dict[PendingRequest, Episode] = {}
        self._active: dict[PendingRequest, Episode] = {}
        self._stopping = self._broken = False
        self._next_stream = 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, order: PendingRequest) -> None:
        with self._changed:
            if len(self._orders) >= self._room:
                raise QueueFull
            self._orders.add(order)
            self._new.append(order)
            self._changed.notify()

    def load(self) -> dict[str, int]:
        active, threads = len(self._active), self._scheduler.threads()
        return {"active": active, "waiting": max(len(self._orders) - active, 0), "threads": threads}

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._orders or self._stopping)
            if self._stopping:
                return
            try:
                self._admit()
                self._step()
            except Exception as error:  # such as a full device: the next orders may fare better
                _log.error("decoding failed: %r", error)
                with self._changed:
                    failed, self._new = list(self._orders), deque()
                for order in failed:
                    self._end(order, RuntimeError(f"decoding failed: {error}"))
                self._broken = True

    def _admit(self) -> None:
        if self._broken:
            self._scheduler, self._broken = self._reasoner.scheduler(), False
        while self._new:
            order = self._new.popleft()
            try:
                self._waiting[order] = self._episode(order)
            except Exception as error:  # a chat template may raise anything
                self._end(order, UserError(str(error)))
        for order, episode in [*self._active.items(), *self._waiting.items()]:
            if order.cancelled:
                self._scheduler.cancel(episode)
                self._end(order, None)
        for order in list(self._waiting)[: self._at_once - len(self._active)]:
            self._active[order] = self._waiting.pop(order)
            self._scheduler.start(self._active[order])

    def _episode(self, order: PendingRequest) -> Episode:
        vocabulary, room = self._reasoner.vocabulary, context_length(self._reasoner.config)
        # Every client waits while a prompt is encoded, so a far too long one is told by its start.
        said, enough = "".join(text for _, text in order.turns), _CHARACTERS_A_TOKEN * room
        if len(said) > enough and len(vocabulary.encode(said[:enough])) >= room:
            raise UserError(f"the messages are far too long: the context has {room} tokens")
        if len(prompt := vocabulary.conversation(order.turns)) >= room:
            raise UserError(f"the messages take {len(prompt)} tokens, and the context has {room}")
        return self._scheduler.prepare(prompt, order.sampling)

    def _step(self) -> None:
        try:
            if self._scheduler.threads():
                self._scheduler.advance()
        except Failure as failure:
            for order, episode in list(self._active.items()):
                if episode.number == failure.episode:
                    self._scheduler.cancel(episode)
                    self._end(order, failure)
        if due := time.monotonic() >= self._next_stream:
            self._next_stream = time.monotonic() + _STREAM_SECONDS
        for order, episode in list(self._active.items()):
            if episode.status:
                self._end(order, self._reasoner.response(order.turns[-1][1], episode))
            elif order.streams and due:
                so_far = self._scheduler.so_far(episode.root)
                order.tell(render_settled(so_far, self._reasoner.vocabulary))

    def _end(self, order: PendingRequest, event: Event) -> None:
        self._active.pop(order, None)
        self._waiting.pop(order, None)
        with self._changed:
            self._orders.remove(order)
        order.tell(event)
