import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from forkwise.configs.schema import Teacher, Threads
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.synthesis.synthesize import read_trace
from forkwise.tasks.synthesis.teacher.cache import TeacherReply
from forkwise.tasks.synthesis.teacher.rewriting import (
    Dropped,
    edit_share,
    instructions,
    rewrite,
    verify,
)
from tests.tasks.synthesis.mock_teacher import (
    Response,
    TeacherServer,
    completion,
    failure,
    mark_two_lines,
)

RULES = Threads(max_width=2, max_depth=1)
KEY = "sk-made-up-for-this-test"
NEVER = 600  # seconds

PENS = Branch("pens", "The pens cost 3*4 = 12.", "12")
PADS = Branch("pads", "The pads cost 2*5 = 10.", "10")
TOTAL = "In all, 12+10 = 22"
SHOP = Problem("What do they cost?", "22", text=f"{PENS.work}\n{PADS.work}\n{TOTAL}")
GOOD = spawn([PENS, PADS]) + TOTAL
PADDING = " Let me think about that once more." * 5


class LastNumber:
    def is_correct(self, response, problem):
        return re.findall(r"\d+", response)[-1:] == [problem.answer]


TASK = LastNumber()


def shops(count):
    return [replace(SHOP, question=str(n), source=f"row {n}") for n in range(count)]


def check(reply, problem=SHOP, rules=RULES):
    return verify(TASK, problem, TeacherReply(reply, "stop"), rules, max_change=0.4)


def distance(original, rewritten):
    return edit_share(*(read_trace(replace(SHOP, text=text)) for text in (original, rewritten)))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with TeacherServer() as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def run(server, cache):
    def run(problems, progress=None, **settings):
        settings = {"url": server.url, "model": "big", "cache": str(cache), **settings}
        return rewrite(TASK, problems, Teacher(**settings), RULES, progress)

    return run


def test_unusable_rewrites_are_dropped_by_reason_and_the_rest_keep_their_order(server, run, caplog):
    replies = [
        completion(GOOD, delay=0.2),
        GOOD.replace("</spawn>", ""),
        GOOD.replace("= 22", "= 23"),
        spawn([PENS, replace(PADS, work=PADS.work + PADDING)]) + TOTAL,
        spawn([PENS, PADS, PADS]) + TOTAL,
        completion(GOOD, "length"),
        spawn([PENS]) + PADS.work + TOTAL,
        failure(400, "the prompt is too long"),
        completion(None),
        "NO_THREADS",
        completion(GOOD, None),
        failure(504),
    ]
    server.script = lambda call: replies[int(call.question)]
    problems = shops(len(replies))
    result = run(problems, retries=0)
    assert [(p.question, p.text) for p in result.traces] == [
        ("0", GOOD),
        ("9", SHOP.text),
        ("10", GOOD),
    ]
    assert result.forked == 2
    assert result.dropped == dict.fromkeys(Dropped, 1) | {Dropped.REFUSED: 2}
    assert "; dropped 1 with a malformed rewrite;" in str(result)
    assert "row 7: HTTP 400 (the prompt is too long)" in caplog.text
    assert str(run(problems, retries=0)) == str(result)
    assert sorted(int(call.question) for call in server.calls[len(replies) :]) == [5, 7, 8, 11]


@pytest.mark.parametrize(
    "reply",
    [
        f"```\n{GOOD}\n```",
        f"Here it is:\n\n```xml\n{GOOD}\n```\nI hope that helps.",
        f"<think>Perhaps <spawn> and ``` and </think> here?</think>\n\n```text\n{GOOD}```\n",
        f"The template opened this.</think>{GOOD}",
        GOOD.replace("<task>pens<task>pads", "\n <task>pens</task>\n <task>pads</task>\n"),
        GOOD.replace("<return>", "\n<return>").replace("</thread>", "\n</thread>"),
    ],
)
def test_wrapping_and_layout_are_taken_off(reply):
    assert check(reply).text == GOOD


