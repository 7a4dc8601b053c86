"""Starting real sshd and Slurm, with every key, socket, log and state folder in a given folder."""

import os
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.commands import free_port
from tests.launch.distributed.launching import wait_until

NODES = {"node1": "127.0.0.1", "node2": "127.0.0.2"}  # as `run.sh` names them


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@contextmanager
def sshd(folder):
    """Serve both nodes, and put an `ssh` on the PATH that reads `folder/config`."""
    for name in ("host-key", "user-key"):
        output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name)
    port = free_port()
    # By default it drops logins at random past 10. Here it drops all of them, so a test can tell.
    (folder / "sshd_config").write_text(
        f"Port {port}\nHostKey {folder}/host-key\nAuthorizedKeysFile {folder}/user-key.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nMaxStartups 10\n"
        f"SetEnv HOME={folder}\n" + "".join(f"ListenAddress {at}\n" for at in NODES.values())
    )
    known = ",".join(f"[{node}]:{port}" for node in NODES)
    (folder / "known_hosts").write_text(f"{known} {(folder / 'host-key.pub').read_text()}")
    (folder / "config").write_text(
        f"Port {port}\nIdentityFile {folder}/user-key\nIdentityAgent none\nLogLevel QUIET\n"
        f"UserKnownHostsFile {folder}/known_hosts\n"
    )
    (folder / "bin").mkdir()
    client = shlex.join([shutil.which("ssh"), "-F", str(folder / "config")])
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    Path("/run/sshd").mkdir(exist_ok=True)  # `run.sh` gives the tests a /run of their own
    with (
        _running(folder, "sshd", "-D", "-e", "-f", folder / "sshd_config"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        wait_until(lambda: _listens(port), 60)
        yield


@contextmanager
def slurm(folder, *, gpus):
    """Run a cluster of two nodes. With `gpus`, a null device stands for one GPU on each."""
    port, munge = free_port(), folder / "munge"
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "SlurmctldPort": port,
        "SlurmUser": "root",
        "AuthInfo": f"socket={munge},cred_expire=10",  # a requeued job waits this long
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "MailProg": "/bin/true",
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmdPidFile": folder / "%n.pid",
        "PartitionName": "main Nodes=ALL Default=YES",
    } | ({"GresTypes": "gpu"} if gpus else {})
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, address in NODES.items():
        gres = "Gres=gpu:1" if gpus else ""
        lines.append(f"NodeName={node} NodeAddr={address} Port={free_port()} CPUs=2 {gres}")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n" if gpus else "")
    output("mungekey", "--keyfile", f"{munge}.key")
    files = [f"--{name}-file={munge}.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", str(folder / "slurm.conf")
        )
        stack.enter_context(_running(folder, "munged", "-F", "-f", f"--socket={munge}", *files))
        wait_until(munge.exists, 60)
        stack.enter_context(_running(folder, "slurmctld", "-D"))
        wait_until(lambda: _listens(port), 60)
        for node in NODES:
            stack.enter_context(_running(folder, "slurmd", "-D", "-N", node))
        wait_until(lambda: output("sinfo", "--noheader", "--format=%D %T") == "2 idle", 60)
        try:
            yield
        finally:
            output("scancel", "--me")
            wait_until(lambda: not output("squeue", "--noheader"), 60)


@contextmanager
def _running(folder, program, *arguments):
    path = folder / f"{program}.log"
    with path.open("a") as log:
        command = [shutil.which(program), *arguments]  # sshd insists on its full path
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        yield
    finally:
        process.kill()
        process.wait()
        print(path.read_text()[-3000:])


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
