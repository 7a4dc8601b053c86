"""OpenAI's chat completions, as far as threads allow: the request, and the shapes of a reply."""

import secrets
import sys
import time
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from forkwise.data.problems import Turn
from forkwise.data.response import Response, Row
from forkwise.engine.episode import Sampling
from forkwise.engine.server.reply import Reply
from forkwise.engine.server.service import Choice

_MIN_TEMPERATURE = 0.01  # below this, decoding is greedy
_MIN_TOP_P = 1e-6  # in place of 0, which clients send and vLLM refuses
_MAX_CHOICES, _MAX_STOPS, _MAX_STOP_CHARACTERS = 128, 32, 256
# These would change the answer, so any value but the neutral one is refused, and not ignored.
_NEUTRAL: dict[str, Any] = {
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0},
    **{"tools": [], "functions": [], "logit_bias": {}, "logprobs": False},
    "response_format": {"type": "text"},
}
_METRICS = ("conclusion", "status", "critical_path", "latency", "total_tokens", "widths", "depth")


_Stop = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def turn(self) -> Turn:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return "system" if self.role == "developer" else self.role, text


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_ChatMessage] = Field(min_length=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # both -1 and 0 keep every token
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    stop: list[_Stop] | None = Field(None, max_length=_MAX_STOPS)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            matters = name in _NEUTRAL and (name != "min_p" or self.samplings()[0].temperature)
            if matters and value not in (None, "", _NEUTRAL[name]):
                raise ValueError(f"{name} is not supported: leave it out")
        role, text = self.turns()[-1]
        if role != "user" or not text.strip():
            raise ValueError("the last message must be the user's, and not empty")
        return self

    def turns(self) -> list[Turn]:
        return [message.turn() for message in self.messages]

    def response(self, model: str) -> "ChatResponse":
        return ChatResponse(model, self.n or 1)

    def stops(self) -> list[str]:
        return [stop for stop in self.stop or () if stop]

    def samplings(self) -> list[Sampling]:
        """Say how to sample each answer. The first is the one that the request gets with no `n`."""
        top_p = 1.0 if self.top_p is None else max(self.top_p, _MIN_TOP_P)
        top_k, count = max(self.top_k or 0, 0), self.n or 1
        sampled = count > 1 or top_p < 1 or top_k > 0  # greedy decoding would ignore them
        temperature = float(sampled) if self.temperature is None else self.temperature
        first = Sampling(
            secrets.randbits(60) if self.seed is None else self.seed,
            temperature if temperature >= _MIN_TEMPERATURE else 0.0,
            self.max_completion_tokens or self.max_tokens or sys.maxsize,
            top_p=top_p,
            top_k=top_k,
        )
        return [first, *(replace(first, seed=hash((first.seed, n))) for n in range(1, count))]


class ChatResponse:
    """The reply to one request, which is made from its choices as they come."""

    def __init__(self, model: str, count: int) -> None:
        completion_id = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": completion_id, "created": int(time.time()), "model": model}
        self._count = count
        self._replies: dict[int, Reply] = {}  # by index, as far as they have come
        self._calls: dict[int, list[Row]] = {}
        self._responses: dict[int, Response] = {}  # of those that have ended

    def add(self, choice: Choice) -> list[Row]:
        """Take in a choice, and return the chunks that stream what is new in it."""
        index, response = choice.index, choice.response
        reply, self._calls[index] = self._message(choice.reply, response)
        deltas: list[Row] = []
        if index not in self._replies:
            deltas.append({"role": "assistant", "content": ""})
        sent, self._replies[index] = self._replies.get(index, Reply()), reply
        if reasoning := reply.reasoning[len(sent.reasoning) :]:
            deltas.append({"reasoning_content": reasoning})
        if content := reply.content[len(sent.content) :]:
            deltas.append({"content": content})
        deltas += [{"tool_calls": [{"index": n} | c]} for n, c in enumerate(self._calls[index])]
        chunks = [self._chunk(index, delta) for delta in deltas]
        if response:
            self._responses[index] = response
            chunks.append(self._chunk(index, {}, self._finish_reason(index)) | _metrics(response))
        return chunks

    def is_complete(self) -> bool:
        return len(self._responses) == self._count

    def completion(self) -> Row:
        choices = [self._choice(index) for index in range(self._count)]
        body = {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        return self._head | body | _metrics(self._responses[0])

    def usage_chunk(self) -> Row:
        return self._chunk(0, {}) | {"choices": [], "usage": self._usage()}

    def _message(self, reply: Reply, response: Response | None) -> tuple[Reply, list[Row]]:
        """Return what the client gets of a choice so far: its texts, and its tool calls."""
        return reply, []

    def _finish_reason(self, index: int) -> str:
        if self._responses[index].status.is_cut_off():
            return "length"
        return "tool_calls" if self._calls[index] else "stop"

    def _choice(self, index: int) -> Row:
        reply, response = self._replies[index], self._responses[index]
        texts: Row = {"content": reply.content, "reasoning_content": reply.reasoning or None}
        if calls := self._calls[index]:
            texts |= {"content": None, "tool_calls": calls}
        choice = {"index": index, "message": {"role": "assistant", **texts}}
        return choice | {"finish_reason": self._finish_reason(index)} | _metrics(response)

    def _chunk(self, index: int, delta: Row, finish_reason: str | None = None) -> Row:
        delta = {"reasoning_content": None} | delta  # OpenAI's client has no default for it
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _usage(self) -> Row:
        read = len(self._responses[0].trace.prompt)
        written = sum(response.total_tokens for response in self._responses.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def error_body(status: int, message: str) -> Row:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _metrics(response: Response) -> Row:
    return {"forkwise": {name: getattr(response, name) for name in _METRICS}}
