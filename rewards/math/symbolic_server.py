"""The process that holds math-verify and runs each comparison in a fork with limits.

It writes `true` once it is ready, then answers each line `[answer, gold]` with `true` or
`false`. It ends with its input, and so with its parent.
"""

import gc
import json
import logging
import os
import resource
import signal
import sys
import warnings

from forkwise.rewards.math import symbolic

# CPU time, so that a busy machine gives the same verdicts as an idle one.
CPU_SECONDS = 1.0
WALL_SECONDS = 60
MEMORY_BYTES = 2**30

_EQUAL, _UNEQUAL = 0, 3
# A fork forgets what it learns, so the parser's tables and sympy's lazy imports are filled here.
_WARM_UP = [
    (r"\frac{\sqrt{2}}{2} + 3\pi i", r"3i\pi + \frac{1}{\sqrt2}"),
    (r"(x+1)(x-2)", r"x^2 - x - 2"),
    (r"\sin^2 x + \cos^2 x", r"2^{0}"),
    (r"2y = 4x + 6", r"y = 2x + 3"),
    (r"(-\infty, 0.5] \cup (1, 2)", r"(1, 2) \cup (-\infty, \frac12]"),
    (r"\{1, -2\}", r"-2, 1"),
    (r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ -3 \end{pmatrix}"),
]


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    # Ignored and blocked signals are inherited, and would switch the limits off.
    needed = (signal.SIGPROF, signal.SIGALRM, signal.SIGCHLD)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, needed)
    for number in needed:
        signal.signal(number, signal.SIG_DFL)
    # The library's own prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    symbolic.configure()
    for answer, gold in _WARM_UP:
        if not symbolic.equal(answer, gold):
            raise RuntimeError(f"math-verify does not find {answer} equal to {gold}.")
    gc.freeze()
    # Forks inherit this limit. Set here, a failure to set it is an error and not a verdict.
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = MEMORY_BYTES if hard == resource.RLIM_INFINITY else min(MEMORY_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))

    print("true", file=replies)
    for line in sys.stdin:
        print(json.dumps(_equal_within_limits(*json.loads(line))), file=replies)


def _equal_within_limits(answer: str, gold: str) -> bool:
    child = os.fork()
    if child == 0:
        status = _UNEQUAL
        try:
            # With no handler these signals kill, even inside one long integer operation.
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(WALL_SECONDS)
            status = _EQUAL if symbolic.equal(answer, gold) else _UNEQUAL
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _EQUAL


if __name__ == "__main__":
    main()
