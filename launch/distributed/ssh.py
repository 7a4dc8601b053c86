"""Starting a run on the machines of a hostfile: one ssh connection for each rank."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from forkwise.errors import RankFailure
from forkwise.launch.distributed.env import LIFELINE
from forkwise.stdout import result_stream

_SSH = ("ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=10")
# Prefixes of the variables to forward. No secrets, since any user can read a command line.
_FORWARDED = ("NCCL_", "GLOO_", "OMP_", "PATH", "PYTHONPATH", "HF_HOME", "HF_HUB_OFFLINE")


def run_on_hosts(hosts: Mapping[str, int], port: int, arguments: Sequence[str]) -> int:
    """Start every rank, and return rank 0's exit code. A rank ends when its connection does."""
    connections: list[tuple[str, subprocess.Popen[bytes]]] = []
    try:
        for host, command in _commands(hosts, port, arguments):
            ssh = [*_SSH, host, command]
            connection = subprocess.Popen(ssh, stdin=subprocess.PIPE, stdout=result_stream())
            connections.append((host, connection))
        while (code := connections[0][1].poll()) is None:
            for rank, (host, connection) in enumerate(connections):
                if rank and connection.poll():
                    raise RankFailure(f"rank {rank} on {host} exited with {connection.returncode}")
            time.sleep(0.1)
        return code
    finally:
        for _, connection in connections:
            connection.terminate()
            connection.communicate()


def _commands(
    hosts: Mapping[str, int], port: int, arguments: Sequence[str]
) -> Iterator[tuple[str, str]]:
    slots = [(host, local_rank) for host, count in hosts.items() for local_rank in range(count)]
    forwarded = {key: value for key, value in os.environ.items() if key.startswith(_FORWARDED)}
    for rank, (host, local_rank) in enumerate(slots):
        variables = forwarded | {
            "RANK": rank,
            "WORLD_SIZE": len(slots),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": hosts[host],
            "MASTER_ADDR": slots[0][0].rpartition("@")[2],
            "MASTER_PORT": port,
            LIFELINE: 1,
        }
        exports = shlex.join(f"{key}={value}" for key, value in variables.items())
        program = shlex.join([sys.executable, "-m", "forkwise", "run", "--", *arguments])
        yield host, f"cd {shlex.quote(str(Path.cwd()))} && export {exports} && exec {program}"
