"""Real DeepSpeed on two CPU ranks."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.commands import read_rows, read_stages

pytestmark = pytest.mark.slow

LOAD_WITHOUT_DEEPSPEED = """
import sys
sys.modules["deepspeed"] = sys.modules["forkwise"] = None
import torch
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save(model(torch.arange(20)[None]).logits, sys.argv[2])
"""


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.arange(20)[None]).logits


def test_two_ranks_under_a_users_own_json_match_one_process(smoke, tmp_path, forkwise):
    """From the smoke model, so that rollouts differ in shape and some are correct."""
    settings = [f"model.name={smoke / 'model'}", "stages.sft.steps=4", "wandb.mode=disabled"]
    settings += ["stages.sft.learning_rate=1e-3", "stages.sft.micro_tokens=150", "eval.problems=3"]
    # Three groups on two ranks: one of them is split.
    settings += ["stages.grpo.prompts=3", "stages.grpo.rollouts=8", "stages.grpo.micro_tokens=200"]
    one, two = tmp_path / "one", tmp_path / "two"
    assert forkwise("run", "smoke", f"run.dir={one}", *settings).code == 0
    zero = {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 5000}
    own = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "optimizer": {"type": "SGD"}}
    (tmp_path / "own.json").write_text(json.dumps(own | {"train_batch_size": "auto"}))
    sharding = ["launch.ranks=2", f"sharding.deepspeed={tmp_path / 'own.json'}"]
    result = forkwise("run", "smoke", f"run.dir={two}", *settings, *sharding)
    assert result.code == 0
    assert "own.json: the recipe decides optimizer\n" in result.err
    assert "FutureWarning" not in result.err

    alone, sharded = read_rows(one / "metrics.jsonl"), read_rows(two / "metrics.jsonl")
    assert [row["step"] for row in sharded] == [1, 2, 3, 4, 1, 2, 3]
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in sharded[:5]] == pytest.approx([r[key] for r in alone[:5]], abs=1e-4)
    assert max(row["logprob_gap"] for row in sharded[4:]) < 1e-4
    assert sharded[-1]["kl"] > 1e-7
    sft = "stages/sft/model"
    torch.testing.assert_close(logits(two / sft), logits(one / sft), atol=1e-3, rtol=0)

    for whole, part in zip(read_stages(one)[::2], read_stages(two)[::2], strict=True):
        share = {key: part["sharding"][key] / size for key, size in whole["sharding"].items()}
        expected = {"ranks": 2, "parameters_held": 0.5, "optimizer_held": 0.5}
        assert share == pytest.approx(expected, abs=0.01)

    saved = tmp_path / "logits.pt"
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_DEEPSPEED, two / "model", saved], check=True)
    torch.testing.assert_close(torch.load(saved), logits(two / "model"))


def test_a_mistake_found_on_a_rank_is_a_short_message(tmp_path, forkwise):
    settings = ["launch.ranks=2", "stages.sft.learning_rate=1e30", "wandb.mode=disabled"]
    result = forkwise("run", "smoke", f"run.dir={tmp_path}", *settings)
    assert result.code == 2
    assert "lower its learning_rate" in result.err
    assert (tmp_path / "initial").exists()  # so it was found on the ranks, and not before
    assert "Traceback" not in result.err


@pytest.mark.parametrize("sharding", [[], ["launch.ranks=2", "sharding.zero=3"]])
def test_bfloat16_trains_nearly_as_float32_and_saves_whole_weights(
    smoke, tmp_path, forkwise, sharding
):
    settings = [f"model.name={smoke / 'model'}", "stages.sft.steps=2", "stages.grpo.steps=1"]
    settings += ["wandb.mode=disabled", "eval.problems=3"]
    assert forkwise("run", "smoke", f"run.dir={tmp_path / 'exact'}", *settings).code == 0
    settings += ["engine.dtype=bfloat16", *sharding]
    assert forkwise("run", "smoke", f"run.dir={tmp_path / 'half'}", *settings).code == 0

    exact, half = (read_rows(tmp_path / name / "metrics.jsonl") for name in ("exact", "half"))
    assert 1e-6 < abs(half[0]["loss"] / exact[0]["loss"] - 1) < 0.02
    assert 1e-4 < half[-1]["logprob_gap"] < 0.5
    weight = AutoModelForCausalLM.from_pretrained(tmp_path / "half/model").lm_head.weight
    assert not torch.equal(weight, weight.bfloat16().float())
