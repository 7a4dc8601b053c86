"""DeepSpeed's bfloat16 mode on CPU ranks: small updates reach the float32 masters, and stay."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.merge import write_merge
from forkwise.merge.tensors import MergePlan
from tests.rl.conftest import job_in, rows_of
from tests.rl.ranks import on_ranks

pytestmark = pytest.mark.slow

RATE = 1e-6
LAYOUTS = {
    "zero0": ["launch.ranks=2"],
    "zero2": ["launch.ranks=2", "sharding={zero: 2, mlp_tiles: 2}"],
    "zero3": ["launch.ranks=3", "sharding={zero: 3, recompute: true}"],
    "tensor": ["launch.ranks=2", "sharding={zero: 1, tensor: 2}"],
    "offload": ["launch.ranks=2", "sharding={zero: 1, offload_optimizer: true}"],
    "lora": ["launch.ranks=2", "sharding.zero=3", "lora.rank=4"],
}


def weights(folder):
    stored = load_file(folder / "model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_rl_update_at_1e_6_survives_a_checkpoint_and_a_merge(taught, tmp_path, layout):
    settings = ["engine.dtype=bfloat16", f"stages.grpo.learning_rate={RATE}", *LAYOUTS[layout]]
    job = job_in(tmp_path, taught, "grpo", *settings)
    rows, _ = on_ranks(job)
    before, after = weights(taught), weights(job.out)
    assert 1e-4 < rows[0]["logprob_gap"] < 0.5  # it did compute in bfloat16
    assert rows[0]["kl"] < 1e-6  # and so did the reference

    # Adam moves a weight by about the rate in each of three steps, and rounding by far more.
    update = after - before
    most = 40 * RATE if layout == "lora" else 4 * RATE  # LoRA scales a product of two factors
    assert update.abs().max() < most < (before.bfloat16() - before).abs().median()
    assert (update != 0).float().mean() > (0.1 if layout == "lora" else 0.7)

    shutil.rmtree(job.out)
    assert len(on_ranks(job)[0]) == 1  # from the checkpoint of the second step
    assert torch.equal(weights(job.out), after)

    (merged := tmp_path / "merged").mkdir()
    stage = Update("grpo", open_checkpoint(taught), open_checkpoint(job.out))
    write_merge(MergePlan([stage], step=0.5), merged)
    assert (weights(merged) - before - update / 2).norm() < 0.05 * update.norm()


def test_the_masters_move_as_weights_in_float32_do(taught, tmp_path):
    rate = f"stages.sft.learning_rate={RATE}"
    exact = job_in(tmp_path / "exact", taught, "sft", rate)
    half = job_in(
        tmp_path / "half", taught, "sft", rate, "engine.dtype=bfloat16", *LAYOUTS["zero3"]
    )
    expected, (rows, _) = rows_of(exact), on_ranks(half)
    assert [row["loss"] for row in rows] == pytest.approx([r["loss"] for r in expected], abs=0.01)
    ours, theirs = (weights(job.out) - weights(taught) for job in (half, exact))
    assert torch.cosine_similarity(ours, theirs, 0) > 0.95
    assert 0.95 < ours.norm() / theirs.norm() < 1.05
