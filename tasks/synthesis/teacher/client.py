"""Asking the teacher many things at once: from the cache where it can, and past any bad row."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from forkwise.configs.schema import Teacher
from forkwise.console import progress_bar
from forkwise.errors import UserError
from forkwise.rewards.waiting import on_loop
from forkwise.tasks.synthesis.teacher.cache import ReplyCache
from forkwise.tasks.synthesis.teacher.prompts import TeacherRequest
from forkwise.tasks.synthesis.teacher.replies import Fault, TeacherReply
from forkwise.tasks.synthesis.teacher.service import MORE_ROOM, TeacherService, Usage

if TYPE_CHECKING:
    from openai import AsyncOpenAI

PROBE = "Reply with the word OK."

# Past both, the teacher is not working well enough for a stage to train on what is left.
_MOST_UNANSWERED = 10
_MOST_UNANSWERED_SHARE = 0.1

_log = logging.getLogger(__name__)

_Record = Callable[[TeacherRequest, TeacherReply], None]


class TeacherClient:
    def __init__(self, teacher: Teacher) -> None:
        self._teacher, self._service = teacher, TeacherService(teacher)
        self._cache = ReplyCache(teacher.cache)
        self.sent, self.saved = self._service.usage, Usage()  # the second is of cached replies
        self._counted: set[int] = set()  # the hashes of the requests that are in either
        self._absence: UserError | None = None  # why the command goes on without the teacher

    def cached(self, request: TeacherRequest) -> TeacherReply | None:
        """Look up what came of a request before, whether that is a whole reply or not."""
        reply = self._cache.load(self._service.identity(request))
        if reply and not reply.fault() and hash(request) not in self._counted:
            self._counted.add(hash(request))
            self.saved.add(reply)
        return reply

    def ask(
        self, requests: Iterable[TeacherRequest], title: str
    ) -> dict[TeacherRequest, TeacherReply]:
        """Send each distinct request that the cache does not settle, and return all replies.

        A request that fails has a reply that says so. Only a fault of the service is raised.
        """
        earlier = {request: self.cached(request) for request in requests}
        replies = {request: reply for request, reply in earlier.items() if reply}
        new = [request for request in earlier if request not in replies]
        again = [request for request, reply in replies.items() if not self._is_settled(reply)]
        try:
            if new or again:
                self._fetch([*new, *again], replies, title)
        except UserError as error:
            # What `synth` has cached serves a job that has neither the server nor the key.
            if self.sent.replies or not all(request.is_follow_up for request in new):
                raise
            if not self._absence:
                _log.warning("going on with the replies that there are, since %s", error)
            self._absence = error
            return dict.fromkeys(new, TeacherReply.failed(str(error))) | replies
        for fault in (Fault.REFUSED, Fault.UNANSWERED):
            if errors := [r.error for r in replies.values() if r.error and r.fault() is fault]:
                _log.warning("%d of the requests failed. The teacher %s", len(errors), errors[0])
        return replies

    def _is_settled(self, reply: TeacherReply) -> bool:
        """Whether a reply is whole, or was offered all the room that `teacher.max_tokens` gives."""
        if reply.fault() is Fault.CUT_OFF and self._teacher.max_tokens:
            return reply.room >= MORE_ROOM * self._teacher.max_tokens
        return not reply.fault()

    def _fetch(
        self,
        requests: Sequence[TeacherRequest],
        replies: dict[TeacherRequest, TeacherReply],
        title: str,
    ) -> None:
        """Send the requests, and put each reply into the cache and into `replies` as it comes."""
        if self._absence:
            raise self._absence
        self._service.connection.read_key()
        self._cache.prepare()
        total = len({*requests, *replies})
        done, unfinished, first_tries, unanswered = total - len(requests), 0, 0, 0

        def record(request: TeacherRequest, reply: TeacherReply) -> None:
            nonlocal done, unfinished, first_tries, unanswered
            earlier, replies[request] = replies.get(request), reply
            if not earlier or reply.rank() > earlier.rank():
                self._cache.store(self._service.identity(request), reply)
            self._counted.add(hash(request))
            done, unfinished = done + 1, unfinished + bool(reply.fault())
            tokens = f"{self.sent.prompt_tokens:,}+{self.sent.completion_tokens:,} tokens"
            update(done, total, f"{tokens}, {unfinished} failed")
            if not earlier:  # so that the same command gets further each time
                first_tries += 1
                unanswered += reply.fault() is Fault.UNANSWERED
            if unanswered > max(_MOST_UNANSWERED, _MOST_UNANSWERED_SHARE * first_tries):
                last = f"Last, it {reply.error or 'broke off its reply.'}"
                raise self._stop(f"left {unanswered} of {first_tries} requests unanswered. {last}")

        with progress_bar(title) as update:
            update(done, total)
            sending = on_loop(lambda: self._send_all(requests, record))  # a notebook has a loop
            try:
                sending.result()
            finally:
                sending.cancel()

    async def _send_all(self, requests: Sequence[TeacherRequest], record: _Record) -> None:
        """Send the requests. A failure is recorded once it is known to be that request's own.

        A later reply shows that. Where none comes, a request that no row can spoil decides.
        """
        queue, client, probing = iter(requests), self._service.client(), asyncio.Lock()
        failures: list[tuple[TeacherRequest, TeacherReply]] = []  # since the last reply
        # A template that takes no system turn fails every rewrite, and so must fail the probe.
        roles = ["system"] * all(request.turns[0][0] == "system" for request in requests)

        def record_failures() -> None:
            while failures:
                record(*failures.pop(0))

        async def work() -> None:
            for request in queue:
                if not (reply := await self._service.answer(client, request)).error:
                    record(request, reply)
                    record_failures()
                    continue
                failures.append((request, reply))
                async with probing:
                    if len(failures) >= self._teacher.concurrency:
                        await self._probe(client, roles)
                        record_failures()

        async with client:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(self._teacher.concurrency):
                        workers.create_task(work())
            except BaseExceptionGroup as faults:
                raise faults.exceptions[0] from None
            if failures:
                await self._probe(client, roles)
                record_failures()

    async def _probe(self, client: AsyncOpenAI, roles: Sequence[str]) -> None:
        """Stop the work unless the teacher answers a trivial request with the same settings."""
        turns = tuple((role, PROBE) for role in (*roles, "user"))
        request = TeacherRequest(turns, place="even a one-line request")
        impatient = client.with_options(max_retries=min(self._teacher.retries, 2))
        if error := (await self._service.send(impatient, request, self._teacher.max_tokens)).error:
            raise self._stop(error)

    def _stop(self, fault: str) -> UserError:
        return UserError(
            f"the teacher at {self._service.connection.url} {fault}\n"
            f"Its replies so far are in {self._cache.folder}: "
            "the same command goes on from that cache."
        )
