"""How the first process learns of trouble on another. The ranks themselves are stand-ins."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from forkwise.errors import RankFailure, UserError
from forkwise.launch.distributed import cluster
from forkwise.launch.distributed.env import LauncherEnv
from tests.commands import free_port


@pytest.fixture
def pair(monkeypatch):
    """The first process, the second, and the second's rank."""
    monkeypatch.setattr(cluster, "_TO_ANSWER", 1)
    monkeypatch.setattr(cluster, "RankProcess", lambda *_: rank)
    rank, address = Mock(ended=False, messages=Mock(return_value=[])), ("127.0.0.1", free_port())
    return *(cluster.Cluster(LauncherEnv(n, 2, n, 2, address, False, "0")) for n in range(2)), rank


def watch(first, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        first.check()
        time.sleep(0.02)


@pytest.mark.parametrize("error", [UserError("the disk is full"), RankFailure("rank 1 was killed")])
def test_another_ranks_failure_is_raised_by_the_first(pair, error):
    first, second, rank = pair
    with ThreadPoolExecutor() as pool:
        following = pool.submit(second.follow)
        try:
            first.announce(Path("job"))
            watch(first, 1.5)  # longer than a silent process is given
            rank.messages.side_effect = error
            with pytest.raises(type(error), match=str(error)):
                watch(first, 10)
        finally:
            first.dismiss()
        following.result()
    rank.kill.assert_called_once()


def test_a_process_that_falls_silent_ends_the_job(pair):
    first, second, rank = pair
    first.announce(Path("job"))
    rank.messages.side_effect = SystemExit  # it leaves without a word
    with pytest.raises(SystemExit):
        second.follow()
    with pytest.raises(RankFailure, match="rank 1 does not answer"):
        watch(first, 10)
