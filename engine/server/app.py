"""The routes of `forkwise serve`."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException as AnyHttpError
from starlette.requests import ClientDisconnect

from forkwise.data.response import Response, Row
from forkwise.engine.decoder import Failure
from forkwise.engine.server import connections
from forkwise.engine.server.protocol import ChatRequest, ChatResponse, error_body
from forkwise.engine.server.service import Event, PendingRequest, QueueFull, Service
from forkwise.errors import UserError

_GONE = 499  # no one reads it


def chat_app(service: Service, name: str, key: str | None, max_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

    async def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2]
        if key and not secrets.compare_digest(given.encode(), key.encode()):
            raise HTTPException(
                401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"}
            )

    @app.exception_handler(AnyHttpError)
    async def refuse(_: Request, error: AnyHttpError) -> JSONResponse:
        status = error.status_code
        return JSONResponse(error_body(status, error.detail), status, error.headers)

    @app.get("/health")
    async def health() -> Row:
        return service.load()

    @app.get("/v1/models", dependencies=[Depends(authorize)])
    async def models() -> Row:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "forkwise"}
        return {"object": "list", "data": [model]}

    @app.post("/v1/chat/completions", dependencies=[Depends(authorize)], response_model=None)
    async def complete(request: Request) -> JSONResponse | StreamingResponse:
        asked, loop = await _read(request, max_bytes), asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        def tell(event: Event) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(events.put_nowait, event)

        order = PendingRequest(asked.turns(), asked.sampling(), tell, bool(asked.stream))
        try:
            service.submit(order)
        except QueueFull:
            raise HTTPException(429, "the queue is full", {"Retry-After": "1"}) from None
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, order)))
        watcher.add_done_callback(watchers.discard)
        first = await events.get()
        if not isinstance(first, str | Response):
            raise _refusal(first)
        if isinstance(first, Response) and not asked.stream:
            return JSONResponse(ChatResponse(name).whole(first))
        counts = bool(asked.stream_options and asked.stream_options.include_usage)
        lines = _server_sent(_chunks(ChatResponse(name), first, events, counts))
        return StreamingResponse(lines, media_type="text/event-stream")

    return app


async def _read(request: Request, max_bytes: int) -> ChatRequest:
    too_large = HTTPException(413, f"a request may have {max_bytes} bytes at most")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(connections.PATIENCE_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > max_bytes:
                    raise too_large
        return ChatRequest.model_validate_json(body)
    except TimeoutError:
        late = f"the request took over {connections.PATIENCE_SECONDS:g} s to arrive"
        raise HTTPException(408, late, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise _refusal(None) from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"][:3])) or "the request"
        raise HTTPException(400, f"{place}: {fault['msg'].removeprefix('Value error, ')}") from None


async def _cancel_when_gone(request: Request, order: PendingRequest) -> None:
    """The same message comes once the reply is sent, and then changes nothing."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    order.cancelled = True


def _refusal(event: Exception | None) -> HTTPException:
    if event is None:
        return HTTPException(_GONE, "the client has left")
    status = 502 if isinstance(event, Failure) else 400 if isinstance(event, UserError) else 500
    return HTTPException(status, str(event))


async def _chunks(
    reply: ChatResponse, event: Event, events: asyncio.Queue[Event], counts: bool
) -> AsyncIterator[Row]:
    yield reply.chunk({"role": "assistant", "content": ""})
    sent = 0
    while isinstance(event, str | Response):
        text = event if isinstance(event, str) else event.text
        if len(text) > sent:
            yield reply.chunk({"content": text[sent:]})
            sent = len(text)
        if isinstance(event, Response):
            yield reply.chunk({}, event)
            if counts:
                yield reply.usage_chunk(event)
            return
        event = await events.get()
    refusal = _refusal(event)
    yield error_body(refusal.status_code, refusal.detail)


async def _server_sent(rows: AsyncIterator[Row]) -> AsyncIterator[str]:
    async for row in rows:
        yield f"data: {json.dumps(row)}\n\n"
    yield "data: [DONE]\n\n"
