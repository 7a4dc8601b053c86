"""The routes of `forkwise serve`."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException as AnyHttpError
from starlette.requests import ClientDisconnect

from forkwise.data import tool_calls
from forkwise.data.response import Row
from forkwise.engine.decoder import RequestError
from forkwise.engine.server import connections
from forkwise.engine.server.protocol import ChatRequest, ChatResponse, error_body
from forkwise.engine.server.service import Choice, Event, PendingRequest, QueueFull, Service
from forkwise.engine.server.tool_protocol import ToolRequest
from forkwise.errors import UserError

_CLIENT_CLOSED = 499  # an HTTP status that no client is left to read

_Parser = Callable[[bytearray], ChatRequest]


def chat_app(service: Service, name: str, key: str | None, max_bytes: int) -> FastAPI:
    parse = _request_parser(service.tasks)
    app = FastAPI(openapi_url=None)
    watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

    async def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2]
        if key and not secrets.compare_digest(given.encode(), key.encode()):
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HTTPException(401, "the API key is missing or wrong", challenge)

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
        chat, loop = await _read(request, max_bytes, parse), asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        def notify(event: Event) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(events.put_nowait, event)

        samplings = chat.samplings()
        pending = PendingRequest(chat.turns(), samplings, chat.stops(), notify, bool(chat.stream))
        try:
            service.submit(pending)
        except QueueFull:
            raise HTTPException(429, "the queue is full", {"Retry-After": "1"}) from None
        except UserError as error:
            raise _http_error(error) from None
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, pending)))
        watcher.add_done_callback(watchers.discard)
        reply = chat.response(name)
        if not chat.stream:
            while not reply.is_complete():
                reply.add(await _next_choice(events))
            return JSONResponse(reply.completion())
        first = await _next_choice(events)  # until then, a fault can still set the HTTP status
        include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        lines = _server_sent_events(_chunks(reply, first, events, include_usage))
        return StreamingResponse(lines, media_type="text/event-stream")

    return app


def _request_parser(tasks: Mapping[str, Row]) -> _Parser:
    """Choose how to read requests. A model takes tools if `calls` is the latest of its `tasks`."""
    if [*tasks][-1:] != [tool_calls.TASK]:
        return ChatRequest.model_validate_json
    lists_tools = tasks[tool_calls.TASK].get(tool_calls.LIST_TOOLS, True)
    return partial(ToolRequest.model_validate_json, context=lists_tools)


async def _read(request: Request, max_bytes: int, parse: _Parser) -> ChatRequest:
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
        return parse(body)
    except TimeoutError:
        late = f"the request took over {connections.PATIENCE_SECONDS:g} s to arrive"
        raise HTTPException(408, late, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise _http_error(None) from None
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"][:3])) or "the request"
        raise HTTPException(400, f"{field}: {fault['msg'].removeprefix('Value error, ')}") from None


async def _cancel_when_gone(request: Request, pending: PendingRequest) -> None:
    """Cancel a request when its client disconnects. After the reply, that changes nothing."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    pending.cancelled = True


async def _next_choice(events: asyncio.Queue[Event]) -> Choice:
    if not isinstance(event := await events.get(), Choice):
        raise _http_error(event)
    return event


def _http_error(event: Exception | None) -> HTTPException:
    if event is None:
        return HTTPException(_CLIENT_CLOSED, "the client has left")
    code = 502 if isinstance(event, RequestError) else 400 if isinstance(event, UserError) else 500
    return HTTPException(code, str(event))


async def _chunks(
    reply: ChatResponse, event: Event, events: asyncio.Queue[Event], include_usage: bool
) -> AsyncIterator[Row]:
    while isinstance(event, Choice):
        for chunk in reply.add(event):
            yield chunk
        if reply.is_complete():
            if include_usage:
                yield reply.usage_chunk()
            return
        event = await events.get()
    error = _http_error(event)
    yield error_body(error.status_code, error.detail)


async def _server_sent_events(rows: AsyncIterator[Row]) -> AsyncIterator[str]:
    async for row in rows:
        yield f"data: {json.dumps(row)}\n\n"
    yield "data: [DONE]\n\n"
