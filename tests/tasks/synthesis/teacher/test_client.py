import asyncio
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from forkwise.data.markup import spawn
from forkwise.errors import UserError
from forkwise.tasks.synthesis.teacher.replies import Fault
from tests.tasks.synthesis.mock_teacher import (
    Response,
    TeacherServer,
    completion,
    failure,
    mark_two_lines,
    streamed,
)
from tests.tasks.synthesis.teacher.support import (
    GOOD,
    KEY,
    NEVER,
    PADDING,
    PADS,
    PENS,
    SHOP,
    TOTAL,
    shops,
)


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
    of_solving = {Fault.UNJUDGED, Fault.UNREADABLE, Fault.UNSOLVED}
    assert result.dropped == dict.fromkeys({*Fault} - of_solving, 1)
    assert "; dropped 1 with a malformed rewrite;" in str(result)
    assert "HTTP 400 (the prompt is too long) for row 7" in caplog.text
    server.calls.clear()
    assert str(run(problems, retries=0)) == str(result)
    assert sorted(int(call.question) for call in server.calls) == [5, 5, 7, 8, 11]


def test_requests_run_at_once_up_to_the_limit(server, run):
    together = threading.Barrier(4, timeout=30)

    def script(call):
        together.wait()
        return completion(GOOD, delay=0.05)

    server.script = script
    assert run(shops(12), concurrency=4, retries=0).forked == 12
    assert server.most_at_once == 4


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


def test_a_reply_may_take_longer_than_the_timeout_while_it_streams(server, run):
    server.script = lambda call: streamed(GOOD, drip=0.08)
    start = time.monotonic()
    assert run([SHOP], timeout=1, retries=0).forked == 1
    assert time.monotonic() - start > 1


WHOLE = streamed(GOOD).body
NO_COMPLETIONS = [
    "<html>Sign in" + "!" * 9999,
    completion(GOOD).body[:-9],
    '{"error": "quota"}',
    '{"choices": []}',
    '{"choices": [{"message": {"content": 7}}]}',
    "null",
    WHOLE[: WHOLE.index("<spawn>")],
    "".join(WHOLE.splitlines(keepends=True)[:6]),
    "".join(WHOLE.splitlines(keepends=True)[:6]) + 'data: {"error": "died"}\n\ndata: [DONE]\n\n',
]


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        *((failure(status, "too long"), Fault.REFUSED) for status in (400, 403, 413, 422)),
        (streamed("The pens", "content_filter"), Fault.REFUSED),
        (completion(None), Fault.EMPTY),
        (streamed("", thinking="Hm."), Fault.EMPTY),
        (streamed("<think>Hm.</think>\n"), Fault.EMPTY),
        (streamed(GOOD, "length"), Fault.CUT_OFF),
        (streamed(GOOD, "abort"), Fault.UNANSWERED),
        (streamed(GOOD, broken=True), Fault.UNANSWERED),
        *((failure(status), Fault.UNANSWERED) for status in (429, 500, 502)),
        *((Response(body), Fault.UNANSWERED) for body in NO_COMPLETIONS),
    ],
)
@pytest.mark.parametrize("text", ["", SHOP.text], ids=["solving", "rewriting"])
def test_one_bad_row_is_dropped_and_asked_for_again_next_time(server, run, text, response, fault):
    def good(call):
        return SHOP.text if call.is_solving else GOOD

    server.script = lambda call: response if call.question == "1" else good(call)
    problems = [replace(problem, text=text) for problem in shops(2)]
    result = run(problems, retries=0)
    assert (result.forked, result.dropped) == (1, {fault: 1})
    assert run(problems, key_variable="FORKWISE_UNSET") == result  # a job that has no key
    server.calls.clear()
    server.script = good
    assert run(problems).forked == 2
    assert {call.question for call in server.calls} == {"1"}