def test_echoed_marker_lines_are_taken_off(server, run):
    server.script = lambda call: (
        call.body["messages"][1]["content"].split("\n\n")[1].replace(SHOP.text, GOOD)
    )
    assert run([SHOP]).traces[0].text == GOOD


@pytest.mark.parametrize("own", ["<think>{}</think>22", "```\n{}\n```"])
@pytest.mark.parametrize("wrapper", ["{}", "<think>Hm.</think>{}", "````\n{}\n````"])
def test_a_trace_keeps_its_own_thinking_and_fences(own, wrapper):
    problem = replace(SHOP, text=own.format(SHOP.text))
    assert check(wrapper.format(own.format(GOOD)), problem).text == own.format(GOOD)


@pytest.mark.parametrize("reply", ["NO_THREADS.", "`NO_THREADS`", SHOP.text.replace("The", "Our")])
def test_with_nothing_independent_the_original_is_kept(reply):
    assert check(reply) == SHOP


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("I cannot help with that.", Dropped.WRONG),
        (spawn([PENS, Branch("all", PADS.work + TOTAL, "22")]), Dropped.WRONG),
        ("22", Dropped.TOO_FAR),
        (GOOD.replace("pens", "\ud83d"), Dropped.MALFORMED),
        (GOOD + "<join>", Dropped.MALFORMED),
        (re.sub(r"<return>\d+", "", GOOD).replace("spawn>", "race>"), Dropped.MALFORMED),
        (spawn([replace(PENS, work=GOOD, nested=True), PADS]) + TOTAL, Dropped.PAST_LIMITS),
        (spawn([PENS, replace(PADS, result=None)]) + TOTAL, Dropped.USELESS_THREAD),
        (spawn([PENS, replace(PADS, result=" ")]) + TOTAL, Dropped.USELESS_THREAD),
        (spawn([PENS, replace(PADS, work="")]) + PADS.work + TOTAL, Dropped.USELESS_THREAD),
    ],
)
def test_reasons(reply, reason):
    assert check(reply) is reason


def test_threads_need_return_nothing_when_the_parent_sees_their_work():
    reply = re.sub(r"<return>\d+", "", GOOD)
    assert check(reply, rules=replace(RULES, join="full")).text == reply


def test_tags_tasks_and_repeated_results_are_free_but_invented_and_lost_work_is_not():
    assert distance(SHOP.text, GOOD) == 0
    assert distance(SHOP.text, spawn([replace(PENS, task=PADDING), PADS]) + TOTAL) == 0
    inner = replace(PENS, work=spawn([PENS, PADS]), nested=True)
    assert distance(SHOP.text, spawn([inner, Branch("sum", TOTAL, "22")])) == 0
    assert distance(SHOP.text, spawn([replace(PENS, result=PADDING), PADS]) + TOTAL) > 0.5
    assert distance(SHOP.text + PADDING, GOOD) > 0.5
    hidden = [Branch(branch.work, "so", branch.result) for branch in (PENS, PADS)]
    assert distance(SHOP.text, spawn(hidden) + TOTAL) > 0.5


def test_a_long_trace_is_verified_quickly():
    rng = Random(0)
    halves = [" ".join(str(rng.randrange(10_000)) for _ in range(15_000)) for _ in range(2)]
    problem = replace(SHOP, text=" ".join([*halves, TOTAL]))
    reply = spawn([Branch("half", half.replace("77", "7"), "1") for half in halves])
    start = time.process_time()
    assert isinstance(check(reply + " " * 100_000 + TOTAL, problem), Problem)
    assert time.process_time() - start < 5


def test_the_prompt_follows_the_rules():
    plain = instructions(Threads(max_width=5, max_depth=1))
    other = instructions(Threads(max_width=3, max_depth=4, context="isolated", join="cache"))
    for phrase in ("2 to 5 tasks", "must not hold a block", "only what the threads return"):
        assert phrase in plain
        assert phrase not in other
    for phrase in ("2 to 3 tasks", "depth of 4", "stand alone", "write no <return>"):
        assert phrase in other
        assert phrase not in plain
    with pytest.raises(UserError, match="max_depth"):
        instructions(Threads(max_depth=0))


