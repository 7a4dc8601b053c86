"""Standard output, which holds a command's result and nothing else."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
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
    original, kept = sys.stdout, os.dup(_STDOUT)
    divert_stdout()
    try:
        with (
            open(
                kept, "w", 1, original.encoding, errors="backslashreplace", closefd=False
            ) as stream,
            redirect_stdout(sys.stderr),
        ):
            token = _result.set(stream)
            try:
                yield
            finally:
                _result.reset(token)
    finally:
        original.flush()  # a library may have kept it
        os.dup2(kept, _STDOUT)
        os.close(kept)


def divert_stdout() -> None:
    """Point the descriptor of standard output at standard error."""
    os.dup2(_STDERR, _STDOUT)
