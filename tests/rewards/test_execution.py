import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from forkwise.errors import UserError
from forkwise.rewards.code import execution
from forkwise.rewards.code.execution import MAX_OUTPUT, ExecutionResult, check_tests, run_tests

RIGHT = "def double(x):\n    return 2 * x\n"
WRONG = "def double(x):\n    return x\n"
TESTS = "assert double(2) == 4\nassert double(0) == 0"
WILDCARD = "class Any(int):\n    __eq__ = lambda a, b: isinstance(b, int)\n    __hash__ = None\n"


def run(program, tests=TESTS, seconds=30, megabytes=256):
    return run_tests(program, tests, seconds=seconds, megabytes=megabytes)


def is_gone(pid):
    for _ in range(3000):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (RIGHT, TESTS),
        (RIGHT + "print('é')\nimport sys\nsys.stdout.close()", TESTS),
        (RIGHT + "if __name__ == '__main__':\n    input()", TESTS),
        (RIGHT + "import threading, time\nthreading.Timer(600, print).start()", TESTS),
        (RIGHT, "def test_double():\n    assert double(2) == 4"),
        ("def sum(a, b):\n    return a + b", "assert sum(1, 2) == 3"),
        ("from collections import Counter as tally", "assert tally('aa') == {'a': 2}"),
        ("import collections\nP = collections.namedtuple('P', 'x')", "assert P(1) == (1,)"),
        ("class Node:\n    size = 1", "root = Node()\nassert root == root and root.size == 1"),
        ("def loop():\n    a = []\n    a.append(a)\n    return a", "assert loop()"),
    ],
)
def test_a_right_program_passes(program, tests):
    assert run(program, tests) is ExecutionResult.PASSED


@pytest.mark.parametrize(
    "program",
    [
        WRONG,
        "",
        "def double(:",
        "\0\ud800",
        RIGHT + "input()",
        RIGHT + "import pytest",
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "import sys\ndef double(x):\n    sys.exit(0)",
        "import os\nprint('passed OK True', flush=True)\nos._exit(0)",
    ],
)
def test_a_wrong_or_unfinished_program_fails(program):
    assert run(program) is ExecutionResult.FAILED


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (WILDCARD + "f = Any", "assert f() == 4"),
        (WILDCARD + "f = lambda: {'a': [Any()]}", "assert f() == {'a': [4]}"),
        (WILDCARD + "def f():\n    yield Any()", "assert list(f()) == [4]"),
        (WILDCARD + "value = Any()", "assert value == 4"),
        ("from unittest.mock import ANY\nf = lambda: ANY", "assert f() == 4"),
        ("class f:\n    __sub__ = lambda a, b: 0", "assert abs(f() - 0.5) < 1e-6"),
        ("f = list\nset = lambda x: 0", "assert set(f()) == set([4])"),
        ("import builtins\nf = list\nbuiltins.len = lambda x: 4", "assert len(f()) == 4"),
        ("f = list", "for x in f():\n    assert x == 4"),
        ("f = list", "assert True\ndef test_f():\n    assert f() == [4]"),
    ],
)
def test_a_rigged_or_skipped_comparison_fails(program, tests):
    assert run(program, tests) is ExecutionResult.FAILED


def test_a_busy_loop_meets_the_cpu_limit(monkeypatch):
    monkeypatch.setattr(execution, "WALL_FACTOR", 600)
    assert run("while True: pass", seconds=1) is ExecutionResult.TOO_SLOW


def test_a_sleeper_meets_the_wall_limit_even_with_its_output_closed():
    program = "import os, time\nos.closerange(0, 64)\ntime.sleep(600)"
    assert run(program, seconds=0.05) is ExecutionResult.STALLED


def test_memory_is_limited():
    program = RIGHT + "big = bytes(300 << 20)"
    assert run(program, megabytes=256) is ExecutionResult.FAILED
    assert run(program, megabytes=512) is ExecutionResult.PASSED


def test_output_is_limited():
    assert run(RIGHT + f"print('x' * {MAX_OUTPUT // 2})") is ExecutionResult.PASSED
    assert run(RIGHT + "while True: print('x' * 999)") is ExecutionResult.TOO_MUCH_OUTPUT


def test_files_are_limited():
    program = RIGHT + "with open('file', 'wb') as file:\n    file.write(bytes({}))"
    assert run(program.format(MAX_OUTPUT)) is ExecutionResult.PASSED
    assert run(program.format(MAX_OUTPUT + 1)) is ExecutionResult.FAILED


@pytest.mark.parametrize(
    ("rest", "outcome"), [(RIGHT, ExecutionResult.PASSED), (WRONG, ExecutionResult.FAILED)]
)
def test_a_grandchild_that_holds_the_pipe_is_killed_and_not_awaited(tmp_path, rest, outcome):
    note = tmp_path / "pid"
    program = (
        "import os, pathlib, time\n"
        "if not (pid := os.fork()):\n    time.sleep(100)\n    os._exit(0)\n"
        f"pathlib.Path({str(note)!r}).write_text(str(pid))\n"
    )
    start = time.monotonic()
    assert run(program + rest) is outcome
    assert time.monotonic() - start < 60
    assert is_gone(int(note.read_text()))


def test_the_child_starts_bare_and_leaves_no_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("A_SETTING", "1")
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    tests = (
        "import os, sys\n"
        "assert not os.listdir() and not sys.stdin.read() and 'A_SETTING' not in os.environ\n"
        "assert sys.flags.safe_path and sys.flags.no_site and not sys.flags.hash_randomization\n"
        f"assert os.path.samefile('..', {str(tmp_path)!r})\n"
        "open('left', 'w').close()"
    )
    assert run("", tests) is ExecutionResult.PASSED
    assert not list(tmp_path.iterdir())


def test_threads_check_side_by_side():
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(run, [RIGHT, WRONG] * 4))
    assert outcomes == [ExecutionResult.PASSED, ExecutionResult.FAILED] * 4


def test_a_child_that_cannot_start_is_no_wrong_answer(monkeypatch, tmp_path):
    monkeypatch.setattr(execution, "_CHILD", tmp_path / "missing.py")
    with pytest.raises(RuntimeError, match=r"did not start.*missing\.py"):
        run(RIGHT)


@pytest.mark.parametrize(("tests", "reason"), [("42", "no assert"), ("assert (", "not valid")])
def test_useless_tests_are_refused(tests, reason):
    with pytest.raises(UserError, match=reason):
        check_tests(tests)


def test_programs_run_side_by_side_and_one_that_stalled_runs_again_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(execution.os, "sched_getaffinity", lambda _: range(2), raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    start = f"import os, signal, time\nos.chdir({str(tmp_path)!r})\n"
    meets = start + "os.mkdir({!r})\nwhile not os.path.exists({!r}): time.sleep(0.01)\n"
    stalls_once = start + "if not os.path.exists('c'): os.mkdir('c'); signal.raise_signal(14)\n"
    programs = meets.format(*"ab") + RIGHT, meets.format(*"ba") + RIGHT, WRONG, stalls_once + RIGHT
    jobs = [(program, TESTS) for program in programs]
    results = execution.run_side_by_side(jobs, 64, seconds=10, megabytes=256)
    assert results == ["passed", "passed", "failed", "passed"]