@pytest.mark.parametrize("join", ["results", "full"])
def test_the_example_in_the_prompt_passes_verification(join):
    rules = replace(RULES, join=join)
    *_, solution, reply = re.split(r"\n\nExample \w+:\n", instructions(rules))
    assert check(reply, replace(SHOP, text=solution), rules).text == reply


def test_a_question_cannot_close_its_delimiters_or_act_as_a_template(server, run):
    run([SHOP])
    earlier = server.calls[0].body["messages"][1]["content"]
    problem = replace(SHOP, question=earlier + " {rules} %s $x \\1", text="{0} <\\spawn> 22")
    run([problem])
    assert (server.calls[1].question, server.calls[1].solution) == (problem.question, problem.text)
    assert server.calls[1].body["messages"][0] == server.calls[0].body["messages"][0]


def test_a_trace_that_forks_already_is_not_sent(server, run):
    result = run([replace(SHOP, text=GOOD)])
    assert (result.traces[0].text, result.forked, server.calls) == (GOOD, 1, [])


def test_requests_run_at_once_up_to_the_limit(server, run):
    together = threading.Barrier(4, timeout=30)

    def script(call):
        together.wait()
        return completion(GOOD, delay=0.05)

    server.script = script
    seen = []
    assert run(shops(12), lambda *step: seen.append(step), concurrency=4, retries=0).forked == 12
    assert server.most_at_once == 4
    assert seen == [(done, 12) for done in range(13)]


def test_it_backs_off_and_honours_retry_after(server, run, caplog):
    replies = {
        "0": [failure(500, retry_after=None), failure(503, retry_after=None), GOOD],
        "1": [failure(429, retry_after=1), GOOD],
        "2": [completion(GOOD, broken=True), GOOD],
    }
    server.script = lambda call: replies[call.question][call.attempt]
    assert run(shops(3), retries=2).forked == 3
    waits = {
        row: [b.time - a.time for a, b in pairwise(c for c in server.calls if c.question == row)]
        for row in replies
    }
    # The client waits 0.5 s and then twice as long, less a jitter of up to a quarter.
    assert waits["0"][0] > 0.37
    assert waits["0"][1] > 0.74
    assert waits["1"][0] > 0.99
    assert waits["2"][0] > 0.37
    assert caplog.text.count("backing off") == 1


def test_a_slow_reply_times_out_and_is_asked_for_again(server, run):
    server.script = lambda call: completion(GOOD, delay=NEVER)
    with pytest.raises(UserError, match=r"timed out on row 0.*teacher\.timeout"):
        run(shops(1), timeout=0.1, retries=0)
    server.script = lambda call: completion(GOOD, delay=0 if call.attempt else NEVER)
    assert run([SHOP], timeout=0.3).forked == 1


@pytest.mark.parametrize(
    ("response", "attempts", "said"),
    [
        (failure(401, "bad key"), 1, r"HTTP 401 \(bad key\).*key_variable"),
        (failure(403), 1, "HTTP 403"),
        (failure(404, "no such model"), 1, r"no such model.*teacher\.model"),
        (failure(429), 3, r"HTTP 429.*teacher\.concurrency"),
        (failure(429, retry_after=NEVER), 1, "HTTP 429"),
        (failure(503, "out of\nmemory"), 3, r"HTTP 503 \(out of memory\) for row 0"),
        (Response("", 307, {"Location": "/elsewhere"}), 1, "HTTP 307"),
        (Response("<html>Sign in" + "!" * 9999), 1, "no chat completion .<html>Sign in"),
        (Response('{"error": "quota"}'), 1, "no chat completion.*quota"),
        (Response('{"choices": []}'), 1, "no chat completion"),
        (Response('{"choices": [{"message": {"content": 7}}]}'), 1, "no chat completion"),
        (Response("null"), 1, "no chat completion"),
    ],
)
def test_a_fault_of_the_endpoint_stops_the_work(server, run, cache, response, attempts, said):
    server.script = lambda call: response if call.question == "0" else Response("", delay=NEVER)
    with pytest.raises(UserError, match=said) as error:
        run(shops(50), concurrency=2, retries=2)
    assert "the same command goes on from that cache" in str(error.value)
    assert len(str(error.value)) < 800
    assert [call.question for call in server.calls if call.question != "1"] == ["0"] * attempts
    assert not list(cache.iterdir())


