"""Three ways to wait for calls under a time-out. None lets a hung call hold up an exit."""

import asyncio
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any, Self, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Not SIGALRM, which users' code sets and cancels. A SIGURG that comes late is ignored by default.
_INTERRUPT = signal.SIGURG
_TICK_SECONDS = 0.1


class TimedOut(BaseException):
    """A call's time is up. It is no `Exception`, so that the call does not catch it by chance."""


def on_thread(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
    """Start a call on a daemon thread. Python would wait for the threads of a pool at its exit."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_loop(start: Callable[[], Awaitable[_Result]]) -> Future[_Result]:
    """Await what `start` returns on the process's one event loop, to which clients may bind."""

    async def run() -> _Result:
        return await start()

    return asyncio.run_coroutine_threadsafe(run(), _loop(os.getpid()))


def side_by_side(
    start: Callable[[_Item], Future[_Result]], items: Iterable[_Item], width: int, seconds: float
) -> Iterator[tuple[_Item, Future[_Result] | None]]:
    """Keep `width` calls going, and yield each as it ends. One that runs out of time gives None."""
    waiting = deque(items)
    running: dict[Future[_Result], tuple[_Item, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < width:
                item = waiting.popleft()
                running[start(item)] = item, time.monotonic() + seconds
            _, first_deadline = next(iter(running.values()))
            wait(running, max(first_deadline - time.monotonic(), 0), FIRST_COMPLETED)
            for future, (item, deadline) in list(running.items()):
                if (done := future.done()) or time.monotonic() >= deadline:
                    del running[future]
                    future.cancel()
                    yield item, future if done else None
    finally:
        for future in running:
            future.cancel()  # a thread cannot be stopped, and is left to itself


class Interrupter:
    """Raises `TimedOut` in a call on the main thread that takes too long, as Ctrl-C would."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline, self._over = seconds, math.inf, threading.Event()
        self._has_raised = False

    def __enter__(self) -> Self:
        self._previous = signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._watch, args=[threading.get_ident()], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        signal.signal(_INTERRUPT, self._previous or signal.SIG_DFL)

    def call(self, function: Callable[[], _Result]) -> _Result:
        self._deadline, self._has_raised = time.monotonic() + self._seconds, False
        try:
            result = function()
        finally:
            self._deadline = math.inf
        if self._has_raised:  # a bare `except` caught it, and what it returned is no result
            raise TimedOut
        return result

    def _watch(self, main: int) -> None:
        while not self._over.wait(min(self._seconds, _TICK_SECONDS)):
            if time.monotonic() > self._deadline:
                signal.pthread_kill(main, _INTERRUPT)

    def _interrupt(self, *_: object) -> None:
        if time.monotonic() > self._deadline:
            self._has_raised = True
            raise TimedOut


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`, whose usual pool has 32 threads at most and delays an exit."""

    submit = staticmethod(on_thread)


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start the loop on a thread of its own, which leaves alone any that a notebook runs."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the call's future has it too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