def test_a_row_that_times_out_is_dropped(server, run, caplog):
    server.script = lambda call: completion(GOOD, delay=NEVER * (call.question == "0"))
    result = run(shops(4), timeout=1, retries=0)
    assert (result.forked, result.dropped) == (3, {Fault.UNANSWERED: 1})
    assert re.search(r"timed out on row 0.*teacher\.timeout", caplog.text)


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (failure(400, "unknown field top_k"), "HTTP 400 .unknown field top_k"),
        (failure(401, "bad key"), r"HTTP 401 \(bad key\).*key_variable"),
        (failure(403), "HTTP 403"),
        (failure(404, "no such model"), r"no such model.*teacher\.model"),
        (failure(429), r"HTTP 429.*teacher\.concurrency"),
        (failure(429, retry_after=NEVER), "HTTP 429"),
        (failure(503, "out of\nmemory"), r"HTTP 503 \(out of memory\)"),
        (Response("", 307, {"Location": "/elsewhere"}), "HTTP 307"),
        (Response(NO_COMPLETIONS[0]), "no chat completion .<html>Sign in"),
        (Response(NO_COMPLETIONS[-1]), "no chat completion.*died"),
    ],
)
def test_a_fault_of_the_service_stops_the_work_early(server, run, cache, response, said):
    server.script, server.health = lambda call: response, response
    with pytest.raises(UserError, match=said) as error:
        run(shops(500), concurrency=2, retries=1, top_k=5)
    assert "the same command goes on from that cache" in str(error.value)
    assert len(str(error.value)) < 800
    assert len({call.question for call in server.calls}) <= 3
    assert not list(cache.iterdir())
    # The check would pass if it left out what the server dislikes.
    assert (server.probes[0]["top_k"], server.probes[0]["messages"][0]["role"]) == (5, "system")


@pytest.mark.parametrize("last", [3, 29])
def test_a_server_that_goes_down_loses_nothing(server, run, last):
    server.script = lambda call: GOOD if int(call.question) < last else failure(503)
    server.health = failure(503)
    for _ in range(2):
        with pytest.raises(UserError, match="HTTP 503"):
            run(shops(30), concurrency=1, retries=0)
    server.calls.clear()
    server.script = mark_two_lines
    assert run(shops(30)).forked == 30
    assert sorted(int(call.question) for call in server.calls) == [*range(last, 30)]


def test_many_refusals_in_a_row_do_not_stop_a_healthy_server(server, run):
    server.script = lambda call: failure(400) if int(call.question) < 30 else GOOD
    result = run(shops(32), concurrency=4)
    assert (result.forked, result.dropped) == (2, {Fault.REFUSED: 30})


def test_many_unanswered_rows_stop_the_work_but_the_same_command_gets_further(server, run):
    server.script = lambda call: failure(504) if int(call.question) % 2 else GOOD
    with pytest.raises(UserError, match=r"left 11 of 22 requests unanswered.*HTTP 504"):
        run(shops(30), concurrency=1, retries=0)
    assert run(shops(30), concurrency=1, retries=0).dropped == {Fault.UNANSWERED: 15}


