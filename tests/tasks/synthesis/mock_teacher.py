"""A chat completions server on the loopback interface, which plays a teacher by a script."""

import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from forkwise.data.markup import Branch, spawn
from forkwise.tasks.synthesis.teacher.client import PROBE


@dataclass(frozen=True)
class Call:
    path: str
    headers: dict[str, str]  # names in lower case
    body: dict
    attempt: int  # how many equal requests came before
    time: float

    @property
    def is_solving(self) -> bool:
        return not self.body["messages"][-1]["content"].startswith("[question ")

    @property
    def question(self) -> str:
        return self.body["messages"][-1]["content"] if self.is_solving else self.section("question")

    @property
    def solution(self) -> str:
        return self.section("solution")

    def section(self, name: str) -> str:
        user = self.body["messages"][-1]["content"]
        code = re.match(r"\[question (\w+)\]", user)[1]
        return user.partition(f"[{name} {code}]\n")[2].partition(f"\n[end of {name} {code}]")[0]


@dataclass(frozen=True)
class Response:
    body: str
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0  # in seconds; it ends early when the server closes
    broken: bool = False  # the connection closes halfway through the body
    drip: float = 0  # seconds before each line of the body


def completion(text: str | None, finish_reason: str | None = "stop", **options) -> Response:
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return Response(json.dumps({"object": "chat.completion", "choices": [choice]}), **options)


def streamed(
    text: str, finish_reason="stop", *, thinking="", field="reasoning_content", tokens=10, **options
) -> Response:
    """A reply in events as OpenAI sends them, for 100 prompt tokens and `tokens` of its own."""
    deltas = [{"role": "assistant", "content": None}]
    for name, said in ((field, thinking), ("content", text)):
        deltas += [{name: said[at : at + 50]} for at in range(0, len(said), 50)]
    chunks = [{"choices": [{"delta": d, "finish_reason": None}], "usage": None} for d in deltas]
    chunks.append({"choices": [{"delta": {}, "finish_reason": finish_reason}]})
    chunks.append({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": tokens}})
    body = "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])
    return Response(body, headers={"Content-Type": "text/event-stream"}, **options)


def failure(status: int, message: str = "no", retry_after: float | None = 0.01) -> Response:
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Response(json.dumps({"error": {"message": message}}), status, headers)


def mark_two_lines(call: Call) -> str:
    """Makes threads of the first two lines of a solution. Each returns its last word."""
    lines = call.solution.split("\n", 2)
    if len(lines) < 3 or not all(line.strip() for line in lines):
        return "NO_THREADS"
    branches = [
        Branch(f"step {number}", line, line.split()[-1].rstrip("."), nested=True)
        for number, line in enumerate(lines[:2], 1)
    ]
    return spawn(branches) + lines[2]


class TeacherServer(ThreadingHTTPServer):
    """Use it in a `with` block. `script` turns a call into a reply's text or a whole `Response`.

    The client's check of the server's health gets `health`, and is listed in `probes`.
    """

    request_queue_size = 64

    def __init__(self, script: Callable[[Call], str | Response] = mark_two_lines) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls: list[Call] = []
        self.health, self.probes = completion("OK"), []
        self.most_at_once = 0
        self._at_once = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def __enter__(self) -> "TeacherServer":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self._closing.set()
        self.shutdown()
        self.server_close()

    def respond(self, path: str, headers: dict[str, str], body: dict) -> Response:
        if body["messages"][-1]["content"] == PROBE:
            self.probes.append(body)
            return self.health
        with self._lock:
            attempt = sum(call.body == body for call in self.calls)
            call = Call(path, headers, body, attempt, time.monotonic())
            self.calls.append(call)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            answer = self.script(call) if path == "/v1/chat/completions" else failure(404)
            response = streamed(answer) if isinstance(answer, str) else answer
            self._closing.wait(response.delay)
            return response
        finally:
            with self._lock:
                self._at_once -= 1


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        length = int(self.headers["Content-Length"])
        if len(request := self.rfile.read(length)) < length:
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.respond(self.path, headers, json.loads(request))
        body = response.body.encode()
        self.send_response(response.status)
        standard = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        for name, value in (standard | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        body = body[: len(body) // 2] if response.broken else body
        for line in body.splitlines(keepends=True) if response.drip else [body]:
            time.sleep(response.drip)
            self.wfile.write(line)

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client gave up waiting
            super().handle()

    def log_message(self, *_) -> None:
        pass
