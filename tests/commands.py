import json
import shutil
import socket
import sys
from dataclasses import dataclass

import pytest

from forkwise.cli.main import main
from forkwise.launch.tracking.tracker import Tracker

needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def call(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
        patch.setattr(sys, "argv", ["forkwise", *map(str, arguments)])
        main()
    return ended.value.code


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_stages(folder):
    return json.loads((folder / "summary.json").read_text())["stages"]


def stop_at(monkeypatch, folder, stage, step):
    log = Tracker.log_step

    def logging(tracker, *arguments, again):
        log(tracker, *arguments, again=again)
        if arguments[:2] == (stage, step) and not again:
            (folder / "stop").touch()

    monkeypatch.setattr(Tracker, "log_step", logging)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
