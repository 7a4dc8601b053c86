"""Running a program against its unit tests, in a child process with limits.

The limits contain accidents. They are no security sandbox: see `docs/code.md`.
"""

import marshal
import math
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from forkwise.errors import UserError

MAX_OUTPUT = 1 << 20  # bytes, of all that is printed and of each file

# CPU time is the real limit, so that a busy machine does not turn right answers into wrong ones.
WALL_FACTOR = 4

_START_SECONDS = 60
_TICK_MILLISECONDS = 50

# What -I isolates, but -I would also ignore PYTHONHASHSEED. -S leaves the standard library alone.
_FLAGS = ("-P", "-s", "-S", "-B", "-X", "utf8")
_CHILD = Path(__file__).with_name("execution_child.py")


class ExecutionResult(StrEnum):
    PASSED = "passed"
    FAILED = "failed"  # also at the limits on memory and file size, which raise in the program
    TOO_SLOW = "too_slow"  # in CPU time
    STALLED = "stalled"  # in wall-clock time
    TOO_MUCH_OUTPUT = "too_much_output"


def check_tests(tests: str) -> None:
    """Refuse tests that every program would pass, or none. This runs nothing."""
    if not re.search(r"\bassert\b", tests):
        raise UserError("the unit tests hold no assert statement")
    try:
        compile(tests, "<tests>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"the unit tests are not valid Python: {error}") from None


def run_side_by_side(
    jobs: Sequence[tuple[str, str]], concurrency: int, *, seconds: float, megabytes: int
) -> list[ExecutionResult]:
    """Run each program against its tests, on this rank's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    width = min(concurrency, len(jobs), (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    stop = threading.Event()

    def run(job: tuple[str, str]) -> ExecutionResult:
        return run_tests(*job, seconds=seconds, megabytes=megabytes, stop=stop)

    if width <= 1:
        return [*map(run, jobs)]
    with ThreadPoolExecutor(width) as pool:
        try:
            results = [*pool.map(run, jobs)]
        finally:
            stop.set()  # after Ctrl-C, this ends the programs that the pool would wait for
    stop.clear()
    # Under a container's CPU quota the others may have starved a right program, so it runs alone.
    pairs = zip(jobs, results, strict=True)
    return [run(job) if result is ExecutionResult.STALLED else result for job, result in pairs]


def run_tests(
    program: str, tests: str, *, seconds: float, megabytes: int, stop: threading.Event | None = None
) -> ExecutionResult:
    """Run `program`, and then `tests` with the names that it defined, unless `stop` is set."""
    # An exit code or a fixed word could come from the program. It does not know these.
    started, passed = (secrets.token_hex(16).encode() for _ in range(2))
    wall = seconds * WALL_FACTOR
    limits = (math.ceil(seconds), math.ceil(wall), megabytes << 20, MAX_OUTPUT)
    with (
        tempfile.TemporaryDirectory(prefix="forkwise-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as request,
    ):
        marshal.dump((program, tests, started, passed, limits), request)
        request.seek(0)
        with subprocess.Popen(
            [sys.executable, *_FLAGS, _CHILD, str(request.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[request.fileno()],
            cwd=folder,
            env=_environment(folder),
            start_new_session=True,
        ) as child:
            try:
                return _watch(child, started, passed, wall, stop or threading.Event())
            finally:
                # The child is not yet reaped, so its id cannot have gone to another process.
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def _environment(folder: str) -> dict[str, str]:
    # A fixed hash seed gives a program that depends on the order of a set one verdict.
    environment = {"HOME": folder, "TMPDIR": folder, "PYTHONHASHSEED": "0"}
    # The interpreters of a cluster's modules often cannot start without it.
    if libraries := os.environ.get("LD_LIBRARY_PATH"):
        environment["LD_LIBRARY_PATH"] = libraries
    return environment


def _watch(
    child: subprocess.Popen[bytes],
    started: bytes,
    passed: bytes,
    wall: float,
    stop: threading.Event,
) -> ExecutionResult:
    assert child.stdout is not None
    pipe = child.stdout.fileno()
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    output = bytearray()
    running = False
    deadline = time.monotonic() + _START_SECONDS
    while True:
        # Checked before the pipe is read, so that the child's last output is not missed. The end of
        # the pipe is no sign to wait for: a grandchild may hold it open.
        ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        late = time.monotonic() > deadline or stop.is_set()
        ready = poller.poll(0 if ended or late else _TICK_MILLISECONDS)
        chunk = os.read(pipe, MAX_OUTPUT) if ready else b""
        output += chunk
        if len(output) > MAX_OUTPUT + len(started) + len(passed):
            return ExecutionResult.TOO_MUCH_OUTPUT
        if passed in output[-len(chunk) - len(passed) :]:
            return ExecutionResult.PASSED
        if not running and started in output:
            running, deadline = True, time.monotonic() + wall
        elif late or (ended and not chunk):
            break
        elif ready and not chunk:
            time.sleep(0.001)  # The pipe is closed, and the child is about to end.
    if not running:
        reason = output.decode(errors="replace")[-2000:]
        raise RuntimeError(f"The process that runs unit tests did not start. {reason}".strip())
    ended_by = ended.si_status if ended and ended.si_code != os.CLD_EXITED else None
    if not ended or ended_by == signal.SIGALRM:
        return ExecutionResult.STALLED
    return ExecutionResult.TOO_SLOW if ended_by == signal.SIGXCPU else ExecutionResult.FAILED
