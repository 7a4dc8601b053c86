"""The C library's allocator, set up for a process that trains."""

import ctypes
import os
import platform

# The options of mallopt(3). 32 MiB is the highest threshold for mapping that it takes.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_VARIABLE = "MALLOC_MMAP_THRESHOLD_"  # glibc's own, which the ranks' processes inherit


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, only to fault them in next step."""
    if _VARIABLE not in os.environ:
        _mallopt(_TRIM_THRESHOLD, 2**30)
        _mallopt(_MMAP_THRESHOLD, 2**25)


def return_freed_memory() -> None:
    """Map each large tensor apart. That is slower, but leaves no holes between them in the heap."""
    os.environ[_VARIABLE] = str(threshold := 2**20)
    _mallopt(_MMAP_THRESHOLD, threshold)


def _mallopt(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
