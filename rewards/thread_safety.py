"""Watching a user's plain function, to tell whether its calls can safely overlap on threads.

Threads gain nothing unless a function waits. They would give it wrong results, with no error, if
it relies on signals, on variables that its calls share, or on having the machine to itself.
"""

import gc
import inspect
import sqlite3
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import chain, islice
from socket import socket
from subprocess import Popen
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

_WAITS = frozenset(
    {"sleep", "select", "poll.poll", "epoll.poll", "kqueue.control", "_SSLSocket.read"}
    | {f"socket.{name}" for name in ("connect", "recv", "recv_into")}
)
_SIGNALS = "uses signals, which work on the main thread alone"
_PROCESSES = "starts processes, which may share files or race a clock"
_HAZARDS = {
    **dict.fromkeys([("_signal", "alarm"), ("_signal", "setitimer")], _SIGNALS),
    **{("posix", name): _PROCESSES for name in ("fork", "system", "posix_spawn", "posix_spawnp")},
    ("_posixsubprocess", "fork_exec"): _PROCESSES,
    ("posix", "chdir"): "changes the working folder",
}
_ON_THREADS = _HAZARDS | {("_signal", "signal"): _SIGNALS}  # `asyncio.run` calls it on the main one
_CONNECTIONS = (socket, HTTPConnection, sqlite3.Connection, Popen)
# These may start a process once, as the OpenAI client does to name the platform in a header.
_SETUP = frozenset({"platform", "distro.distro", "ctypes.util", "importlib._bootstrap"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MAX_OBJECTS, _MAX_ITEMS = 10_000, 200  # bounds on the search, since a function may hold a data set


class Unsafe(BaseException):
    """Stops a call on a thread before it does what it may only do on the main thread."""


class Watch:
    """What the calls of one batch are seen to do."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.waits = False  # on the network, or in a sleep
        self.hazard = ""  # why the calls must not overlap
        inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
        # The function's own package is the user's, even if it is installed like a library.
        self._home = str(getattr(inner, "__module__", "")).partition(".")[0]
        self._reached = _reachable(function, self._home)
        if any(issubclass(type(value), _CONNECTIONS) for value, _ in self._reached):
            self.hazard = "shares one connection among its calls"

    def check_variables(self) -> None:
        for value, held in self._reached:
            if [*map(id, _held_by(value, self._home))] != [*map(id, held)]:
                self.hazard = self.hazard or "changes variables that its calls share"

    @contextmanager
    def observing(self, *, overlapping: bool) -> Iterator[None]:
        """Watch the built-in functions that this thread calls in the block."""
        hazards = _ON_THREADS if overlapping else _HAZARDS
        has_waited = False

        def observe(frame: FrameType, event: str, called: Any) -> None:
            nonlocal has_waited
            if event != "c_call":
                return
            if hazard := hazards.get((called.__module__, called.__name__)):
                callers = (
                    each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)
                )
                if hazard is _SIGNALS or _SETUP.isdisjoint(callers):
                    self.hazard = hazard
                    if overlapping:
                        raise Unsafe
            elif not has_waited and called.__qualname__ in _WAITS:
                self.waits = has_waited = True
                self.check_variables()  # now, since the call may put them back before it ends

        if sys.getprofile():  # a profiler is running, and could not be put back
            self.hazard = "runs under a profiler"
            yield
            return
        sys.setprofile(observe)
        try:
            yield
        finally:
            sys.setprofile(None)


def is_users(scope: Mapping[str, Any], home: str = "") -> bool:
    """Whether these are the globals of the user's own code, and not those of a library."""
    package, file = str(scope.get("__name__")).partition(".")[0], scope.get("__file__")
    if package in (home, "__main__"):
        return True
    is_library = not file or "-packages/" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_library and package != "forkwise"


def _reachable(function: object, home: str) -> list[tuple[object, list[object]]]:
    """List the objects that a function can reach by name, each with what it holds now."""
    found: dict[int, tuple[object, list[object]]] = {}
    pending = deque([function])
    while pending and len(found) < _MAX_OBJECTS:
        if id(value := pending.popleft()) not in found:
            found[id(value)] = value, (held := [*_held_by(value, home)])
            pending += held
    return [*found.values()]


def _held_by(value: Any, home: str) -> Iterable[object]:
    """What an object refers to. A library's objects, such as its clients, count as thread-safe."""
    kind = type(value)
    if issubclass(kind, dict):  # from the end, where it grows
        return chain.from_iterable(list(islice(reversed(dict.items(value)), _MAX_ITEMS)))
    if issubclass(kind, list | tuple | deque):
        return list(islice(reversed(value), _MAX_ITEMS))
    if issubclass(kind, set):
        return list(islice(value, _MAX_ITEMS))
    if kind in (partial, MethodType, CellType, staticmethod, classmethod):
        return gc.get_referents(value)
    if kind is FunctionType and is_users(value.__globals__, home):
        own = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return [*own, *map(value.__globals__.get, _names(value.__code__))]
    if kind is FunctionType:
        return [vars(value).get("__wrapped__")]
    is_class = issubclass(kind, type)
    module = (
        value if kind is ModuleType else sys.modules.get((value if is_class else kind).__module__)
    )
    if not is_users(getattr(module, "__dict__", {}), home):
        return ()
    if is_class or kind is ModuleType:
        return [*vars(value).values()]
    return [*kind.__mro__, getattr(value, "__dict__", None), *gc.get_referents(value)]


def _names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *chain.from_iterable(map(_names, inner))]
