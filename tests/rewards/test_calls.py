"""How a user's function is called: side by side where that is safe, and never for ever."""

import asyncio
import functools
import logging
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
import requests

from forkwise.configs.schema import Reward
from forkwise.rewards import calls
from forkwise.rewards.calls import Call, Caller, Failure
from forkwise.rewards.waiting import on_thread
from tests.rewards.judges import judge_service, once_all_arrive


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(calls, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "*")


def run(function, count=8, caller=None, strict=False, **limits):
    caller = caller or Caller("mine", function, Reward(**limits))
    made = [Call("a test", functools.partial(function, n), lambda x: x) for n in range(count)]
    return caller.run(made, strict=strict)


def asks(url):
    def ask(number):
        reply = requests.post(url, json={"messages": [{"content": str(number)}]}, timeout=90)
        return int(reply.json()["choices"][0]["message"]["content"])

    return ask


def hidden(function):
    return lambda number: function(number)


@pytest.mark.parametrize(("form", "alone"), [("plain", 1), ("async", 0), ("hidden", 1)])
def test_64_calls_wait_together(form, alone):
    with judge_service(once_all_arrive(64 - alone, alone=alone)) as judge:
        ask = asks(judge.url)

        async def on_threads(number):
            return await asyncio.to_thread(ask, number)

        function = {"plain": ask, "async": on_threads, "hidden": hidden(on_threads)}[form]
        assert run(function, 64) == [*range(64)]
    assert len(judge.asked) == 64


def test_no_more_calls_overlap_than_the_concurrency():
    running, most = set(), []

    async def count(number):
        running.add(number)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(number)

    run(count, 20, concurrency=3)
    assert max(most) <= 3


@pytest.mark.parametrize("client", ["OpenAI", "AsyncOpenAI"])
def test_an_openai_client_serves_step_after_step_in_a_running_loop(client):
    import openai

    alone = client == "OpenAI"
    with judge_service(once_all_arrive(4, alone=alone)) as judge:
        made = getattr(openai, client)(base_url=judge.url, api_key="none", max_retries=0)

        def create(number):
            messages = [{"role": "user", "content": str(number)}]
            return made.chat.completions.create(model="judge", messages=messages)

        async def awaited(number):
            return await create(number)

        async def notebook_cell():
            caller = Caller("mine", function := create if alone else awaited, Reward())
            return [run(function, count, caller) for count in (4 + alone, 4)]

        _, second = asyncio.run(notebook_cell())
    assert [reply.choices[0].message.content for reply in second] == [*"0123"]
    assert len(judge.asked) == 8 + alone


def test_a_plain_function_that_runs_its_own_loop_overlaps():
    def threads(number):
        asyncio.run(asyncio.sleep(0.001))
        return threading.current_thread() is threading.main_thread()

    assert run(threads) == [True] + [False] * 7


def with_alarm(number, first=0):
    time.sleep(0.001)
    try:
        if number >= first:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
            signal.alarm(signal.alarm(0))
    except:  # noqa: E722
        return None
    return number


def with_a_global(number):
    global CURRENT
    CURRENT = number
    time.sleep(0.005)
    return CURRENT


def with_a_stack(number, first=0, stack=[]):  # noqa: B006
    if number < first:
        return time.sleep(0.001) or number
    stack.append(number)
    time.sleep(0.005 * (8 - number) if number % 2 else 0.001)
    return stack.pop()


class WithAnAttribute:
    def __call__(self, number):
        self.number = number
        time.sleep(0.005)
        return self.number


def with_a_process(path):
    def through_a_file(number):
        path.write_text(str(number))
        return int(subprocess.run(["cat", path], capture_output=True, check=True).stdout)

    return through_a_file


def with_a_database(connection):
    def query(number):
        time.sleep(0.001)
        try:
            return connection.execute("select ?", [number]).fetchone()[0]
        except sqlite3.Error:
            return None

    return query


UNSAFE = {
    "alarm": lambda _: with_alarm,
    "alarm in later calls": lambda _: functools.partial(with_alarm, first=3),
    "global": lambda _: with_a_global,
    "stack": lambda _: with_a_stack,
    "stack in later calls": lambda _: functools.partial(with_a_stack, first=2),
    "attribute": lambda _: WithAnAttribute(),
    "process": lambda folder: with_a_process(folder / "program"),
    "database": lambda _: with_a_database(sqlite3.connect(":memory:")),
}


@pytest.mark.parametrize("kind", UNSAFE)
def test_a_function_that_threads_would_break_gives_its_own_results(
    kind, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(calls, "_SLOW_SECONDS", -600)
    caller = Caller("mine", function := UNSAFE[kind](tmp_path), Reward())
    with caplog.at_level(logging.WARNING):
        assert [run(function, caller=caller) for _ in range(2)] == [[*range(8)]] * 2
    assert caplog.text.count("one call at a time, because it") == 1


def test_a_function_that_only_computes_stays_on_the_main_thread():
    assert set(run(lambda _: threading.current_thread())) == {threading.main_thread()}


def spins(number):
    while number == 1:
        pass
    return number


def swallows(number):
    signal.alarm(signal.alarm(0))
    try:
        time.sleep(600 * (number == 1))
    except:  # noqa: E722
        return 0
    return number


def sleeps(number):
    return time.sleep(600 * (number == 1)) or number


async def awaits(number):
    return await asyncio.sleep(600 * (number == 1), number)


@pytest.mark.parametrize("function", [spins, swallows, sleeps, awaits])
def test_a_hung_call_times_out_alone(function):
    first, hung, third = run(function, 3, timeout=0.5)
    assert (first, third, hung.timed_out) == (0, 2, True)
    assert "reward.timeout=0.5" in hung.message


def test_a_hung_call_times_out_for_a_caller_on_another_thread():
    outcomes = on_thread(run, sleeps, 3, timeout=0.5, concurrency=1).result()
    assert [isinstance(outcome, Failure) for outcome in outcomes] == [False, True, False]


def test_a_function_that_always_hangs_is_given_up_early():
    begun = []

    def hang(number):
        begun.append(number)
        time.sleep(600)

    assert all(isinstance(outcome, Failure) for outcome in run(hang, 500, timeout=0.01))
    assert len(begun) <= 12


def test_the_failures_of_one_group_cost_no_other_call():
    outcomes = run(lambda number: 1 / (number >= 16), 40)
    assert [isinstance(outcome, Failure) for outcome in outcomes] == [True] * 16 + [False] * 24


PROGRAM = """
import asyncio, functools, time
from forkwise.configs.schema import Reward
from forkwise.rewards.calls import Call, Caller

def plain(number):
    print("begun\\n" * (number == 2), end="", flush=True)
    time.sleep(600 * (number > 0))

async def awaited(number):
    await asyncio.to_thread(plain, number)

for function, seconds in ((awaited, 0.05), (plain, 600)):
    made = [Call("", functools.partial(function, n), str) for n in range(2 + (seconds > 1))]
    Caller("", function, Reward(timeout=seconds)).run(made, strict=False)
"""


def test_ctrl_c_ends_a_process_whose_calls_hang():
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], preexec_fn=restore, **pipes) as child:
        try:
            assert child.stdout.readline() == b"begun\n"
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()
