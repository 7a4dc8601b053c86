"""Standard output, which holds a command's result and nothing else."""

import atexit
import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

_STDOUT, _STDERR = 1, 2

_result = ContextVar[TextIO]("result")


def result_stream() -> TextIO:
    """Return the stream that a command prints its result to."""
    return _result.get(sys.stdout)


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Send whatever is not written to `result_stream()` to standard error.

    That includes libraries, compiled code, child processes and the user's own task.
    """
    # Exit hooks run in reverse order, so these two enclose those that the command registers.
    at_exit = ExitStack()
    atexit.register(at_exit.close)
    try:
        with _diverted() as stream, redirect_stdout(sys.stderr):
            token = _result.set(stream)
            try:
                yield
            finally:
                _result.reset(token)
    finally:
        atexit.register(at_exit.enter_context, _diverted())


@contextmanager
def _diverted() -> Iterator[TextIO]:
    """Point the descriptor of standard output at standard error, and yield the real one."""
    _flush()
    with os.fdopen(os.dup(_STDOUT), "w", 1, sys.stdout.encoding, "backslashreplace") as stream:
        os.dup2(_STDERR, _STDOUT)
        try:
            yield stream
        finally:
            _flush()
            os.dup2(stream.fileno(), _STDOUT)


def _flush() -> None:
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)  # C has a buffer of its own