def test_a_row_that_always_times_out_is_dropped_and_asked_for_next_time(server, run, caplog):
    server.script = lambda call: completion(GOOD, delay=NEVER * (call.question == "0"))
    for _ in range(2):
        result = run(shops(4), concurrency=1, timeout=1, retries=0)
        assert (result.forked, result.dropped) == (3, {Dropped.UNANSWERED: 1})
    assert "timed out on row 0" in caplog.text
    server.script = lambda call: GOOD
    assert run(shops(4)).forked == 4


@pytest.mark.parametrize(
    ("failing", "sent", "kept"),
    [
        (range(0, 100, 20), 100, 95),
        (range(0, 100, 10), 51, None),  # more than one row in twenty
        (range(30, 100), 32, None),  # the server has broken down
        (range(96, 100), 98, 96),
    ],
)
def test_only_a_few_rows_may_stay_unanswered(server, run, failing, sent, kept):
    server.script = lambda call: failure(500) if int(call.question) in failing else GOOD
    with nullcontext() if kept else pytest.raises(UserError, match=f"500 .* row {failing[0]}"):
        assert run(shops(100), concurrency=1, retries=0).forked == kept
    assert len(server.calls) == sent


@pytest.mark.parametrize(
    "bad", [completion(GOOD, "length"), completion(None), " \n", "<think>Hm.</think>\n"]
)
def test_a_cut_off_or_empty_reply_is_asked_for_until_a_whole_one_comes(server, run, cache, bad):
    server.script = lambda call: bad if call.attempt < 2 else GOOD
    assert [run([SHOP]).forked for _ in range(4)] == [0, 0, 1, 1]
    assert (len(server.calls), len(list(cache.iterdir()))) == (3, 2)


def test_a_cache_with_cut_off_replies_serves_without_the_server_or_the_key(server, run, caplog):
    server.script = lambda call: completion(GOOD, "length" if call.question == "0" else "stop")
    result = run(shops(2))
    server.script = lambda call: failure(503)
    assert run(shops(2), retries=0) == run(shops(2), key_variable="FORKWISE_UNSET") == result
    assert caplog.text.count("going on with the replies") == 2


