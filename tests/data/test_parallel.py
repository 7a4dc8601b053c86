import os
import subprocess
import sys
from functools import partial

import pytest

from forkwise.data import parallel
from forkwise.data.parallel import parallel_map

ITEMS = range(500)
UNGUARDED = """
from forkwise.data import parallel
parallel._workers_for = lambda *_: 2
print(sum(parallel.parallel_map(abs, range(100), "")))
"""


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(parallel, "_workers_for", lambda *_: 2)


class Square:
    """Its results are equal whichever process made them, and still tell which did."""

    def __init__(self, number):
        self.value, self.process = number**2, os.getpid()

    def __eq__(self, other):
        return self.value == other.value


def fails_from(first, number):
    if number >= first:
        raise ValueError(f"item {number}")
    return number


def dies_in_a_worker(parent, number):
    if number == 200 and os.getpid() != parent:
        os._exit(1)
    return number


def is_wrong_in_a_worker(parent, number):
    return number if os.getpid() == parent else -1


def test_little_work_starts_no_process():
    assert {square.process for square in parallel_map(Square, ITEMS, "")} == {os.getpid()}


def test_workers_are_as_many_as_the_work_and_the_cores_allow(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    counts = [parallel._workers_for(1.0, 100, total) for total in (200, 4600, 10**6)]
    assert counts == [0, 3, 8]


def test_workers_give_the_results_in_order(workers, caplog):
    squares = list(parallel_map(Square, ITEMS, ""))
    assert [square.value for square in squares] == [number**2 for number in ITEMS]
    assert squares[-1].process != os.getpid()
    assert caplog.text == ""


def test_workers_do_not_run_a_script_again(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, "100/100" in done.stderr) == ("4950\n", True), done.stderr


def test_the_first_error_is_raised_after_the_results_before_it(workers, caplog):
    results = []
    with pytest.raises(ValueError, match="item 150"):
        results.extend(parallel_map(partial(fails_from, 150), ITEMS, ""))
    assert (results, caplog.text) == (list(range(150)), "")


@pytest.mark.parametrize(
    "function",
    [
        partial(dies_in_a_worker, os.getpid()),
        partial(is_wrong_in_a_worker, os.getpid()),
        lambda n: n,
    ],
    ids=["dies", "differs", "does not pickle"],
)
def test_what_workers_cannot_do_is_done_here(workers, caplog, function):
    assert list(parallel_map(function, ITEMS, "")) == list(ITEMS)
    assert "one process does the rest" in caplog.text
