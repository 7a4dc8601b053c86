"""`forkwise serve` lets go of clients that stall, and waits for answers that take long."""

import json
import select
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest
import uvicorn

from forkwise import Reasoner
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.server import connections
from forkwise.engine.server.app import chat_app
from forkwise.engine.server.service import Service
from tests.engine.server.test_serve import until

PATIENCE = 0.5
KEY = b"Authorization: Bearer secret\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n"
LONG = b"Content-Length: 9000\r\n\r\n{"


@pytest.fixture(scope="module")
def server(smoke):
    service = Service(Reasoner(smoke / "model"), 4, 4)
    config = connections.server_config(chat_app(service, "sums" * 10_000, "secret", 10_000))
    config.timeout_keep_alive = 3600  # so that only the timer under test closes anything
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setattr(connections, "PATIENCE_SECONDS", PATIENCE)
        running = uvicorn.Server(config)
        running.address = listener.getsockname()
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        until(lambda: running.started)
        yield running
        running.should_exit = True
        thread.join()
    service.stop()


@contextmanager
def connected(server, sent):
    with socket.create_connection(server.address) as client:
        client.sendall(sent)
        yield client


def read_until_closed(client, drip):
    received = b""
    with suppress(ConnectionError):
        for _ in range(600):
            if not select.select([client], [], [], PATIENCE / 10)[0]:
                client.sendall(drip)
            elif piece := client.recv(65536):
                received += piece
            else:
                break
        else:
            pytest.fail("the connection is still open")
    return received


@pytest.mark.parametrize("drip", [b"", b"a"], ids=["silent", "dripping"])
@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", b""),
        (POST + b"X-Half: ", b""),
        (POST + KEY + LONG, b"408"),
        (POST + LONG, b"401"),
        (POST + KEY + b"Content-Length: 99999\r\n\r\n", b"413"),
        (HEALTH[:-2] + LONG, b"200"),
        (HEALTH, b"200"),
        (HEALTH + POST + b"X-Half: ", b"200"),
    ],
    ids=["nothing", "header", "body", "no key", "large", "unread body", "kept", "second header"],
)
def test_a_client_that_stalls_is_dropped(server, sent, status, drip):
    with connected(server, sent) as client:
        assert read_until_closed(client, drip)[9:12] == status


def test_a_client_that_reads_nothing_is_dropped(server):
    models = b"GET /v1/models HTTP/1.1\r\nHost: x\r\n" + KEY + b"\r\n"
    answered = server.server_state.total_requests
    with connected(server, models * 800):  # 32 MB of replies, which no buffer holds
        until(lambda: server.server_state.total_requests > answered)
        until(lambda: not server.server_state.connections)


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_may_take_longer_than_a_request_may(server, monkeypatch, stream):
    advance, delays = LocalDecoder.advance, [2 * PATIENCE]

    def slowly(decoder):
        time.sleep(delays.pop() if delays else 0)
        return advance(decoder)

    monkeypatch.setattr(LocalDecoder, "advance", slowly)
    body = {"messages": [{"role": "user", "content": "Sum A 2^2 mod 11"}], "stream": stream}
    client = HTTPConnection(*server.address)
    client.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": "B secret"})
    assert b'"critical_path"' in client.getresponse().read()
    client.close()