def test_an_unreachable_server_is_named(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        with pytest.raises(UserError, match=f"{url} cannot be reached"):
            run(shops(20), url=url, retries=0)


def test_only_the_sampling_that_is_set_is_sent_and_it_has_its_own_replies(server, run):
    run([SHOP])
    assert server.calls[0].body.keys() == {"model", "messages", "stream", "stream_options"}
    run([SHOP], max_tokens=70)
    assert len(server.calls) == 1  # a whole reply does not depend on its limit
    for sampling in ({"temperature": 0.0}, {"top_p": 0.9}, {"top_k": 20}):
        run([SHOP], max_tokens=70, **sampling)
        assert server.calls[-1].body == server.calls[0].body | sampling | {"max_tokens": 70}


@pytest.mark.parametrize(("limit", "asked"), [(None, [None, 60]), (40, [40, 80])])
def test_a_cut_off_reply_is_asked_for_with_twice_the_room(server, run, limit, asked):
    def script(call):
        room = call.body.get("max_tokens", 30)
        return GOOD if room >= 60 else streamed("The pens", "length", tokens=room)

    server.script = script
    assert [run([SHOP], max_tokens=limit).forked for _ in range(2)] == [1, 1]
    assert [call.body.get("max_tokens") for call in server.calls] == asked


def test_a_reply_that_used_all_its_room_is_asked_for_again_once_there_is_more(server, run):
    def script(call):
        room = call.body["max_tokens"]
        return GOOD if room >= 100 else streamed("The pens", "length", tokens=room)

    server.script = script
    assert [run([SHOP], max_tokens=limit).forked for limit in (10, 10, 20, 20, 50)] == [*[0] * 4, 1]
    assert [call.body["max_tokens"] for call in server.calls] == [10, 20, 20, 40, 50, 100]


def test_a_reply_stays_cut_off_where_the_server_has_no_more_room(server, run):
    server.script = lambda call: (
        failure(400) if "max_tokens" in call.body else streamed("a", "length")
    )
    assert run([SHOP]).dropped == {Fault.CUT_OFF: 1}


@pytest.mark.parametrize("again", [failure(400), streamed("a", "length", tokens=15)])
def test_a_reply_that_fills_the_servers_context_is_paid_for_once(server, run, again):
    first = streamed("a", "length", tokens=10)
    server.script = lambda call: again if call.body["max_tokens"] > 10 else first
    assert [run([SHOP], max_tokens=10).dropped for _ in range(2)] == [{Fault.CUT_OFF: 1}] * 2
    assert [call.body["max_tokens"] for call in server.calls] == [10, 20]


def test_new_and_cached_tokens_are_counted_apart(server, teaching, capsys):
    replies = [streamed(GOOD, tokens=7), streamed(GOOD, tokens=1500), completion(GOOD)]
    server.script = lambda call: replies[int(call.question)]
    teaching(shops(1))
    assert [*teaching(shops(3), concurrency=1).summary()] == [
        "forked 3 of 3 pieces",
        "2 new replies took 100 prompt and 1,500 completion tokens (1 with no count)",
        "1 cached replies had taken 100 prompt and 7 completion tokens",
    ]
    assert "sft threads 2/3 100+1,500 tokens, 0 failed" in capsys.readouterr().err


# The names under which release 0.1 cached its replies to these traces.
RELEASED = {
    "{}": "1689125f34244a5120b28dd9988cac05d1eeb7c8fce0b9f6113c732668079202",
    "Hm. " * 3000 + "{}": "bced5ca93b8f003240152e4f4cef78df882071120a9fff298b5e87a6e985f533",
    "<think>{}</think>22": "60d794413110609dac33fdf3eced989e6a1ef5e82a9886ad6a98c8a63d6b1144",
}


@pytest.mark.parametrize("form", RELEASED, ids=["short", "long", "thinking"])
def test_the_replies_of_the_first_release_are_found(run, cache, form):
    cache.mkdir()
    entry = {"format_version": 1, "text": form.format(GOOD), "finish_reason": "stop"}
    (cache / f"{RELEASED[form]}.json").write_text(json.dumps(entry))
    problem = replace(SHOP, text=form.format(SHOP.text))
    absent = {"url": "http://127.0.0.1:9/v1", "key_variable": "FORKWISE_UNSET"}  # nothing is sent
    assert run([problem], **absent).traces[0].text == form.format(GOOD)


def test_it_works_inside_a_notebooks_event_loop(run):
    async def cell():
        return run([SHOP])

    assert asyncio.run(cell()).forked == 1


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
    wrong = failure(401, f"{KEY} is wrong")
    replies = [streamed(f"{KEY} {GOOD}", thinking=KEY), failure(400, KEY), wrong]
    server.script = lambda call: replies[int(call.question)]
    run(shops(2), key_variable="TEACHER_KEY")
    server.health = wrong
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
from forkwise.configs.schema import Teacher
from tests.tasks.synthesis.teacher.support import shops, taught
assert "openai" not in sys.modules
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
try:
    taught(shops(9), Teacher(sys.argv[1], "big", concurrency=2, cache=sys.argv[2]))
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_stops_waiting_and_keeps_what_has_arrived(server, cache):
    replies = [GOOD, failure(429, retry_after=100), completion(GOOD, delay=NEVER)]
    server.script = lambda call: replies[int(call.question)]
    command = [sys.executable, "-c", INTERRUPTED, server.url, str(cache)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[4]) as child:
        try:
            deadline = time.monotonic() + 60
            while len(server.calls) < 3 and child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        finally:
            child.kill()
    assert len(list(cache.iterdir())) == 1
