"""Launches with a hostfile, through real ssh and sshd."""

import json
import os
import sys

import psutil
import pytest

from forkwise.errors import RankFailure, UserError
from forkwise.launch.distributed.ssh import run_on_hosts
from tests.commands import call, free_port, read_rows, read_stages
from tests.launch.distributed.launching import BIN, NASTY, assert_all_end, losses_in, wait_for
from tests.services.daemons import output, sshd
from tests.tasks.synthesis.mock_teacher import TeacherServer

pytestmark = pytest.mark.services

KEY = "sk-made-up-for-this-test"


@pytest.fixture(autouse=True)
def keys(tmp_path_factory, tmp_path, monkeypatch):
    """The folder of sshd's and ssh's files."""
    monkeypatch.chdir(tmp_path)
    with sshd(folder := tmp_path_factory.mktemp("sshd")):
        yield folder


@pytest.fixture
def each_rank(tmp_path, monkeypatch):
    """Has the ranks run a few lines in place of forkwise, which takes seconds to start."""

    def use(code):
        (tmp_path / "python").write_text(
            f"#!{sys.executable} -S\nimport json, os, sys, time\n{code}"
        )
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    return use


def test_two_hosts_with_a_teacher_lose_a_rank_and_then_complete(
    recipe, tmp_path, start, monkeypatch
):
    monkeypatch.setenv("TEACHER", KEY)
    (tmp_path / "hosts").write_text("node1 slots=1\nnode2 slots=1\n")
    with TeacherServer(lambda _: "NO_THREADS") as teacher:
        run = ["run", recipe, "stages.sft.traces=teacher", f"teacher.url={teacher.url}"]
        run += ["teacher.model=big", "teacher.key_variable=TEACHER", "teacher.cache=replies"]
        settings = ["launch.hostfile=hosts", "sharding.zero=3", "run.checkpoint_minutes=0"]
        command = [BIN / "forkwise", *run, f"run.dir={NASTY}", *settings]
        process = start(*command)
        wait_for(process, tmp_path / NASTY, "stages/sft/checkpoints/[3-9]*")
    assert {sent.headers["authorization"] for sent in teacher.calls} == {f"Bearer {KEY}"}
    everyone = [p.info | {"process": p} for p in psutil.process_iter(["cmdline", "environ"])]
    assert not [p for p in everyone if KEY in str(p["cmdline"])]
    remote = [p for p in everyone if "SSH_CONNECTION" in (p["environ"] or ())]
    remote = [
        p for p in remote if "MASTER_PORT" in p["environ"] or "spawn_main" in str(p["cmdline"])
    ]
    assert len(remote) >= 4  # two ranks, each with its worker
    next(p for p in remote if p["environ"].get("RANK") == "1")["process"].kill()
    assert process.wait(60) == 1
    assert "rank 1 on node2 is gone" in (tmp_path / "log").read_text()
    assert_all_end([p["process"] for p in remote])

    first = read_rows(tmp_path / NASTY / "metrics.jsonl")[0]
    assert start(*command).wait(600) == 0
    assert (tmp_path / "log").read_text().count("The final model") == 1
    assert read_rows(tmp_path / NASTY / "metrics.jsonl")[0] == first
    assert call(*run, "run.dir=alone") == 0
    assert losses_in(tmp_path / NASTY) == pytest.approx(losses_in(tmp_path / "alone"), abs=1e-4)
    assert read_stages(tmp_path / NASTY)[0]["sharding"]["ranks"] == 2
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if path.name == "ran" or KEY.encode() in path.read_bytes()]


def test_every_slot_starts_with_the_users_variables_and_only_rank_0_with_keys(
    each_rank, tmp_path, monkeypatch, capfd
):
    names = (
        "CUDA_VISIBLE_DEVICES LD_LIBRARY_PATH VLLM_USE_V1 HF_HUB_CACHE WANDB_PROJECT https_proxy"
    )
    shared = dict.fromkeys(
        [*names.split(), "TOKENIZERS_PARALLELISM", "FORKWISE_MY_OWN"], f"{NASTY}\né\\"
    )
    first = dict.fromkeys(["TEACHER", "HF_TOKEN", "WANDB_API_KEY"], "ours")
    withheld = dict.fromkeys(
        ["AWS_SECRET_ACCESS_KEY", "GITHUB_PAT", "HF_TOKEN2", "DATABASE_URL", "HOSTNAME", "HF_a-b"],
        "local",
    )
    for name, value in (shared | first | withheld).items():
        monkeypatch.setenv(name, value)
    each_rank(
        "json.dump([dict(os.environ), sys.argv], open(os.environ['RANK'] + '.json', 'w'))\n"
        "print('a result', flush=True)\n"
        "while os.environ['RANK'] == '0' and sum(os.path.getsize(name) > 0"
        " for name in os.listdir() if name.endswith('.json')) < 32: time.sleep(0.1)\n"
        "sys.exit(75 * (os.environ['RANK'] == '0'))"
    )
    assert run_on_hosts({"root@node2": 16, "node1": 16}, 1234, [NASTY], "TEACHER") == 75
    assert capfd.readouterr().out == "a result\n"
    for rank in range(32):
        got, arguments = json.loads((tmp_path / f"{rank}.json").read_text())
        ours = {name: got[name] for name in shared | first | withheld if name in got}
        assert ours == (shared if rank else shared | first)
        assert (got["LOCAL_RANK"], got["MASTER_ADDR"]) == (str(rank % 16), "node2")
        assert got["HOME"] != os.environ["HOME"]
        assert arguments[-1] == NASTY
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("UserKnownHostsFile /dev/null", "Host key verification failed. Run `ssh node2` once"),
        ("HostKeyAlias changed", "Host key for changed has changed"),
        ("User nobody", "Permission denied .* without a password"),
        ("Port {}", "Connection refused"),
    ],
    ids=["unknown key", "changed key", "no login", "no sshd"],
)
def test_a_failed_login_is_explained_and_starts_no_rank(each_rank, keys, tmp_path, fault, said):
    output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / "old")
    with (keys / "known_hosts").open("a") as known:
        known.write(f"changed {(keys / 'old.pub').read_text()}")
    config = keys / "config"
    config.write_text(f"Host node2\n{fault.format(free_port())}\nHost *\n{config.read_text()}")
    each_rank("open('started', 'w')")
    with pytest.raises(UserError, match=f"cannot log in to node2: .*{said}"):
        run_on_hosts({"node1": 1, "node2": 1}, 1234, [])
    assert not (tmp_path / "started").exists()


def test_a_machine_without_the_python_environment_is_named(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(UserError, match=r"node2 must have .* /no/such/python"):
        run_on_hosts({"node2": 1}, 1234, [])


@pytest.mark.parametrize(
    ("rank", "code", "said"),
    [
        (1, "sys.exit(3)", "rank 1 on node2 exited with 3"),
        (0, "os.kill(os.getpid(), 9)", "rank 0 on node1 is gone: it was killed"),
        (0, "os.kill(os.getppid(), 9)", "rank 0 on node1 is gone: .* connection broke"),
    ],
    ids=["exit", "signal", "connection"],
)
def test_a_rank_that_is_lost_is_named(each_rank, rank, code, said):
    each_rank(f"if os.environ['RANK'] == '{rank}': {code}\nsys.stdin.read()")
    with pytest.raises(RankFailure, match=said):
        run_on_hosts({"node1": 1, "node2": 1}, 1234, [])
