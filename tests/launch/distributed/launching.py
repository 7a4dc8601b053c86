"""What the tests of launchers, ssh and Slurm share."""

import sys
import time
from pathlib import Path

import psutil

from tests.commands import read_rows

BIN = Path(sys.executable).parent
NASTY = "a b'$(touch ran);`touch ran` \"%j"


def losses_in(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


def wait_for(process, folder, pattern):
    while not any(folder.glob(pattern)):
        assert process.poll() is None
        time.sleep(0.01)


def assert_all_end(processes):
    deadline = time.monotonic() + 60

    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
