"""Spreading a merge's tensors over several devices, with a thread for each."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import torch

_Result = TypeVar("_Result")

_AHEAD = 2  # tensors for each device, so that a large one does not leave the other devices idle


def merge_devices(most: int | None = None) -> list[str]:
    """Name up to `most` of this machine's GPUs, or else its CPU."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())][:most] or ["cpu"]


def map_on_devices(
    work: Callable[[str, str], _Result], keys: Iterable[str], devices: Sequence[str]
) -> Generator[_Result, None, None]:
    """Yield `work(key, device)` in the order of the keys, running one at a time on each device."""
    if len(devices) == 1:
        yield from (work(key, devices[0]) for key in keys)
        return
    # torch loads its GPU solvers at their first use, which fails if two threads get there at once.
    torch.linalg.inv(torch.ones(1, 1, device=devices[0]))
    idle = SimpleQueue[str]()
    for device in devices:
        idle.put(device)

    def on_idle_device(key: str) -> _Result:
        device = idle.get()
        try:
            return work(key, device)
        finally:
            idle.put(device)

    pending = deque[Future[_Result]]()
    with ThreadPoolExecutor(len(devices)) as pool:
        for key in keys:
            pending.append(pool.submit(on_idle_device, key))
            if len(pending) == _AHEAD * len(devices):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
