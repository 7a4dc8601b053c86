"""Sending one request to the teacher's server, and counting its tokens.

The `openai` client does the back-off. It takes over a second to import, so only a request that
the cache cannot answer loads it.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from forkwise.configs.schema import Teacher
from forkwise.engine.remote.client import EXAMPLE, Connection
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher.prompts import TeacherRequest
from forkwise.tasks.synthesis.teacher.replies import Fault, TeacherReply, read_completion

if TYPE_CHECKING:
    from openai import AsyncOpenAI, RetryEvent

MORE_ROOM = 2  # the factor by which the limit of tokens grows for a reply that was cut off

_SHORTEST_SECRET = 12  # a shorter key is a placeholder, which a solution may hold by chance
_REFUSALS = (400, 403, 413, 422)  # some gateways answer 403 for what their filter flags
# A streamed reply is never silent for long, however much the teacher thinks. The client is not
# told of it, so that it reads the whole body, and retries one that breaks off.
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

_log = logging.getLogger(__name__)


@dataclass
class Usage:
    """The tokens of some replies, as the server has counted them."""

    replies: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    uncounted: int = 0  # replies that came with no count

    def add(self, reply: TeacherReply) -> None:
        self.replies += 1
        self.prompt_tokens += reply.prompt_tokens
        self.completion_tokens += reply.completion_tokens
        self.uncounted += not reply.prompt_tokens

    def __str__(self) -> str:
        tokens = f"{self.prompt_tokens:,} prompt and {self.completion_tokens:,} completion tokens"
        return tokens + (f" ({self.uncounted} with no count)" if self.uncounted else "")


class TeacherService:
    def __init__(self, teacher: Teacher) -> None:
        """Check the teacher's settings, without sending anything."""
        if not teacher.url:
            raise UserError(
                f"traces=teacher needs teacher.url: an OpenAI-compatible server, {EXAMPLE}"
            )
        self.connection = Connection(teacher, "teacher")
        if not teacher.model or not teacher.model.strip():
            raise UserError("traces=teacher needs teacher.model: the model's name on the server")
        self.usage = Usage()
        self._teacher, self._model, self._has_warned = teacher, teacher.model, False

    def identity(self, request: TeacherRequest) -> object:
        """All that decides a whole reply, which the limit of tokens does not."""
        sampling = self._sampling(request)
        return [self.connection.url, self._model, request.messages(), *filter(None, [sampling])]

    def client(self) -> AsyncOpenAI:
        return self.connection.client(on_retry=self._warn_of_waiting)

    async def answer(self, client: AsyncOpenAI, request: TeacherRequest) -> TeacherReply:
        """Send a request, and send it once more with more room if its reply is cut off."""
        reply = await self.send(client, request, self._teacher.max_tokens)
        if reply.fault() is not Fault.CUT_OFF:
            return reply
        # With no count from the server, two characters to a token is on the safe side.
        used = reply.completion_tokens or len(reply.thinking + reply.text) // 2
        if not (room := MORE_ROOM * (self._teacher.max_tokens or used)):
            return reply
        again = await self.send(client, request, room)
        # A server refuses a limit that its context cannot hold.
        last = reply if again.error and again.fault() is Fault.REFUSED else again
        return replace(last, room=room) if last.fault() is Fault.CUT_OFF else last

    async def send(
        self, client: AsyncOpenAI, request: TeacherRequest, max_tokens: int | None
    ) -> TeacherReply:
        """Send a request. If it fails, the reply that is returned has the `error`."""
        import openai

        limit = {"max_tokens": max_tokens} if max_tokens else {}
        try:
            # Raw, because the client turns any body at all into a completion without checking it.
            response = await client.chat.completions.with_raw_response.create(
                model=self._model,
                messages=cast(Any, request.messages()),
                extra_body=self._sampling(request) | limit | _STREAMED,
                extra_headers=self.connection.headers(client),
            )
        except openai.APIError as error:
            refused = getattr(error, "status_code", None) in _REFUSALS
            return TeacherReply.failed(self.connection.fault(error, request.place), refused=refused)
        if not (reply := read_completion(response.content)):
            # Of a stream, the last event tells what went wrong.
            events = response.text.replace("data: [DONE]", "")
            said = self.connection.quote(events.rpartition("\ndata:")[2])
            return TeacherReply.failed(
                f"sent no chat completion {said} for {request.place}. Check teacher.url."
            )
        self.usage.add(reply)
        text, thinking = (
            self.connection.hide_key(part, _SHORTEST_SECRET)
            for part in (reply.text, reply.thinking)
        )
        return replace(reply, text=text, thinking=thinking)

    def _sampling(self, request: TeacherRequest) -> dict[str, Any]:
        """The sampling fields that are set. A seed tells each attempt from the one before it."""
        fields = {name: getattr(self._teacher, name) for name in ("temperature", "top_p", "top_k")}
        fields["seed"] = request.attempt or None
        return {name: value for name, value in fields.items() if value is not None}

    def _warn_of_waiting(self, event: RetryEvent) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = f"answered HTTP {event.status_code}" if event.status_code else "did not answer"
            _log.warning("the teacher %s; backing off and trying again", cause)
