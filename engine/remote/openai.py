"""Requests to a stock OpenAI-compatible completions server, as token ids in and out.

Replies are streamed. Closing a stream is what cancels the loser of a race, and what stops a
server that has no `stop_token_ids`, such as llama.cpp's.
"""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import openai

from forkwise.configs.schema import Server
from forkwise.data.trace import Ids, Span
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Request, RequestError
from forkwise.engine.remote.client import Connection
from forkwise.engine.remote.decoder import LOWEST_BIAS, StreamUpdate
from forkwise.errors import UserError

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.5  # the pause before a broken stream is retried, times the attempt
# Plain sampling. A server would fill these in from its defaults, or the model's generation config.
_NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
# llama.cpp would apply the temperature last, so that top-p cut another distribution.
_ORDER = {"samplers": ["temperature", "top_k", "top_p"]}
# vLLM and SGLang give ids for the first, and llama.cpp inside the second.
_WITH_IDS = {"return_token_ids": True, "logprobs": 1}
# SGLang ends a reply 2 tokens short of its context, and refuses a prompt within 6 of it.
_UNUSABLE_TOKENS = {"sglang": 6}


@dataclass(eq=False)
class _Call:
    key: int
    context: Ids
    request: Request
    ids: list[int] = field(default_factory=list)
    task: Future[None] = field(default_factory=Future)


class _BrokenStream(Exception):
    """A stream broke off. The OpenAI client retries only requests that have not begun."""


