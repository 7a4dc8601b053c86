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
    """The file that a command prints its result to."""
    return _result.get(sys.stdout)


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Send whatever is not written to `result_stream()` to standard error.

    That takes in libraries, compiled code, child processes and the user's own task.
    """
    with ExitStack() as stack:
        # Exit hooks write later still. The one registered last runs first.
        stack.callback(atexit.register, _divert)
        stream = stack.enter_context(
            os.fdopen(os.dup(_STDOUT), "w", 1, sys.stdout.encoding, errors="backslashreplace")
        )
        stack.callback(os.dup2, stream.fileno(), _STDOUT)
        stack.callback(sys.stdout.flush)  # a library may have kept a reference to it
        stack.callback(ctypes.CDLL(None).fflush, None)  # C has a buffer of its own
        stack.callback(_result.reset, _result.set(stream))
        _divert()
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def _divert() -> None:
    sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)