def test_an_unreachable_server_is_named(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        with pytest.raises(UserError, match=f"{url} cannot be reached"):
            run(shops(20), url=url, retries=0)


def test_when_every_row_is_refused_the_user_learns_why(server, run):
    server.script = lambda call: failure(400, "no system role")
    with pytest.raises(UserError, match=r"refused every request.*row 0.*no system role"):
        run(shops(3))


def test_a_rerun_asks_only_for_what_is_missing(server, run):
    server.script = lambda call: GOOD if int(call.question) < 3 else failure(500)
    with pytest.raises(UserError):
        run(shops(5), concurrency=1, retries=0)
    server.calls.clear()
    server.script = mark_two_lines
    seen = []
    result = run(shops(5), lambda *step: seen.append(step))
    assert sorted(call.question for call in server.calls) == ["3", "4"]
    assert (result.forked, seen) == (5, [(3, 5), (4, 5), (5, 5)])
    server.script = lambda call: failure(500)
    assert run(shops(5), key_variable="FORKWISE_UNSET") == result


def test_equal_requests_are_sent_once_and_another_model_or_server_is_asked_anew(server, run):
    assert run([SHOP, replace(SHOP, source="again")]).forked == 2
    run([SHOP], url=server.url + "/chat/completions/")
    run([SHOP], model="bigger")
    assert [call.body["model"] for call in server.calls] == ["big", "bigger"]
    with TeacherServer() as other:
        run([SHOP], url=other.url)
    assert len(other.calls) == 1


def test_damaged_entries_are_asked_for_again(server, run, cache):
    result = run(shops(6))
    entry = json.loads(next(cache.iterdir()).read_text())
    assert entry["format_version"] == 1
    changed = [json.dumps(entry | part).encode() for part in ({"format_version": 2}, {"text": 1})]
    for path, damage in zip(list(cache.iterdir()), [b'{"te', b"\xff", *changed], strict=False):
        path.write_bytes(damage)
    assert run(shops(6)) == run(shops(6)) == result
    assert (len(server.calls), len(list(cache.iterdir()))) == (10, 10)  # the damaged ones stay


def test_the_cache_may_be_under_home_and_must_be_writable(server, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"teacher\.cache: cannot write"):
        run([SHOP], cache="~/file/replies")
    assert not server.calls
    run([SHOP], cache="~/replies")
    assert len(list((tmp_path / "replies").iterdir())) == 1


@pytest.mark.parametrize("variable", [None, "TEACHER_KEY"])
def test_only_the_named_key_is_sent(server, run, monkeypatch, variable):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: private\nX-Api-Key: private")
    monkeypatch.setenv("TEACHER_KEY", KEY + "\n")
    run([SHOP], key_variable=variable)
    assert server.calls[0].headers.get("authorization") == (variable and f"Bearer {KEY}")
    assert "private" not in str(server.calls[0])


def test_a_key_that_the_server_repeats_goes_no_further(server, run, cache, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TEACHER_KEY", KEY)
    replies = [f"{KEY} {GOOD}", failure(400, KEY), failure(401, f"{KEY} is wrong")]
    server.script = lambda call: replies[int(call.question)]
    run(shops(2), key_variable="TEACHER_KEY")
    with pytest.raises(UserError, match=r"\[key\] is wrong") as error:
        run(shops(3), key_variable="TEACHER_KEY")
    stored = "".join(path.read_text() for path in cache.iterdir())
    assert KEY not in f"{error.value} {error.value.__cause__} {caplog.text} {stored}"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"url": None}, "needs teacher.url"),
        ({"model": None}, "needs teacher.model"),
        ({"model": " "}, "needs teacher.model"),
        ({"url": "ADDRESS/v1"}, "http or https"),
        ({"url": "ftp://ADDRESS"}, "http or https"),
        ({"url": "http://"}, "http or https"),
        ({"url": "http://127.0.0.256/v1"}, "http or https"),
        ({"url": "http://ADDRESSx/v1"}, "http or https"),
        ({"url": "http://[ADDRESS/v1"}, "http or https"),
        ({"url": "http://ADDRESS/v1\n"}, "http or https"),
        ({"url": f"http://me:{KEY}@ADDRESS/v1"}, "no user name"),
        ({"url": f"http://ADDRESS/v1?key={KEY}"}, "no user name"),
        ({"key_variable": "FORKWISE_UNSET"}, "FORKWISE_UNSET is empty or not set"),
        ({"key_variable": KEY}, "must name an environment variable"),
        ({"key_variable": "TWO_LINES"}, "holds a space"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_sent(server, run, monkeypatch, settings, said):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\n{KEY}")
    address = f"127.0.0.1:{server.server_port}"
    settings = {k: value and value.replace("ADDRESS", address) for k, value in settings.items()}
    with pytest.raises(UserError, match=said) as error:
        run([SHOP], **settings)
    assert KEY not in str(error.value)
    assert not server.calls


INTERRUPTED = """
import signal, sys
from tests.tasks.synthesis.test_teacher import RULES, TASK, Teacher, rewrite, shops
assert "openai" not in sys.modules
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
try:
    rewrite(TASK, shops(9), Teacher(sys.argv[1], "big", concurrency=2, cache=sys.argv[2]), RULES)
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_stops_waiting_and_keeps_what_has_arrived(server, cache):
    replies = [GOOD, failure(429, retry_after=100), completion(GOOD, delay=NEVER)]
    server.script = lambda call: replies[int(call.question)]
    command = [sys.executable, "-c", INTERRUPTED, server.url, str(cache)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3]) as child:
        try:
            deadline = time.monotonic() + 60
            while len(server.calls) < 3 and child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        finally:
            child.kill()
    assert len(list(cache.iterdir())) == 1
