import multiprocessing
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Importing the trainers takes longer than most of what tests do in other processes.
multiprocessing.set_forkserver_preload(["forkwise.launch.pipeline", "forkwise.rl.train"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def real_problems():
    """A folder of public problem files, which the repository does not carry."""
    if "FORKWISE_PROBLEMS" not in os.environ:
        pytest.skip("FORKWISE_PROBLEMS is not set")
    return Path(os.environ["FORKWISE_PROBLEMS"])
