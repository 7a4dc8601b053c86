"""Asking the teacher: concurrent chat completions, with every reply kept on disk.

The `openai` client does the back-off. It takes over a second to import, so only a request that
the cache cannot answer loads it.
"""

from __future__ import annotations

import asyncio
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from forkwise.configs.schema import Teacher
from forkwise.engine.remote.client import EXAMPLE, Connection
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher.cache import ReplyCache, TeacherReply

if TYPE_CHECKING:
    from openai import AsyncOpenAI, RetryEvent
    from openai.types.chat import ChatCompletionMessageParam

logger = logging.getLogger(__name__)

_SHORTEST_SECRET = 12  # a shorter key is a placeholder, which a solution may hold by chance
_REFUSALS = (400, 413, 422)
_FAULTS_OF_ONE_REQUEST = (408, 500, 504, 524)  # all but 500 are a server's or a proxy's time-out
_SPARE_SHARE = 0.05  # of the requests, which may stay unanswered


@dataclass(frozen=True)
class TeacherRequest:
    system: str
    user: str
    place: str = field(default="", compare=False)  # names the problem in error messages

    def messages(self) -> list[ChatCompletionMessageParam]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.user}]


@dataclass(frozen=True)
class Refusal:
    """The server turned down one request. This is not cached: a server may be reconfigured."""

    reason: str


Outcome = TeacherReply | Refusal


class _Unanswered(UserError):
    """A request has used up its retries, in a way that its own content may explain."""


class TeacherClient:
    def __init__(self, teacher: Teacher) -> None:
        """Check the teacher's settings, without sending anything."""
        self._concurrency = teacher.concurrency
        if not teacher.url:
            raise UserError(
                f"traces=teacher needs teacher.url: an OpenAI-compatible server, {EXAMPLE}"
            )
        self._connection = Connection(teacher, "teacher")
        self._url = self._connection.url
        if not teacher.model or not teacher.model.strip():
            raise UserError("traces=teacher needs teacher.model: the model's name on the server")
        self._model = teacher.model
        self._cache = ReplyCache(teacher.cache)
        self._warned = False

    def ask(
        self, requests: Sequence[TeacherRequest], progress: Callable[[int, int], None] | None = None
    ) -> dict[TeacherRequest, Outcome]:
        """Send each distinct request that has no whole reply in the cache, and return all outcomes.

        A few requests that the server keeps failing on may be left out of the result.
        """
        cached = {request: self._cache.load(self._cache_key(request)) for request in requests}
        outcomes: dict[TeacherRequest, Outcome] = {r: reply for r, reply in cached.items() if reply}
        again = [request for request, reply in cached.items() if reply and not reply.is_whole()]
        missing = [*(request for request in cached if request not in outcomes), *again]
        report = progress or (lambda done, total: None)
        done = count(len(cached) - len(missing))

        def record(request: TeacherRequest, outcome: Outcome) -> None:
            if isinstance(outcome, TeacherReply) and (outcome.is_whole() or not cached[request]):
                self._cache.store(self._cache_key(request), outcome)
            outcomes[request] = outcome
            report(next(done), len(cached))

        report(next(done), len(cached))
        spare = math.ceil(_SPARE_SHARE * (len(cached) - 1))  # never the only request
        try:
            if missing:
                self._connection.read_key()
                self._cache.prepare()
                asyncio.run(self._send_all(missing, record, spare))
        except UserError as error:
            # A cut-off reply still counts, so that a cache from `synth` serves without the server.
            if len(cached) - len(outcomes) > (spare if isinstance(error, _Unanswered) else 0):
                raise
            logger.warning("going on with the replies that there are, since %s", error)
        self._report_refusals(outcomes)
        return outcomes

    def _report_refusals(self, outcomes: Mapping[TeacherRequest, Outcome]) -> None:
        if refusals := [(r, o) for r, o in outcomes.items() if isinstance(o, Refusal)]:
            request, refusal = refusals[0]
            first = f"The first was for {request.place}: {refusal.reason}"
            if len(refusals) == len(outcomes):
                raise UserError(f"the teacher at {self._url} refused every request. {first}")
            logger.warning("the teacher refused %d of the requests. %s", len(refusals), first)

    async def _send_all(
        self,
        requests: Sequence[TeacherRequest],
        record: Callable[[TeacherRequest, Outcome], None],
        spare: int,
    ) -> None:
        """Send the requests, passing over up to `spare` failures, and then raise the first."""
        queue = iter(requests)
        client = self._connection.client(on_retry=self._warn_of_waiting)
        failures: list[_Unanswered] = []
        in_a_row = 0

        async def work() -> None:
            nonlocal in_a_row
            for request in queue:
                try:
                    record(request, await self._send(client, request))
                    in_a_row = 0
                except _Unanswered as failure:
                    failures.append(failure)
                    in_a_row += 1
                    # More in a row than were in flight together: the server itself is at fault.
                    if len(failures) > spare or in_a_row > self._concurrency:
                        raise failures[0] from None

        try:
            async with client, asyncio.TaskGroup() as workers:
                for _ in range(self._concurrency):
                    workers.create_task(work())
        except BaseExceptionGroup as faults:
            raise faults.exceptions[0] from None
        if failures:
            raise failures[0]

    async def _send(self, client: AsyncOpenAI, request: TeacherRequest) -> Outcome:
        import openai

        kind = UserError
        try:
            # Raw, because the client turns any body at all into a completion without checking it.
            response = await client.chat.completions.with_raw_response.create(
                model=self._model,
                messages=request.messages(),
                extra_headers=self._connection.headers(client),
            )
        except openai.APIError as error:
            if (status := getattr(error, "status_code", None)) in _REFUSALS:
                return Refusal(self._connection.reason(error))
            if status in _FAULTS_OF_ONE_REQUEST or isinstance(error, openai.APITimeoutError):
                kind = _Unanswered
            fault = self._connection.fault(error, request.place)
        else:
            if reply := self._read_completion(response.content):
                return reply
            said = self._connection.quote(response.text)
            fault = f"sent no chat completion {said}. Check teacher.url."
        raise kind(
            f"the teacher at {self._url} {fault}\n"
            f"Its replies so far are in {self._cache.folder}: "
            "the same command goes on from that cache."
        )

    def _warn_of_waiting(self, event: RetryEvent) -> None:
        if not self._warned:
            self._warned = True
            cause = f"answered HTTP {event.status_code}" if event.status_code else "did not answer"
            logger.warning("the teacher %s; backing off and trying again", cause)

    def _read_completion(self, body: bytes) -> TeacherReply | None:
        try:
            choice = json.loads(body)["choices"][0]
            text, finish = choice["message"].get("content") or "", choice.get("finish_reason") or ""
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        if not isinstance(text, str) or not isinstance(finish, str):
            return None
        return TeacherReply(self._connection.hide_key(text, _SHORTEST_SECRET), finish)

    def _cache_key(self, request: TeacherRequest) -> object:
        return [self._url, self._model, request.messages()]
