"""Mapping a function over many items, on all cores once that is worth starting processes for."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any, TypeVar

from forkwise.console import progress_bar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CHUNK_ITEMS = 32
_CHUNKS_AHEAD = 3  # for each worker
_MAX_WORKERS = 32  # one process cannot feed more
_TRIAL_SECONDS = 1.0  # of work in this process, from which the rest is estimated
_WORKER_SECONDS = 15.0  # the least work for a worker, which may take 5 s to import a tokenizer

_log = logging.getLogger(__name__)

_pickled_function = b""  # in a worker


class _Worker(SpawnProcess):
    """A process that does not import the main module, which may be a script with no guard."""

    def start(self) -> None:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class _Context(SpawnContext):
    """Workers are not forked: a user's task may hold threads, sockets or a GPU."""

    Process = _Worker


def parallel_map(
    function: Callable[[_Item], _Result], items: Sequence[_Item], title: str
) -> Iterator[_Result]:
    """Yield what `map` would, and raise what it would. `title` names the progress bar.

    The work starts in this process. If much is left after a second, new processes take it over,
    each with a pickled copy of the function. What they fail at is done in this process again.
    """
    done, seconds, workers = 0, 0.0, 1
    while workers <= 1:
        if not (chunk := items[done : done + _CHUNK_ITEMS]):
            return
        began = time.monotonic()
        results = list(map(function, chunk))
        seconds += (time.monotonic() - began) * (done > 0)  # the first chunk pays for imports
        done += len(chunk)
        yield from results
        workers = _workers_for(seconds, done, len(items))
    rest = (items[at : at + _CHUNK_ITEMS] for at in range(done, len(items), _CHUNK_ITEMS))
    try:
        with progress_bar(title) as update:
            for result in _map_in_workers(function, rest, workers, chunk, results):
                done += 1
                update(done, len(items), f"in {workers} processes")
                yield result
        return
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    # If the fault lies in an item, this raises it, with the traceback of this process.
    yield from map(function, items[done : done + _CHUNK_ITEMS])
    _log.warning("%s: the workers failed, so one process does the rest (%s).", title, failure)
    yield from (function(items[at]) for at in range(done + _CHUNK_ITEMS, len(items)))


def _workers_for(seconds: float, done: int, total: int) -> int:
    """Choose the number of workers, given that `done` of `total` items took these seconds."""
    if seconds < _TRIAL_SECONDS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_WORKERS, int(seconds / done * (total - done) / _WORKER_SECONDS))


def _map_in_workers(
    function: Callable[[_Item], _Result],
    chunks: Iterator[Sequence[_Item]],
    workers: int,
    trial: Sequence[_Item],
    expected: list[_Result],
) -> Iterator[_Result]:
    """Map the chunks in order, once the workers have given the `expected` results for `trial`."""
    with ProcessPoolExecutor(workers, _Context(), _start, (pickle.dumps(function),)) as pool:
        trials = [pool.submit(_map_chunk, pickle.dumps(trial)) for _ in range(workers)]
        if any(each.result() != expected for each in trials):
            raise ValueError("their results are not those of the first process")
        futures = (pool.submit(_map_chunk, pickle.dumps(chunk)) for chunk in chunks)
        ahead = deque(islice(futures, _CHUNKS_AHEAD * workers))
        while ahead:
            yield from ahead.popleft().result()
            ahead.extend(islice(futures, 1))


def _start(pickled_function: bytes) -> None:
    global _pickled_function
    _pickled_function = pickled_function
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker with no traceback
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """Wait until the process that started this one has ended, and then end this one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@cache
def _function() -> Any:
    return pickle.loads(_pickled_function)


def _map_chunk(pickled_items: bytes) -> list[Any]:
    function = _function()  # first, since it may import the module that defines the items
    return list(map(function, pickle.loads(pickled_items)))
