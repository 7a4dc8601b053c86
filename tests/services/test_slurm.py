"""Jobs on a real Slurm cluster of two nodes."""

import time

import psutil
import pytest

from tests.commands import read_stages
from tests.launch.distributed.launching import NASTY, losses_in, wait_until
from tests.services.daemons import output, slurm

pytestmark = pytest.mark.services

TWO_NODES = ["launch.ranks=2", "slurm.nodes=2"]


@pytest.fixture
def gpus():
    return True


@pytest.fixture(autouse=True)
def cluster(tmp_path_factory, tmp_path, monkeypatch, gpus):
    monkeypatch.chdir(tmp_path)
    with slurm(tmp_path_factory.mktemp("slurm"), gpus=gpus):
        yield
    for log in tmp_path.rglob("slurm-*.out"):
        print(log.read_text())


def show(field):
    """One field of the cluster's only job."""
    return output("squeue", "--noheader", "--states=all", f"--Format={field}:100")


def while_queued(condition):
    def is_met():
        time.sleep(0.1)
        assert show("State") != "FAILED"
        return condition()

    wait_until(is_met)


def test_a_job_on_two_nodes_saves_on_the_warning_and_is_requeued(
    recipe, losses, tmp_path, forkwise
):
    folder, settings = tmp_path / NASTY, [*TWO_NODES, "sharding.zero=3", "slurm.hours=2"]
    result = forkwise("run", recipe, f"run.dir={NASTY}", *settings, "--submit")
    assert result.out == f"{folder}/slurm/job.sh\nSubmitted batch job 1\n"
    assert (show("TimeLimit"), show("tres-per-node")) == ("2:00:00", "gres:gpu:1")

    # Slurm looks at time limits every 30 seconds, so training is held still until it warns.
    while_queued(lambda: (folder / "metrics.jsonl").exists() and losses_in(folder))
    ranks = [p for p in psutil.process_iter(["cmdline"]) if "spawn_main" in str(p.info["cmdline"])]
    ranks = [rank for rank in ranks if "SLURM_JOB_ID" in rank.environ()]
    for rank in ranks:
        rank.suspend()
    assert sorted(rank.environ()["SLURMD_NODENAME"] for rank in ranks) == ["node1", "node2"]
    output("scontrol", "update", "JobId=1", "TimeLimit=20")
    wait_until((folder / "stop").exists, 90)
    output("scontrol", "update", "JobId=1", "TimeLimit=120")
    for rank in ranks:
        rank.resume()

    while_queued(lambda: show("RestartCnt") == "1")
    saved = len(losses_in(folder))
    assert 0 < saved < 40
    assert (folder / f"stages/sft/checkpoints/{saved}").is_dir()
    before = (folder / "metrics.jsonl").read_text()

    while_queued(lambda: show("State") == "COMPLETED")
    assert show("RestartCnt") == "1"
    assert (folder / "metrics.jsonl").read_text().startswith(before)
    assert losses_in(folder) == losses
    assert read_stages(folder)[0]["sharding"]["ranks"] == 2
    assert not [*tmp_path.rglob("ran")]


@pytest.mark.parametrize("gpus", [False])
def test_a_cluster_with_no_gpu_resource_takes_the_job(forkwise):
    result = forkwise("run", "smoke", *TWO_NODES, "--submit")
    assert result.code == 0, result.err
    wait_until(lambda: show("State") == "RUNNING", 60)
    assert (show("NumNodes"), show("tres-per-node")) == ("2", "N/A")


def test_a_refusal_gives_slurms_reason(forkwise):
    result = forkwise("run", "smoke", *TWO_NODES, "slurm.partition=other", "--submit")
    assert (result.code, "invalid partition specified: other" in result.err) == (2, True)
    assert "slurm.gpus" not in result.err

    two_on_a_node = ["run", "smoke", "launch.ranks=2", "--submit"]
    result = forkwise(*two_on_a_node)
    assert (result.code, "node configuration is not available" in result.err) == (2, True)
    assert forkwise(*two_on_a_node, result.err.split()[-1]).code == 0  # the setting that it advises
