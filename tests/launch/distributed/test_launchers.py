"""One recipe under each launcher on this machine. `tests/services` has ssh and Slurm."""

import psutil
import pytest

from tests.commands import call, free_port, read_rows, read_stages
from tests.launch.distributed.launching import BIN, assert_all_end, losses_in, wait_for

pytestmark = pytest.mark.slow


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
