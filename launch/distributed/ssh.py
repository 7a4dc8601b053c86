"""Starting a run on the machines of a hostfile: one ssh connection for each rank.

Each connection is a shell that reads its commands from standard input. The variables therefore
stand on no command line, where any user could read a key, and in no file.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TextIO

from forkwise.errors import RankFailure, UserError
from forkwise.launch.distributed.env import LIFELINE
from forkwise.launch.distributed.forwarding import forwarded_variables
from forkwise.stdout import result_stream

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=60", "ServerAliveInterval=10", "LogLevel=INFO")
_LOGINS_AT_ONCE = 8  # past 10, sshd's default MaxStartups drops some, on a jump host too
_SSH_FAILED = 255
_READY = "forkwise is ready"
_ADVICE = {
    "Host key verification failed": "Run `ssh {}` once, to check and accept its key.",
    "Permission denied": "`ssh {}` must work without a password.",
}


def run_on_hosts(
    hosts: Mapping[str, int], port: int, arguments: Sequence[str], teacher_key: str | None = None
) -> int:
    """Log in for every rank, then start them all, and return rank 0's exit code.

    `teacher_key` names the variable that holds the teacher's key.
    """
    slots = [(host, local_rank) for host, count in hosts.items() for local_rank in range(count)]
    with tempfile.TemporaryDirectory() as logs, ExitStack() as connections:
        shells: list[_Shell] = []
        for rank, (host, _) in enumerate(slots):
            if rank >= _LOGINS_AT_ONCE:
                shells[rank - _LOGINS_AT_ONCE].wait_for_login()
            shells.append(connections.enter_context(closing(_Shell(host, Path(logs, str(rank))))))
        for shell in shells[-_LOGINS_AT_ONCE:]:
            shell.wait_for_login()
        for rank, (host, local_rank) in enumerate(slots):
            variables = forwarded_variables(rank, teacher_key) | {
                "RANK": str(rank),
                "WORLD_SIZE": str(len(slots)),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(hosts[host]),
                "MASTER_ADDR": slots[0][0].rpartition("@")[2],
                "MASTER_PORT": str(port),
                LIFELINE: "1",
            }
            shells[rank].start(variables, arguments, sys.stderr if rank else result_stream())
        return _watch(shells)


def _watch(shells: Sequence["_Shell"]) -> int:
    while (code := shells[0].ssh.poll()) in (None, _SSH_FAILED):
        for rank, shell in enumerate(shells):
            if (status := shell.ssh.poll()) == _SSH_FAILED:
                cause = shell.complaint() or "it was killed, or its connection broke"
                raise RankFailure(f"rank {rank} on {shell.host} is gone: {cause.rstrip('.')}")
            if rank and status:
                raise RankFailure(f"rank {rank} on {shell.host} exited with {status}")
        time.sleep(0.1)
    assert code is not None
    return code


class _Shell:
    """A shell on another machine, which becomes a rank. The rank ends when the connection does."""

    def __init__(self, host: str, log: Path) -> None:
        self.host, self._log = host, log
        self._relay: threading.Thread | None = None
        options = [f"-o{option}" for option in _OPTIONS]
        command = ["ssh", "-T", "-E", str(log), *options, host, "exec /bin/sh"]
        self.ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.ssh.stdin is not None
        assert self.ssh.stdout is not None
        self._input, self._output = self.ssh.stdin, self.ssh.stdout
        folder, python = shlex.quote(str(Path.cwd())), shlex.quote(sys.executable)
        self._send(f"cd {folder} && test -x {python} && echo {_READY} || exit")

    def wait_for_login(self) -> None:
        if any(_READY.encode() in line for line in self._output):  # a profile may print first
            return
        if self.ssh.wait() != _SSH_FAILED:
            raise UserError(
                f"{self.host} must have {Path.cwd()} and {sys.executable}, as this machine does"
            )
        said = self.complaint()
        advice = [text.format(self.host) for cause, text in _ADVICE.items() if cause in said]
        raise UserError(" ".join([f"ssh cannot log in to {self.host}:", said, *advice]))

    def start(self, variables: Mapping[str, str], arguments: Sequence[str], out: TextIO) -> None:
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        program = shlex.join([sys.executable, "-m", "forkwise", "run", "--", *arguments])
        self._send(f"export {exports}; exec {program}")
        self._relay = threading.Thread(target=self._copy_output, args=(out,), daemon=True)
        self._relay.start()

    def complaint(self) -> str:
        """Return the last lines of ssh's own messages, which are kept apart from the rank's."""
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        return " ".join(line for line in lines[-3:] if "Permanently added" not in line)

    def close(self) -> None:
        self.ssh.terminate()
        with suppress(BrokenPipeError):
            self._input.close()
        self.ssh.wait()
        if self._relay:
            self._relay.join()
        self._output.close()

    def _send(self, command: str) -> None:
        with suppress(BrokenPipeError):  # ssh has failed, which its exit code tells
            self._input.write(os.fsencode(command) + b"\n")
            self._input.flush()

    def _copy_output(self, out: TextIO) -> None:
        for line in self._output:
            print(line.decode(errors="replace"), end="", file=out, flush=True)
