"""OpenAI's chat completions, as far as threads allow: the request, and the shapes of a reply."""

import secrets
import sys
import time
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from forkwise.data.problems import Turn
from forkwise.data.response import Response, Row
from forkwise.data.trace import Status
from forkwise.engine.episode import Sampling

_MIN_TEMPERATURE = 0.01  # below this, decoding is greedy
# These would change the answer, so any value but the neutral one is refused, and not ignored.
_NEUTRAL: dict[str, Any] = {
    **{"n": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False},
    **{"stop": [], "tools": [], "functions": [], "logit_bias": {}},
    **{"top_k": -1, "min_p": 0, "repetition_penalty": 1, "response_format": {"type": "text"}},
}
_CUTOFFS = ("top_p", "top_k", "min_p")  # these do not affect greedy decoding
_METRICS = ("conclusion", "status", "critical_path", "latency", "total_tokens", "widths", "depth")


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
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            matters = name in _NEUTRAL and (name not in _CUTOFFS or self.sampling().temperature)
            if matters and value not in (None, "", _NEUTRAL[name]):
                raise ValueError(f"{name} is not supported: leave it out")
        role, text = self.turns()[-1]
        if role != "user" or not text.strip():
            raise ValueError("the last message must be the user's, and not empty")
        return self

    def turns(self) -> list[Turn]:
        return [message.turn() for message in self.messages]

    def sampling(self) -> Sampling:
        return Sampling(
            secrets.randbits(60) if self.seed is None else self.seed,
            self.temperature if (self.temperature or 0) >= _MIN_TEMPERATURE else 0.0,
            self.max_completion_tokens or self.max_tokens or sys.maxsize,
        )


class ChatResponse:
    def __init__(self, model: str) -> None:
        completion_id = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": completion_id, "created": int(time.time()), "model": model}

    def completion(self, response: Response) -> Row:
        message = {"role": "assistant", "content": response.text}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(response)}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(response)}
        return self._head | body | _forkwise_metrics(response)

    def chunk(self, delta: Row, last: Response | None = None) -> Row:
        choice = {"index": 0, "delta": delta, "finish_reason": last and _finish_reason(last)}
        body = {"object": "chat.completion.chunk", "choices": [choice]}
        return self._head | body | (_forkwise_metrics(last) if last else {})

    def usage_chunk(self, response: Response) -> Row:
        return self.chunk({}) | {"choices": [], "usage": _usage(response)}


def error_body(status: int, message: str) -> Row:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _finish_reason(response: Response) -> str:
    return "length" if response.status in (Status.TRUNCATED, Status.CONTEXT_FULL) else "stop"


def _usage(response: Response) -> Row:
    read, written = len(response.trace.prompt), response.total_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _forkwise_metrics(response: Response) -> Row:
    return {"forkwise": {name: getattr(response, name) for name in _METRICS}}
