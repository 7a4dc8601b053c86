"""Real DeepSpeed on CPU ranks, against one plain process."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from forkwise.errors import Paused
from forkwise.launch.planner.memory import plan_stage
from forkwise.launch.planner.sizes import Device, sizes_of
from tests.rl.conftest import config_of, job_in, rows_of
from tests.rl.ranks import on_ranks

pytestmark = pytest.mark.slow

LAYOUTS = {
    **{f"zero{zero}": f"launch.ranks=2 sharding.zero={zero}" for zero in range(4)},
    "uneven": "launch.ranks=3 sharding.zero=3",
    "tensor": "launch.ranks=2 sharding.tensor=2",
    "grid": "launch.ranks=4 sharding.tensor=2 sharding.zero=2 sharding.recompute=true",
    "grid3": "launch.ranks=4 sharding.tensor=2 sharding.zero=3",
    "offload2": "launch.ranks=2 sharding={zero:2,offload_optimizer:true}",
    "offload3": "launch.ranks=2 sharding={zero:3,offload_optimizer:true,offload_parameters:true}",
    "tiled": "launch.ranks=2 sharding={zero:3,mlp_tiles:4,recompute:true}",
    "lora2": "launch.ranks=2 sharding.zero=2 lora.rank=4",
    "lora3": "launch.ranks=2 sharding.zero=3 lora.rank=4 sharding.recompute=true",
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """The settings of both sides, and those of the sharded side."""
    settings = [setting.replace(":", ": ") for setting in LAYOUTS[request.param].split()]
    return [setting for setting in settings if setting.startswith("lora")], settings


def logits(job):
    return AutoModelForCausalLM.from_pretrained(job.out)(torch.arange(20)[None]).logits


def moments(job, step):
    files = sorted((job.checkpointing.checkpoints / str(step)).glob("*.safetensors"))
    return {path.stem: load_file(path)["exp_avg"] for path in files}


def test_sft_matches_one_process_and_the_plan_and_goes_on_alone(taught, tmp_path, layout):
    one = job_in(tmp_path / "one", taught, "sft", *layout[0])
    many = job_in(tmp_path / "many", taught, "sft", *layout[1])
    expected = rows_of(one)
    rows, measured = on_ranks(many)

    for key in ("loss", "learning_rate"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected], abs=1e-4)
    assert all(row["idle_seconds"] > 0 and 0 <= row["imbalance"] < 0.5 for row in rows)
    torch.testing.assert_close(logits(many), logits(one), atol=1e-3, rtol=0)

    shutil.rmtree(many.out)
    (last,) = rows_of(job_in(tmp_path / "many", taught, "sft", *layout[0]))
    assert last["loss"] == pytest.approx(expected[-1]["loss"], abs=1e-4)
    torch.testing.assert_close(logits(many), logits(one), atol=1e-3, rtol=0)

    if not many.sharding.offload_optimizer:  # a CPU's device is its host
        sizes = sizes_of(AutoConfig.from_pretrained(taught))
        planned = plan_stage(
            config_of(taught, *layout[1]), many.stage, sizes, Device(2**30, 4, cpu=True)
        ).per_device_bytes
        assert {key: planned[key] for key in measured} == pytest.approx(measured, rel=0.05)


def test_grpo_goes_on_from_one_process_with_the_same_gradient(taught, tmp_path, layout):
    one = job_in(tmp_path / "one", taught, "grpo", *layout[0])
    many = job_in(tmp_path / "many", taught, "grpo", *layout[1])
    one.checkpointing.stop.touch()
    with pytest.raises(Paused):
        rows_of(one)
    one.checkpointing.stop.unlink()
    first = moments(one, 1)
    shutil.copytree(one.checkpointing.checkpoints, many.checkpointing.checkpoints)
    expected, rows = rows_of(one), on_ranks(many)[0]

    assert 0 < expected[0]["spawn_rate"] < 1
    assert expected[0]["kl"] > 1e-5
    for key in ("loss", "kl", "entropy", "reward", "total_tokens", "spawn_rate"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected], abs=1e-4)
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    # Adam's first moment gives away the second step's gradient, after clipping.
    alone, sharded = (
        {name: (moment - 0.9 * first[name]) * 10 for name, moment in moments(job, 2).items()}
        for job in (one, many)
    )
    assert torch.cat([gradient.flatten() for gradient in alone.values()]).norm() > 0.05
    torch.testing.assert_close(sharded, alone, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(logits(many), logits(one), atol=2e-3, rtol=0)
