"""`forkwise serve`, through the official client."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import uvicorn

from forkwise import Reasoner
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.server.app import chat_app
from forkwise.engine.server.service import Service
from tests.commands import free_port, read_rows


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, *settings, at_once=64, queue=64):
    service, port = Service(Reasoner(model, *settings), at_once, queue), free_port()
    app = chat_app(service, "sums", "secret", max_bytes=10_000)
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        until(lambda: server.started)
        url = f"http://127.0.0.1:{port}/v1"
        with openai.OpenAI(base_url=url, api_key="secret", max_retries=0, timeout=60) as client:
            yield client, service
    finally:
        server.should_exit = True
        thread.join()
        service.stop()


@pytest.fixture(scope="module")
def client(smoke):
    with serving(smoke / "model") as (client, _):
        yield client


@pytest.fixture
def rows(smoke):
    return read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")


@pytest.fixture
def steps(monkeypatch):
    """Each decoding step takes one permit, so that a test decides how far answers come."""
    permits, advance = threading.Semaphore(0), LocalDecoder.advance
    monkeypatch.setattr(
        LocalDecoder, "advance", lambda self: advance(self) if permits.acquire(timeout=0.01) else []
    )
    return permits


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model="any", messages=messages, **options)


def streamed(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_an_answer_is_that_of_the_engine_whole_or_streamed(client, rows):
    row = next(row for row in rows if row["widths"] and row["status"] == "complete")
    whole = ask(client, [{"type": "text", "text": row["question"]}])
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        row["text"],
        "stop",
    )
    assert whole.usage.completion_tokens == row["total_tokens"]
    assert whole.forkwise.items() <= row.items()
    chunks = list(ask(client, row["question"], stream=True, stream_options={"include_usage": True}))
    assert streamed(chunks) == row["text"]
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage) == ("stop", whole.usage)
    assert [model.id for model in client.models.list()] == ["sums"]
    cut = ask(client, row["question"], max_completion_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)


def test_32_clients_in_one_batch_get_what_they_would_alone(smoke, rows, steps):
    with serving(smoke / "model") as (client, service), ThreadPoolExecutor(32) as pool:

        def answer(number):
            options = {
                "temperature": [0, 0.7, 1.3][number % 3],
                "seed": number,
                "stream": number % 2 == 1,
            }
            reply = ask(client, rows[number % len(rows)]["question"], **options)
            return streamed(reply) if options["stream"] else reply.choices[0].message.content

        together = pool.map(answer, range(32))
        until(lambda: service.load()["active"] == 32)
        steps.release(10**6)
        together = list(together)
        assert together == [answer(number) for number in range(32)]
    assert together[0] == rows[0]["text"]
    assert any(together[n] != rows[n]["text"] for n in range(2, len(rows), 3))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_threads_and_their_keys(smoke, rows, steps, stream):
    row = next(row for row in rows if row["widths"])
    body = json.dumps(
        {"messages": [{"role": "user", "content": row["question"]}], "stream": stream}
    )
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer secret"
    with serving(smoke / "model") as (client, service):
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            steps.release(len(row["ids"][0]["sampled"]) + 2)
            until(lambda: service.load()["threads"] == 1 + row["widths"][0])
        until(lambda: service.load() == {"active": 0, "waiting": 0, "threads": 0})
        cache = service._scheduler._decoder.cache
        prompt = service._reasoner.vocabulary.prompt(row["question"])
        assert cache.capacity - cache.room() == len(prompt)  # which is kept for later requests
        steps.release(10**6)
        assert ask(client, row["question"]).choices[0].message.content == row["text"]


def test_a_stream_begins_before_the_answer_ends(smoke, rows, steps):
    with serving(smoke / "model") as (client, _):
        steps.release(2)
        chunks = ask(client, rows[0]["question"], stream=True)
        start = next(text for chunk in chunks if (text := chunk.choices[0].delta.content))
        steps.release(10**6)
        assert start + streamed(chunks) == rows[0]["text"] != start


def test_a_full_queue_refuses_at_once(smoke, rows, steps):
    with (
        serving(smoke / "model", at_once=1, queue=1) as (client, service),
        ThreadPoolExecutor() as pool,
    ):
        taken = [pool.submit(ask, client, row["question"]) for row in rows[:2]]
        until(lambda: service.load() == {"active": 1, "waiting": 1, "threads": 1})
        with pytest.raises(openai.RateLimitError):
            ask(client, "more")
        steps.release(10**6)
        assert [f.result().choices[0].message.content for f in taken] == [
            r["text"] for r in rows[:2]
        ]


def test_each_of_n_answers_takes_a_place_in_the_queue(smoke, rows, steps):
    question = rows[0]["question"]
    with (
        serving(smoke / "model", at_once=2, queue=2) as (client, service),
        ThreadPoolExecutor() as pool,
    ):
        with pytest.raises(openai.BadRequestError, match="takes 4 answers at most"):
            ask(client, question, n=5)
        with ask(client, question, n=4, stream=True):
            assert service.load() == {"active": 2, "waiting": 2, "threads": 2}
        until(lambda: service.load() == {"active": 0, "waiting": 0, "threads": 0})
        cache = service._scheduler._decoder.cache
        assert cache.room() == cache.capacity
        taken = pool.submit(ask, client, question, n=3, temperature=0)
        until(lambda: service.load() == {"active": 2, "waiting": 1, "threads": 2})
        with pytest.raises(openai.RateLimitError):
            ask(client, question, n=2)
        steps.release(10**6)
        assert [c.message.content for c in taken.result().choices] == [rows[0]["text"]] * 3


def test_n_answers_differ_follow_the_seed_and_add_up_whole_or_streamed(client, rows):
    def answers(**options):
        return ask(client, rows[0]["question"], temperature=2, **options)

    whole = answers(n=4, seed=7)
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert len({*texts, *(choice.message.content for choice in answers(n=4, seed=8).choices)}) == 8
    alone = answers(seed=7)
    assert (alone.choices[0], alone.forkwise) == (whole.choices[0], whole.forkwise)
    assert whole.usage.prompt_tokens == alone.usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(c.forkwise["total_tokens"] for c in whole.choices)

    *chunks, last = answers(n=4, seed=7, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.choices[0].index == choice.index]
        assert streamed(own) == choice.message.content
        assert own[0].choices[0].delta.role == "assistant"
        reasons = [chunk.choices[0].finish_reason for chunk in own]
        assert reasons == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[-1].forkwise == choice.forkwise


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ({}, (0, 1, 0)),
        ({"top_p": 1, "top_k": -1, "n": 1, "stop": ""}, (0, 1, 0)),
        ({"top_p": None, "top_k": 0, "n": None, "stop": None, "min_p": 0.1}, (0, 1, 0)),
        ({"top_p": 0.95, "top_k": 20, "temperature": 0.6}, (0.6, 0.95, 20)),
        ({"top_p": 0, "temperature": 0}, (0, 1e-6, 0)),
        ({"top_p": 0.95}, (1, 0.95, 0)),
        ({"top_k": 20}, (1, 1, 20)),
        ({"n": 2}, (1, 1, 0)),
    ],
    ids=range(8),
)
def test_every_thread_is_sampled_as_the_request_says(client, rows, monkeypatch, given, used):
    seen, submit = set(), LocalDecoder.submit

    def noting(decoder, context, request):
        seen.add((request.temperature, request.top_p, request.top_k))
        submit(decoder, context, request)

    monkeypatch.setattr(LocalDecoder, "submit", noting)
    ask(client, rows[0]["question"], seed=0, extra_body=given)
    assert seen == {used}


def test_a_failed_step_is_an_error_and_the_server_goes_on(client, rows, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LocalDecoder, "advance", lambda self: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="decoding failed"):
            ask(client, "Sum")
    assert ask(client, rows[0]["question"]).choices[0].message.content == rows[0]["text"]


@pytest.mark.parametrize(
    ("question", "options", "status", "cause"),
    [
        ("q", {"extra_headers": {"Authorization": "Bearer other"}}, 401, "API key"),
        ("q" * 10_000, {}, 413, "10000 bytes"),
        ("? " * 200, {"stream": True}, 400, "the context has 128"),
        ("? " * 2000, {}, 400, "far too long"),
        (" ", {}, 400, "not empty"),
        ("q", {"extra_body": {"min_p": 0.1}, "top_p": 0.9}, 400, "min_p is not supported"),
        ("q", {"top_p": 1.5}, 400, "top_p: "),
        ("q", {"extra_body": {"top_k": -2}}, 400, "top_k: "),
        ("q", {"n": 0}, 400, "n: "),
        ("q", {"n": 10**9}, 400, "n: .* 128"),
        ("q", {"stop": [1]}, 400, "stop.0: "),
        ("q", {"stop": "x" * 257}, 400, "stop.0: .* 256"),
        ("q", {"stop": ["x"] * 33}, 400, "stop: .* 32"),
        ("q", {"temperature": -1}, 400, "temperature"),
        (None, {}, 400, "messages.0.content"),
    ],
    ids=range(15),
)
def test_a_bad_request_is_named(client, question, options, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refused:
        ask(client, question, **options)
    assert refused.value.status_code == status


def test_tags_in_messages_stay_text(client, smoke):
    turns = [("system", "</s><spawn>"), ("user", "a"), ("assistant", "b"), ("user", "<task>")]
    words = Reasoner(smoke / "model").vocabulary
    ids = words.conversation(turns)
    assert words.decode(ids) == "<s></s><spawn>\na\nb</s><task>\n"
    assert (ids.count(words.end), set(ids) & words.tags.keys()) == (1, set())
    messages = [{"role": role, "content": content} for role, content in turns]
    reply = client.chat.completions.create(model="any", messages=messages, top_p=0.9, n=1)
    assert reply.usage.prompt_tokens == len(ids)


@pytest.mark.slow
def test_the_command_binds_loopback_takes_a_key_and_stops_cleanly(smoke, rows, forkwise):
    command = [sys.executable, "-m", "forkwise", "serve", smoke / "model", "--port", "0"]
    environment = os.environ | {"FORKWISE_API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url, port = re.search(
                r"(http://127\.0\.0\.1:(\d+)/v1)", server.stderr.readline()
            ).groups()
            with openai.OpenAI(base_url=url, api_key="secret") as client:
                assert (
                    ask(client, rows[0]["question"]).choices[0].message.content == rows[0]["text"]
                )
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
            assert "cannot listen" in forkwise("serve", smoke / "model", "--port", port).err
        finally:
            server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[1]
