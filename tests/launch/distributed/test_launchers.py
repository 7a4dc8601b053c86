"""One recipe under each way of starting it. All hosts are this one."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.commands import call, free_port, read_rows, read_stages

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
NASTY = "a b'$(touch ran);`touch ran` \"%j"


@pytest.fixture(scope="module")
def recipe(smoke, tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "one.yaml"
    path.write_text(
        f"model: {{name: {smoke / 'model'}}}\n"
        "stages: {sft: {kind: sft, steps: 40, batch_size: 4, learning_rate: 1e-4}}\n"
        "threads: {max_tokens: 48}\neval: {problems: 2}\nwandb: {mode: disabled}\n"
    )
    return path


@pytest.fixture(scope="module")
def losses(recipe):
    assert call("run", recipe, f"run.dir={recipe.parent / 'alone'}") == 0
    return pytest.approx(losses_in(recipe.parent / "alone"), abs=1e-4)


def losses_in(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


def tool(folder, name, script):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / "bin" / name).chmod(0o755)


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's folder, and ends whatever is left of it afterwards."""
    started = []

    def start(*command, **variables):
        path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with (tmp_path / "log").open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": tmp_path, "start_new_session": True}
            started.append(subprocess.Popen([*map(str, command)], env=env | variables, **options))
        return started[-1]

    yield start
    print((tmp_path / "log").read_text())
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for(process, folder, pattern):
    while not any(folder.glob(pattern)):
        assert process.poll() is None
        time.sleep(0.01)


def assert_all_end(processes):
    deadline = time.monotonic() + 60

    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {} -m",
        "deepspeed --hostfile none --num_gpus 2 --master_addr 127.0.0.1 --master_port {} --module",
        "accelerate launch --multi_gpu --num_processes 2 --main_process_port {} -m",
    ],
    ids=lambda launcher: launcher.split()[0],
)
def test_a_launcher_gives_the_losses_of_one_process(recipe, losses, tmp_path, start, launcher):
    program, *options = launcher.format(free_port()).split()
    process = start(BIN / program, *options, "forkwise", "run", recipe, "sharding.zero=2")
    assert process.wait(300) == 0
    assert losses_in(tmp_path / "runs/one") == losses
    assert read_stages(tmp_path / "runs/one")[0]["sharding"]["ranks"] == 2
    assert (tmp_path / "log").read_text().count("The final model") == 1


@pytest.mark.parametrize("victim", ["a rank", "the command"])
def test_a_death_ends_every_process_and_one_rank_goes_on(recipe, losses, tmp_path, start, victim):
    settings = ["launch.ranks=2", "sharding.zero=3", "run.checkpoint_minutes=0"]
    process = start(BIN / "forkwise", "run", recipe, *settings)
    wait_for(process, tmp_path, "runs/one/stages/sft/checkpoints/[3-9]*")
    family = psutil.Process(process.pid).children(recursive=True)
    ranks = [child for child in family if "spawn_main" in " ".join(child.cmdline())]
    (ranks[1] if victim == "a rank" else process).kill()
    assert process.wait(60) == (1 if victim == "a rank" else -9)
    assert_all_end(family)

    before = read_rows(tmp_path / "runs/one/metrics.jsonl")[0]
    assert call("run", recipe, f"run.dir={tmp_path / 'runs/one'}") == 0
    assert losses_in(tmp_path / "runs/one") == losses
    assert read_rows(tmp_path / "runs/one/metrics.jsonl")[0] == before


@pytest.fixture
def two_hosts(tmp_path):
    """Network namespaces that reach only each other, and an `ssh` that enters them."""
    names = [f"forkwise-{uuid4().hex[:8]}" for _ in range(2)]

    def ip(arguments):
        return subprocess.run(["ip", *arguments.split()], capture_output=True).returncode

    try:
        if not shutil.which("ip") or any(ip(f"netns add {name}") for name in names):
            pytest.skip("cannot make network namespaces")
        if ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"):
            pytest.skip("cannot link network namespaces")
        for number, name in enumerate(names, 1):
            address = f"addr add 192.0.2.{number}/24 dev wire"
            assert not any(
                ip(f"-n {name} {c}") for c in (address, "link set wire up", "link set lo up")
            )
        # Like ssh, it passes on no variable and no signal, and the connection is a pipe.
        script = f"n=(- {' '.join(names)}); host=${{@: -2:1}}; exec 3<&0; cd /\n"
        script += 'ip netns exec ${n[${host##*.}]} env -i /bin/sh -c "${@: -1}" <&3 & wait $!'
        tool(tmp_path, "ssh", script)
        (tmp_path / "hosts").write_text("192.0.2.1 slots=1\n192.0.2.2 slots=1\n")
        yield
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")


def test_two_hosts_lose_one_and_then_complete(recipe, losses, tmp_path, start, two_hosts):
    settings = ["launch.hostfile=hosts", "sharding.zero=3", "run.checkpoint_minutes=0"]
    command = [BIN / "forkwise", "run", recipe, f"run.dir={NASTY}", *settings]
    process = start(*command, GLOO_SOCKET_IFNAME="wire")
    wait_for(process, tmp_path / NASTY, "stages/sft/checkpoints/[3-9]*")
    family = psutil.Process(process.pid).children(recursive=True)
    next(child for child in family if child.environ().get("RANK") == "1").kill()
    assert process.wait(60) == 1
    assert_all_end(family)

    assert start(*command, GLOO_SOCKET_IFNAME="wire").wait(300) == 0
    assert losses_in(tmp_path / NASTY) == losses
    assert read_stages(tmp_path / NASTY)[0]["sharding"]["ranks"] == 2
    assert not (tmp_path / "ran").exists()


def test_a_slurm_job_saves_on_the_warning_and_requeues(recipe, losses, tmp_path, start):
    """Slurm's commands are stand-ins; the script and the run are real."""
    tool(tmp_path, "sbatch", f'echo "$PWD/$1" > {tmp_path}/submitted')
    tool(tmp_path, "scontrol", f'[ $1 = show ] && echo 127.0.0.1 || echo "$@" >> {tmp_path}/asked')
    tasks = 'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@"'
    tool(tmp_path, "srun", f"shift; {tasks}; status=$?; wait; exit $status")
    settings = [f"run.dir={NASTY}", "launch.ranks=2", f"launch.port={free_port()}", "slurm.hours=2"]
    assert start(BIN / "forkwise", "run", recipe, *settings, "--submit").wait(120) == 0
    script = Path((tmp_path / "submitted").read_text().strip())
    assert {"--time=120", "--signal=B:USR1@1200", "--requeue"} < set(script.read_text().split())

    job = {"SLURM_NTASKS": "2", "SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "any"}
    process = start("bash", script, **job)
    wait_for(process, tmp_path / NASTY, "stages/sft/*/job.pickle")
    process.send_signal(signal.SIGUSR1)
    assert process.wait(300) == 0
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    assert (tmp_path / NASTY / "stages/sft/checkpoints/1").is_dir()

    assert start("bash", script, **job).wait(300) == 0
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    assert losses_in(tmp_path / NASTY) == losses
    assert not (tmp_path / "ran").exists()
