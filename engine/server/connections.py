"""HTTP connections that a client cannot hold open by stalling."""

import asyncio

from fastapi import FastAPI
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 20.0
_SECONDS_TO_FINISH = 25  # for the answers under way, once the server is told to stop


def server_config(app: FastAPI) -> Config:
    return Config(
        app,
        http=_TimedConnection,
        ws="none",  # an upgrade would take the connection away from its timer
        log_level="warning",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )


class _TimedConnection(H11Protocol):
    """A connection that is dropped when its client is slow to send a request or to read a reply.

    uvicorn times only the silence after a reply, and a single byte ends that. Here the clock runs
    until a request's headers are whole, whatever arrives. The routes time the body.
    """

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._drop_if_stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._restart_timer()
        super().pause_writing()

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        answering = self.cycle is not None and not self.cycle.response_complete
        if self.flow.write_paused or not answering:
            self.transport.abort()  # `close` would wait for the client to read
