"""The verdicts in answer_cases.jsonl, and those in this file, are model-labelled."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from forkwise.data.answers.extraction import MAX_ANSWER_CHARS
from forkwise.rewards import is_correct
from forkwise.rewards.math import symbolic_client

TOWER = "9^{9^{9^{9}}}"


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def box(answer: str) -> str:
    return rf"So it is $\boxed{{{answer}}}$."


def python(code: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-W", "error", "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def server_pid() -> int:
    symbolic_client.symbolically_equal.cache_clear()
    assert is_correct(box("1+1"), "2")
    assert symbolic_client._CLIENT.server
    return symbolic_client._CLIENT.server.process.pid


@pytest.mark.parametrize(
    "case", read_rows(Path(__file__).with_name("answer_cases.jsonl")), ids=lambda case: case["kind"]
)
def test_labelled_case(case: dict[str, Any]) -> None:
    assert is_correct(case["response"], case["gold"]) is case["correct"]


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        ("First 12, then 1,250.", "1250", True),
        ("First 12, then 1,250.", "12", False),
        ("It falls to -3.5 degrees", "-3.5", True),
        ("See pages 10-12", "-12", False),
        ("The chance is 3/4.", "0.75", True),
        ("About 40 thousand people", "40", False),
        ("#### Step 1\nAdd them to get 58.", "58", True),
        ("#### 58\nThat took 3 steps.", "58", True),
        ("The answer is 58 apples, out of 140.", "58", True),
        ("The answer is $58. It took 3 steps.", "58", True),
        ("The answer is 23 + 35 = 58 apples.", "58", True),
        ("The answer is not 58.", "58", False),
        ("Final answer: 8 or 9", "9", False),
        ("Final answer: 8 or 9", "8", False),
        ("Final answer: 8 apples or 9 apples", "8", False),
        ("Final answer: 8, maybe 9", "8", False),
        ("**Final Answer:**\n\\[\n2\\sqrt{3}\n\\]", r"\sqrt{12}", True),
        (r"The answer is $2\sqrt{3}$ because $x = 4$.", r"\sqrt{12}", True),
        ("Answer: Evelyn", r"\text{Evelyn}", True),
        (r"\boxed{17}. No, it is \boxed{17", "17", False),
        (r"\boxed{88}, in \boxed{} as asked", "88", True),
        (r"\boxed{24} missed a case, so \boxed{26}", "26", True),
        (r"\boxed{8} \boxed{9}", "9", False),
        (r"\boxed{8}. Or maybe \boxed{9}", "9", False),
        (r"\boxed{x = 8} or \boxed{x = 9}", "9", False),
        (r"\boxed{1} or \boxed{200}", "1200", False),
        (r"\boxed{0.5} or \boxed{\frac{1}{2}}", "0.5", True),
        (r"$\boxed{1}$ and $\boxed{-2}$", "-2,1", True),
    ],
)
def test_what_counts_as_the_answer(response: str, gold: str, correct: bool) -> None:
    assert is_correct(response, gold) is correct


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        ("27", "27.0", True),
        ("27", 27.0, True),
        ("27.0", 27, True),
        ("0", 0, True),
        ("0.0000001", 1e-7, True),
        ("0.333333", r"\frac{1}{3}", False),
        ("1.414214", r"\sqrt{2}", False),
        ("0.1 + 0.2", "0.3", True),
        ("1/0", "2/0", False),
        (r"\frac{\pi}{2^{2006}}", r"\frac{\pi}{2^{2007}}", False),
        (r"(1, 3^{-70})", r"(1, 3^{-71})", False),
        (r"\sqrt{3 + 2\sqrt{2}}", r"1 + \sqrt{2}", True),
        ("-5 i + 6", "6 - 5i", True),
        ("x = 1,000", "1000", True),
        ("1.8", r"1\frac{4}{5}", True),
        (r"35\%", "35", True),
        (r"35\%", "0.35", True),
        (r"35\%", r"0.35\%", False),
        (r"\$18.9", r"\$18.90", True),
        ("58 apples", "58", True),
        (r"2\pi \text{ cm}^2", r"2\pi", True),
        (r"40 \text{ thousand people}", "40000", True),
        ("40 million dollars", "40", False),
        (r"5 \text{ or more}", "5", False),
        ("2m", "2", False),
        ("3 ab", "3", False),
        ("C", r"\text{(C)}", True),
        (r"\text{East}", r"\text{east}", True),
        ("seat", r"\text{east}", False),
        ("52_{8}", "52_8", True),
        ("52_9", "52_8", False),
        ("[-2, 7]", r"x \in [-2,7]", True),
        ("x > 2", r"(2, \infty)", True),
        (r"1 - \sqrt{19}, 1 + \sqrt{19}", r"1 \pm \sqrt{19}", True),
        ("ab + 2a + 5b + 10", "(a+5)(b+2)", True),
        (r"\frac{\cos x}{\sin x}", r"\cot x", True),
        (r"\frac{1}{2} + ", r"\frac{1}{2}", False),
    ],
)
def test_what_counts_as_equal(answer: str, gold: str | float, correct: bool) -> None:
    assert is_correct(box(answer), gold) is correct


@pytest.mark.parametrize("gold", ["", " ", "$$", r"\text{}", None, float("nan")])
def test_an_empty_gold_is_never_matched(gold: Any) -> None:
    assert not is_correct(box(str(gold)), gold)
    assert not is_correct("", gold)


def test_the_limit_on_an_answers_length() -> None:
    assert is_correct(box("7".zfill(MAX_ANSWER_CHARS)), "7")
    assert not is_correct(box("7".zfill(MAX_ANSWER_CHARS + 1)), "7")


@pytest.mark.parametrize(
    "piece",
    ["word ", r"\boxed{", r"\boxed{}", r"\boxed{1} or ", "9", "1,", "#", " ", "answer is ", "{"],
)
def test_a_megabyte_is_read_quickly(piece: str) -> None:
    filler = piece * (2**20 // len(piece))
    started = time.process_time()
    assert not is_correct(filler, "7")
    assert is_correct(filler + "\nSo the total is \\boxed{7}", "7") is ("or " not in piece)
    assert time.process_time() - started < 3


def test_a_tower_is_wrong_and_the_server_goes_on() -> None:
    pid = server_pid()
    started = time.monotonic()
    assert not is_correct(box(TOWER), "81")
    # One second of CPU time, with room for a loaded machine.
    assert time.monotonic() - started < 10
    assert server_pid() == pid


def test_an_answer_is_not_run_as_python(tmp_path: Path) -> None:
    code = f"open('{tmp_path}/ran', 'w')"
    assert not is_correct(box(code), "1")
    assert not is_correct(box(rf"\text{{{code}}} + 1"), "1")
    assert list(tmp_path.iterdir()) == []


def test_threads_get_their_own_verdicts() -> None:
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: is_correct(box(f"{n} + {n % 2}"), n), range(12))
    assert list(verdicts) == [True, False] * 6


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_daemonic_worker(method: str) -> None:
    pid = server_pid()
    # Holding the lock stands for another thread that is in the middle of a check.
    with symbolic_client._CLIENT.lock, multiprocessing.get_context(method).Pool(1) as pool:
        verdicts = pool.starmap_async(is_correct, [(box("2^3"), "8"), (box("2^3"), "9")])
        assert verdicts.get(timeout=120) == [True, False]
    assert server_pid() == pid


def test_a_killed_server_is_replaced() -> None:
    pid = server_pid()
    os.kill(pid, 9)
    assert server_pid() != pid


def test_a_server_that_cannot_start_is_an_error(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "sympy.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(symbolic_client, "_CLIENT", symbolic_client._Client())
    with pytest.raises(RuntimeError, match="a broken install"):
        is_correct(box("40 + 2"), "42")


def test_the_caller_stays_light_and_takes_its_server_with_it() -> None:
    result = python(
        "import os, sys\n"
        "from forkwise.rewards import is_correct\n"
        "from forkwise.rewards.math import symbolic_client\n"
        "assert is_correct('#### 1,000', '1000.0') and not is_correct('#### 3', '1/3')\n"
        "assert symbolic_client._CLIENT.server is None\n"
        "assert is_correct('#### 2^3', '8')\n"
        "assert not {'sympy', 'math_verify', 'torch'} & set(sys.modules)\n"
        "print(symbolic_client._CLIENT.server.process.pid, flush=True)\n"
        "os._exit(0)\n"
    )
    assert (result.returncode, result.stderr) == (0, "")
    deadline = time.monotonic() + 20
    while is_running(int(result.stdout)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid: int) -> bool:
    try:
        # A zombie has no command line, and in a container nobody may reap it.
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_math_verify_still_needs_its_workarounds() -> None:
    result = python(
        "from math_verify import parse, verify\n"
        "pairs = [('2', '2m'), ('1/3', '0.333333'), ('3^{-70}', '3^{-71}'), ('52_8', '52_9')]\n"
        "print([verify(parse(f'${a}$'), parse(f'${b}$')) for a, b in pairs])\n"
    )
    assert result.stdout == "[True, True, True, True]\n"


def test_every_math500_gold_equals_itself() -> None:
    folder = os.environ.get("FORKWISE_PROBLEMS")
    if not folder:
        pytest.skip("FORKWISE_PROBLEMS is not set")
    golds = [row["answer"] for row in read_rows(Path(folder, "math500_test.jsonl"))]
    assert len(golds) == 500
    assert [gold for gold in golds if not is_correct(box(gold), gold)] == []
