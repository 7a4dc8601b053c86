"""The C library's allocator, set up for a process that trains."""

import ctypes
import platform

# The options of mallopt(3). 32 MiB is the highest threshold for mapping that it takes.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, only to fault them in next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_MMAP_THRESHOLD, 2**25)
