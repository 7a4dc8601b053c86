"""Continuous batching: requests are answered as they come, all in one batch.

One thread owns the model and its tokenizer. Other threads only submit requests and cancel them.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from forkwise.data.problems import Turn
from forkwise.data.response import Response, build_response
from forkwise.data.trace import Ids, Trace
from forkwise.engine.decoder import RequestError
from forkwise.engine.episode import Episode, Sampling
from forkwise.engine.reasoner import Reasoner
from forkwise.engine.server.reply import Reply, ReplyReader
from forkwise.errors import UserError
from forkwise.models.context import context_length

_READ_SECONDS = 0.02  # the least time between two readings of the unfinished answers
_READ_SHARE = 0.1  # of all time, since reading many long traces takes longer than a decoding step
_CHARACTERS_PER_TOKEN = 8  # more than in any usual text

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """One of a request's answers, as far as it has come."""

    index: int
    reply: Reply
    response: Response | None = None  # once it has ended


# A request gets choices until each has ended, or else an error, or None if it was cancelled.
Event = Choice | Exception | None


class QueueFull(Exception):
    """The queue has no room."""


@dataclass(eq=False)
class PendingRequest:
    turns: Sequence[Turn]
    samplings: Sequence[Sampling]  # one for each answer
    stops: Sequence[str]
    notify: Callable[[Event], None]
    streams: bool = False
    cancelled: bool = field(default=False, init=False)


@dataclass(frozen=True)
class _Answer:
    request: PendingRequest
    index: int
    reader: ReplyReader


class Service:
    def __init__(self, reasoner: Reasoner, at_once: int, queue: int) -> None:
        self._reasoner, self._batch_size, self._capacity = reasoner, at_once, at_once + queue
        self.tasks = reasoner.tasks
        self._scheduler = reasoner.scheduler()
        self._changed = threading.Condition()
        self._requests: dict[PendingRequest, int] = {}  # how many answers of each have not ended
        self._new: deque[PendingRequest] = deque()
        self._waiting: dict[Episode, _Answer] = {}
        self._active: dict[Episode, _Answer] = {}
        self._stopping = self._broken = False
        self._next_reading = 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, request: PendingRequest) -> None:
        """Take on all of a request's answers, or none."""
        if (answers := len(request.samplings)) > self._capacity:
            raise UserError(f"n: this server takes {self._capacity} answers at most")
        with self._changed:
            if sum(self._requests.values()) + answers > self._capacity:
                raise QueueFull
            self._requests[request] = answers
            self._new.append(request)
            self._changed.notify()

    def load(self) -> dict[str, int]:
        """Count the active and waiting answers, and the threads that are running."""
        with self._changed:
            active, total = len(self._active), sum(self._requests.values())
        return {"active": active, "waiting": total - active, "threads": self._scheduler.threads()}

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
                if not self._broken:
                    self._scheduler.cancel_all()
                return
            try:
                self._admit()
                self._step()
            except Exception as error:  # such as a full device: later requests may fare better
                _log.error("decoding failed: %r", error)
                with self._changed:
                    failed, self._requests, self._new = self._requests, {}, deque()
                    self._waiting, self._active = {}, {}
                for request in failed:
                    request.notify(RuntimeError(f"decoding failed: {error}"))
                self._broken = True

    def _admit(self) -> None:
        if self._broken:
            self._scheduler, self._broken = self._reasoner.scheduler(), False
        while self._new:
            request = self._new.popleft()
            try:
                prompt = self._prompt(request.turns)
            except Exception as error:  # a chat template may raise anything
                self._abort(request, UserError(str(error)))
                continue
            reader = ReplyReader(self._reasoner.vocabulary, prompt, request.stops)
            for index, sampling in enumerate(request.samplings):
                episode = self._scheduler.prepare(prompt, sampling)
                self._waiting[episode] = _Answer(request, index, reader)
        answers = (self._active | self._waiting).values()
        for request in {answer.request for answer in answers if answer.request.cancelled}:
            self._abort(request, None)
        for episode in list(self._waiting)[: self._batch_size - len(self._active)]:
            self._active[episode] = self._waiting.pop(episode)
            self._scheduler.start(episode)

    def _prompt(self, turns: Sequence[Turn]) -> Ids:
        vocabulary, limit = self._reasoner.vocabulary, context_length(self._reasoner.config)
        # Every client waits while a prompt is encoded, so a huge one is refused by its start alone.
        content, enough = "".join(text for _, text in turns), _CHARACTERS_PER_TOKEN * limit
        if len(content) > enough and len(vocabulary.encode(content[:enough])) >= limit:
            raise UserError(f"the messages are far too long: the context has {limit} tokens")
        if len(prompt := vocabulary.conversation(turns)) >= limit:
            raise UserError(f"the messages take {len(prompt)} tokens, and the context has {limit}")
        return prompt

    def _step(self) -> None:
        try:
            if self._scheduler.threads():
                self._scheduler.advance()
        except RequestError as failure:
            for episode, answer in list(self._active.items()):
                if episode.number == failure.episode:
                    self._abort(answer.request, failure)
        for episode, answer in list(self._active.items()):
            if episode.status:
                self._finish(episode, answer.reader.read(episode.trace().root, finished=True))
        if (start := time.monotonic()) >= self._next_reading:
            self._read_unfinished()
            self._next_reading = start + max(
                _READ_SECONDS, (time.monotonic() - start) / _READ_SHARE
            )

    def _read_unfinished(self) -> None:
        for episode, answer in list(self._active.items()):
            if answer.request.streams or answer.request.stops:
                reply = answer.reader.read(self._scheduler.so_far(episode.root), finished=False)
                if reply.stop:
                    self._scheduler.cancel(episode)
                    self._finish(episode, reply)
                elif answer.request.streams:
                    answer.request.notify(Choice(answer.index, reply))

    def _finish(self, episode: Episode, reply: Reply) -> None:
        request, index = (answer := self._active.pop(episode)).request, answer.index
        trace = Trace(episode.prompt, reply.stop.root) if reply.stop else episode.trace()
        vocabulary, hardware = self._reasoner.vocabulary, self._reasoner.inference.latency
        response = build_response(request.turns, trace, vocabulary, hardware, episode.seconds)
        if reply.stop:
            conclusion = response.conclusion.removesuffix(reply.stop.dropped)
            response = replace(response, conclusion=conclusion)
        with self._changed:
            self._requests[request] -= 1
            if not self._requests[request]:
                del self._requests[request]
        request.notify(Choice(index, reply, response))

    def _abort(self, request: PendingRequest, event: Exception | None) -> None:
        """End all of a request's answers that have not ended yet."""
        for answers in (self._active, self._waiting):
            for episode in [e for e, answer in answers.items() if answer.request is request]:
                self._scheduler.cancel(episode)
                del answers[episode]
        with self._changed:
            del self._requests[request]
        request.notify(event)