class CompletionsBackend:
    """A `Backend` for a completions server. Requests run on an event loop in its own thread."""

    section = "server"  # of the settings that messages name

    def __init__(self, settings: Server, name: str, vocabulary: ModelVocabulary, rows: int) -> None:
        self._settings, self._vocabulary, self._vocab_size = settings, vocabulary, rows
        self._connection = Connection(settings, self.section)
        self._connection.read_key()
        self._client = self._connection.client()
        self._headers = self._connection.headers(self._client)
        self._patience = settings.timeout  # the client's timeout restarts with every keep-alive
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._calls: dict[int, _Call] = {}
        self._updates: SimpleQueue[tuple[_Call, StreamUpdate | BaseException]] = SimpleQueue()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=(self._loop, self._client), daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False
        try:
            owners = self._run(self._served_models()).result()
        except UserError:
            if not settings.model:
                raise
            owners = {}  # a server need not list a model that the user has named
        self.model = settings.model or self._choose_model(name, [*owners])
        self.unusable_tokens = _UNUSABLE_TOKENS.get(owners.get(self.model, ""), 0)  # of the context

    def start(self, key: int, context: Ids, request: Request) -> None:
        call = self._calls[key] = _Call(key, context, request)
        call.task = self._run(self._complete(call))

    def cancel(self, key: int) -> None:
        if call := self._calls.pop(key, None):
            call.task.cancel()

    def poll(self) -> Iterator[StreamUpdate]:
        with suppress(Empty):
            for taken in range(self._updates.qsize() + 1):
                call, update = self._updates.get(timeout=0 if taken else _POLL_SECONDS)
                if self._calls.get(call.key) is not call:
                    continue
                if isinstance(update, BaseException):
                    raise update
                if update.done:
                    del self._calls[call.key]
                yield update

    def _run(self, work: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _served_models(self) -> dict[str, str]:
        """List the server's models, each with its owner, which names the server's software."""
        try:
            page = await self._client.models.list(extra_headers=self._headers)
            return {model.id: str(model.owned_by) for model in page.data}
        except openai.APIError as error:
            raise UserError(self._phrase(self._connection.fault(error, "its models"))) from None
        except (AttributeError, TypeError, ValueError):
            raise UserError(self._phrase("sent no list of models. Check server.url.")) from None

    def _choose_model(self, name: str, served: list[str]) -> str:
        if name not in served and len(served) != 1:
            raise UserError(self._phrase(f"has {self._connection.quote(served)}: set server.model"))
        return name if name in served else served[0]

    async def _complete(self, call: _Call) -> None:
        try:
            async with self._semaphore:
                await self._stream_with_retries(call)
        except UserError as error:
            self._updates.put((call, RequestError(self._phrase(str(error)), call.request.episode)))
        except Exception as error:
            self._updates.put((call, error))

    async def _stream_with_retries(self, call: _Call) -> None:
        for attempt in range(self._settings.retries + 1):
            await asyncio.sleep(_RETRY_SECONDS * attempt)
            try:
                return await self._stream(call)
            except _BrokenStream as error:
                cause = self._connection.quote(error)
        raise UserError(f"broke off a reply {cause}. See its log, and {self.section}.timeout.")

    def _fields(self, request: Request) -> dict[str, Any]:
        """Return a request's fields that stay the same when its stream is resumed."""
        return {"model": self.model, "stream": True, **_NEUTRAL, **_ORDER, **_WITH_IDS}

    def _logprobs(self, choice: dict[str, Any]) -> list[float]:
        """Return none, since servers differ in what their log-probabilities are of."""
        return []

    async def _stream(self, call: _Call) -> None:
        """Stream one completion, continuing after the tokens that have already arrived."""
        request = call.request
        fields = self._fields(request) | {
            "prompt": [*call.context, *call.ids],
            "max_tokens": request.max_tokens - len(call.ids),
            "temperature": request.temperature or 0,
            "top_p": request.top_p,
            "top_k": request.top_k if 0 < request.top_k < self._vocab_size else -1,  # off on all
            "seed": (request.seed + len(call.ids)) % 2**31,
            "logit_bias": {str(token): LOWEST_BIAS for token in request.banned},
            "stop_token_ids": sorted(request.stops),
        }
        try:
            # Untyped: the client's own types cost more for each token than a small model does.
            stream = await self._client.post(
                "/completions",
                body=fields,
                options={"headers": self._headers},
                cast_to=object,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
        except openai.APIError as error:
            raise UserError(self._connection.fault(error, "a completion")) from None
        try:
            async with (
                stream,
                aclosing(_choices(stream)) as choices,
                asyncio.timeout(self._patience) as limit,
            ):
                async for choice in choices:
                    before = len(call.ids)
                    if self._add_tokens(call, choice):
                        return
                    if len(call.ids) > before:
                        limit.reschedule(self._loop.time() + self._patience)
        except TimeoutError:
            raise _BrokenStream("no token came in time") from None
        raise _BrokenStream("it ended early")

    def _add_tokens(self, call: _Call, choice: dict[str, Any]) -> bool:
        """Pass on the tokens of one streamed chunk. Return whether the request is done."""
        ids, request, finish = self._ids(choice), call.request, choice.get("finish_reason")
        if finish == "stop":  # llama.cpp may keep an end token to itself
            ids.append(self._vocabulary.end)
        ids = ids[: request.max_tokens - len(call.ids)]
        stop = next((at for at, token in enumerate(ids, 1) if token in request.stops), None)
        call.ids += ids[:stop]
        done = stop is not None or len(call.ids) == request.max_tokens
        if finish == "length" and not done:
            raise UserError(
                f"ended a reply at {len(call.context) + len(call.ids)} tokens of context. "
                "Give it a longer context, or lower threads.max_tokens."
            )
        span = Span(tuple(ids[:stop]), sampled=True, logprobs=tuple(self._logprobs(choice)[:stop]))
        self._updates.put((call, StreamUpdate(call.key, span, done)))
        return done

    def _ids(self, choice: dict[str, Any]) -> list[int]:
        text = choice.get("text") or ""
        if (ids := choice.get("token_ids")) is None:
            ids = [entry.get("id") for entry in (choice.get("logprobs") or {}).get("content") or ()]
            if text and not ids:
                raise UserError(
                    "sends no token ids. It needs return_token_ids, or to be llama.cpp."
                )
        if not all(type(token) is int and 0 <= token < self._vocab_size for token in ids):
            raise UserError("sent a token that the model does not have. Does it serve another?")
        # Of a character in several tokens, llama.cpp names only the last.
        at_risk = "token_ids" not in choice and not text.isascii() and "\ufffd" not in text
        if at_risk and "\ufffd" in self._vocabulary.decode(ids):
            return list(self._vocabulary.encode(text))
        return list(ids)

    def _phrase(self, fault: str) -> str:
        return f"the server at {self._connection.url} {fault}"


async def _choices(chunks: AsyncIterable[Any]) -> AsyncGenerator[dict[str, Any], None]:
    try:
        async for chunk in chunks:
            for choice in chunk["choices"]:
                yield dict(choice)
    except Exception as error:  # mid-stream, the client passes on whatever its transport raises
        raise _BrokenStream(str(error) or type(error).__name__) from None


def _run_loop(loop: asyncio.AbstractEventLoop, client: openai.AsyncOpenAI) -> None:
    loop.run_forever()
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.run_until_complete(client.close())
    loop.close()
