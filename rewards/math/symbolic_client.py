"""The client of `symbolic_server`. Each calling process starts its own server on first use."""

import atexit
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import lru_cache

# Longer than the server's own limit on a comparison, so only a stuck server reaches it.
_REPLY_SECONDS = 120


class _Server:
    def __init__(self) -> None:
        # A file, because a pipe that nobody drains would block the server.
        self.errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "forkwise.rewards.math.symbolic_server"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.errors,
                # A buffer has a lock, which a fork of this process could inherit held.
                bufsize=0,
                # Ctrl-C belongs to the caller.
                start_new_session=True,
            )
        except OSError:
            self.errors.close()
            raise
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self.requests, self.replies = self.process.stdin, self.process.stdout
        self.ready = False

    def ask(self, answer: str, gold: str) -> bool:
        self.ready = self.ready or self._reply()
        self.requests.write(json.dumps([answer, gold]).encode() + b"\n")
        return self._reply()

    def _reply(self) -> bool:
        # select.select fails on descriptors above 1023, which a training process may reach.
        poller = select.poll()
        poller.register(self.replies, select.POLLIN)
        if not poller.poll(_REPLY_SECONDS * 1000):
            raise TimeoutError(f"no reply in {_REPLY_SECONDS} s")
        line = self.replies.readline()
        if line not in (b"true\n", b"false\n"):
            self.errors.seek(0)
            errors = self.errors.read().decode(errors="replace")[-2000:]
            raise ChildProcessError(f"it replied {line!r}\n{errors}")
        return line == b"true\n"

    def close_files(self) -> None:
        for file in (self.requests, self.replies, self.errors):
            file.close()


class _Client:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.server: _Server | None = None

    def ask(self, answer: str, gold: str) -> bool:
        with self.lock:
            with suppress(OSError):  # The server may have been killed since: then try a new one.
                return self._ask_once(answer, gold)
            try:
                return self._ask_once(answer, gold)
            except OSError as error:
                raise RuntimeError(f"The math-verify process cannot be run: {error}") from error

    def _ask_once(self, answer: str, gold: str) -> bool:
        try:
            self.server = self.server or _Server()
            return self.server.ask(answer, gold)
        except BaseException:
            # After an interrupt too: the unread reply would answer the next question.
            self.stop()
            raise

    def stop(self) -> None:
        server, self.server = self.server, None
        if server:
            server.process.kill()
            server.process.wait()
            server.close_files()

    def reset_after_fork(self) -> None:
        """Leave the parent's server to the parent; an open copy of its pipe would keep it alive."""
        self.lock = threading.Lock()
        server, self.server = self.server, None
        if server:
            server.close_files()
            # Popen learns that the process is not its child, and so does not warn about it.
            server.process.poll()


_CLIENT = _Client()
atexit.register(_CLIENT.stop)
os.register_at_fork(after_in_child=_CLIENT.reset_after_fork)


# The rollouts of one problem tend to repeat a few answers.
@lru_cache(maxsize=4096)
def symbolically_equal(answer: str, gold: str) -> bool:
    """Whether math-verify finds two answers equal within the server's limits."""
    return _CLIENT.ask(answer, gold)
