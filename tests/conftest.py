import gc
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.commands import Result, call

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Importing the trainers takes longer than most of what tests do in other processes.
multiprocessing.set_forkserver_preload(["forkwise.launch.pipeline", "forkwise.rl.train"])


def pytest_collection_finish():
    gc.freeze()  # every trainer starts a full collection, which would walk all imported modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def real_problems():
    """A folder of public problem files, which the repository does not carry."""
    if "FORKWISE_PROBLEMS" not in os.environ:
        pytest.skip("FORKWISE_PROBLEMS is not set")
    return Path(os.environ["FORKWISE_PROBLEMS"])


@pytest.fixture
def forkwise(capfd):
    """Runs a command in this process."""
    return lambda *arguments: Result(call(*arguments), *capfd.readouterr())


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """The folder of one finished `smoke` run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("runs") / "smoke"
    assert call("run", "smoke", f"run.dir={folder}") == 0
    return folder


@pytest.fixture
def run(smoke, tmp_path):
    """A copy of `smoke`, for a test to change."""
    return shutil.copytree(smoke, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
