"""llama.cpp's server on the loopback interface."""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import torch

_HOST = "127.0.0.1"
_SECONDS = 600  # to start, or to answer

Complete = Callable[..., Any]  # takes and returns the fields of /completion


class LlamaServer(NamedTuple):
    url: str
    key: str
    complete: Complete


@contextmanager
def serving(weights: Path, *flags: object) -> Iterator[LlamaServer]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    key, opener = secrets.token_hex(), build_opener(ProxyHandler({}))

    def complete(**fields: Any) -> Any:
        headers = {"Authorization": f"Bearer {key}"}
        request = Request(f"http://{_HOST}:{port}/completion", json.dumps(fields).encode(), headers)
        with opener.open(request, timeout=_SECONDS) as response:
            return json.load(response)

    command = [
        *("llama-server", "--model", weights, "--host", _HOST, "--port", port, "--api-key", key),
        *("--threads", torch.get_num_threads(), "--offline", *flags),
    ]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + _SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    complete(prompt=[3], n_predict=1)
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{''.join(log.readlines()[-5:])}")
            yield LlamaServer(f"http://{_HOST}:{port}/v1", key, complete)
        finally:
            server.kill()
