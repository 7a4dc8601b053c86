"""Asking the teacher: concurrent chat completions, with every reply kept on disk.

The `openai` client does the back-off. It takes over a second to import, so only a request that
the cache cannot answer loads it.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from forkwise.configs.schema import Teacher
from forkwise.engine.remote.client import EXAMPLE, Connection
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher_cache import ReplyCache, TeacherReply

if TYPE_CHECKING:
    from openai import AsyncOpenAI, RetryEvent
    from openai.types.chat import ChatCompletionMessageParam

logger = logging.getLogger(__name__)

_SHORTEST_SECRET = 12  # a shorter key is a placeholder, which a solution may hold by chance
_FAULTS_OF_ONE_REQUEST = (400, 413, 422)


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
    ) -> dict[TeacherRequest, TeacherReply | Refusal]:
        """Get a reply or a refusal for each distinct request, sending only the uncached ones."""
        distinct = dict.fromkeys(requests)
        outcomes: dict[TeacherRequest, TeacherReply | Refusal] = {
            request: reply
            for request in distinct
            if (reply := self._cache.load(self._cache_key(request)))
        }
        report = progress or (lambda done, total: None)

        def record(request: TeacherRequest, outcome: TeacherReply | Refusal) -> None:
            if isinstance(outcome, TeacherReply):
                self._cache.store(self._cache_key(request), outcome)
            outcomes[request] = outcome
            report(len(outcomes), len(distinct))

        report(len(outcomes), len(distinct))
        if missing := [request for request in distinct if request not in outcomes]:
            self._connection.read_key()
            self._cache.prepare()
            asyncio.run(self._send_all(missing, record))
        refusals = [(r, o) for r in missing if isinstance(o := outcomes[r], Refusal)]
        if refusals:
            request, refusal = refusals[0]
            first = f"The first was for {request.place}: {refusal.reason}"
            if len(refusals) == len(distinct):
                raise UserError(f"the teacher at {self._url} refused every request. {first}")
            logger.warning("the teacher refused %d of the requests. %s", len(refusals), first)
        return outcomes

    async def _send_all(
        self,
        requests: Sequence[TeacherRequest],
        record: Callable[[TeacherRequest, TeacherReply | Refusal], None],
    ) -> None:
        queue = iter(requests)
        client = self._connection.client(on_retry=self._warn_of_waiting)

        async def work() -> None:
            for request in queue:
                record(request, await self._send(client, request))

        try:
            async with client, asyncio.TaskGroup() as workers:
                for _ in range(self._concurrency):
                    workers.create_task(work())
        except BaseExceptionGroup as faults:
            raise faults.exceptions[0] from None

    async def _send(self, client: AsyncOpenAI, request: TeacherRequest) -> TeacherReply | Refusal:
        import openai

        try:
            # Raw, because the client turns any body at all into a completion without checking it.
            response = await client.chat.completions.with_raw_response.create(
                model=self._model,
                messages=request.messages(),
                extra_headers=self._connection.headers(client),
            )
        except openai.APIError as error:
            if getattr(error, "status_code", None) in _FAULTS_OF_ONE_REQUEST:
                return Refusal(self._connection.reason(error))
            fault = self._connection.fault(error, request.place)
        else:
            if reply := self._read_completion(response.content):
                return reply
            said = self._connection.quote(response.text)
            fault = f"sent no chat completion {said}. Check teacher.url."
        raise UserError(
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
