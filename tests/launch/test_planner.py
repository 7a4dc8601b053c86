import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from forkwise.bench.peak import stage_peak
from forkwise.configs.load import packaged_recipes
from forkwise.configs.schema import Config, SftStage, Threads
from forkwise.launch.planner.memory import plan_stage
from forkwise.launch.planner.search import this_device
from forkwise.launch.planner.sizes import Device, sizes_of
from forkwise.models.shapes import SHAPES
from tests.commands import read_stages
from tests.support import plain_model

PAGE = Path(__file__).parents[2] / "docs" / "scaling.md"


@pytest.fixture
def plan(forkwise):
    return lambda *arguments: forkwise("plan", *arguments, "--json").rows()[0]


@pytest.mark.parametrize("recipe", packaged_recipes())
def test_every_packaged_recipe_is_planned_offline_and_fits(plan, recipe, monkeypatch):
    monkeypatch.delattr("transformers.configuration_utils.cached_file")
    found = plan(recipe, "--memory", 24 if recipe == "lora" else 80)
    assert found["fits"]
    billions = {"qwen3-8b": 8.2, "qwen3-32b": 32.8, "lora": 1.7, "countdown": 0.2}
    if recipe in billions:  # as published
        assert round(found["model_parameters"] / 1e9, 1) == billions[recipe]


def test_qwen3_8b_fits_8_gpus_with_32768_tokens_and_no_offload(plan):
    found = plan("qwen3-8b", "threads.max_tokens=32768", "--memory", 80e9 / 2**30)
    assert (found["fits"], found["devices"], found["offloaded_bytes"]) == (True, 8, 0)
    assert found["micro_batch_tokens"] == 65536  # the whole tree, and not its critical path


def test_the_hours_are_near_a_published_throughput(plan, forkwise):
    """NeMo RL 0.5: GRPO at 8B on 16 H100s, 1,100 tokens a rollout, 1,581 a second a GPU."""
    settings = ["launch.ranks=16", "threads.max_tokens=2200", "stages.grpo.prompts=256"]
    hours = plan("qwen3-8b", *settings)["hours"]["stages"]["grpo"]
    assert 300 * 256 * 8 * 1100 / 16 / (3600 * hours) == pytest.approx(1581, rel=0.2)
    assert "computed, not measured" in " ".join(forkwise("plan", "qwen3-8b").out.split())


@pytest.mark.slow
def test_the_plan_is_within_a_tenth_of_a_stages_measured_peak():
    shape = SHAPES["smollm2-135m"] | {"num_hidden_layers": 4}
    stage = SftStage("sft", steps=2, batch_size=2, micro_tokens=1)
    config = Config(threads=Threads(max_total_tokens=600), stages={"sft": stage})
    sizes, peak = (
        sizes_of(AutoConfig.for_model(**shape)),
        stage_peak(shape, config, 600, tight=True),
    )
    planned = plan_stage(config, stage, sizes, this_device(config)).per_device_bytes["total"]
    assert planned == pytest.approx(peak.total - peak.idle, rel=0.1)


def test_a_new_models_plan_is_what_its_run_holds(plan, smoke):
    planned, held = plan("smoke")["per_device_bytes"], read_stages(smoke)[0]["sharding"]
    for name in ("parameters", "optimizer"):
        assert planned[name] == pytest.approx(4 * held[f"{name}_held"], rel=0.05)


def test_less_memory_moves_the_advice_from_no_sharding_to_nothing(plan):
    advice = [
        plan("qwen3-8b", "vllm.memory_share=0.4", "--memory", size)["recommended"]
        for size in (999, 80, 33, 15)
    ]
    assert advice[0]["zero"] < 2
    assert [tuple(a.values()) for a in advice[1:3]] == [(3, 1, False, False), (3, 1, True, False)]
    assert advice[3] is None


def test_the_splits_are_shown(plan, forkwise):
    splits = plan("qwen3-8b", "sharding.tensor=4")["splits"]
    assert splits["self_attn.k_proj"]["per_device"] == [256, 4096]
    assert splits["mlp.down_proj"]["per_device"] == [4096, 3072]
    assert [splits[name]["split"] for name in ("mlp.up_proj", "lm_head")] == ["column", "whole"]
    assert "Recommended: sharding.zero=3 sharding.tensor=1" in forkwise("plan", "qwen3-8b").out


def test_a_split_that_cannot_be_made_is_refused_before_launch(forkwise, tmp_path):
    settings = ["launch.ranks=2", "sharding.tensor=2", "wandb.mode=disabled"]
    assert (
        "does not divide the model's num_key_value_heads"
        in forkwise("plan", "smollm2", *settings).err
    )
    plain_model("gpt2").config.save_pretrained(tmp_path / "gpt2")
    assert "not gpt2" in forkwise("plan", "smoke", f"model.name={tmp_path / 'gpt2'}", *settings).err
    result = forkwise(
        "run", "smoke", f"run.dir={tmp_path / 'run'}", "model.scratch.mlp=63", *settings
    )
    assert (result.code, "intermediate_size, 63" in result.err) == (2, True)


def test_a_run_warns_when_its_plan_does_not_fit(forkwise, tmp_path, monkeypatch):
    command = ["run", "smoke", f"run.dir={tmp_path}", "wandb.mode=disabled", "eval.problems=1"]
    command += ["stages.sft.steps=1", "stages.grpo.steps=1"]
    assert "forkwise plan" not in forkwise(*command).err
    monkeypatch.setattr("forkwise.launch.pipeline.this_device", lambda _: Device(2**20, 4))
    result = forkwise(*command, f"run.dir={tmp_path / 'small'}")
    assert (result.code, "See `forkwise plan`" in result.err) == (0, True)


def test_the_table_in_the_docs_is_the_planners(plan):
    rows = re.findall(r"^\| `([\w-]+)` \| (\d+) \|(.*)\|$", PAGE.read_text(), re.MULTILINE)
    assert len(rows) == 4
    for recipe, ranks, cells in rows:
        found = plan(recipe, f"launch.ranks={ranks}", "stages.sft.batch_size=128", "--memory", 80)
        sizes = [*found["per_device_bytes"].values(), found["communicated_bytes"]]
        *figures, fits = (cell.strip(" *").replace(",", "") for cell in cells.split("|"))
        assert list(map(float, figures)) == pytest.approx([s / 2**30 for s in sizes], abs=0.51)
        assert (fits == "yes") == found["fits"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["slurm.nodes=3"], "slurm.nodes=3 must divide"),
        (["slurm.partition=a b"], "slurm.partition takes letters"),
        (["slurm.hours=0.2"], "slurm.warning_minutes must be less"),
        (["slurm.nodes=2", "vllm={mode: server, url: 'http://localhost:1'}"], "every machine"),
    ],
)
def test_a_slurm_job_that_cannot_work_is_refused(forkwise, tmp_path, settings, message):
    result = forkwise("run", "smoke", f"run.dir={tmp_path}", "launch.ranks=2", *settings, "--slurm")
    assert (result.code, message in result.err, [*tmp_path.iterdir()]) == (2, True, [])


def test_a_json_that_deepspeed_would_refuse_starts_no_rank(forkwise, tmp_path):
    (own := tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 2, "overlap": 1}}')
    result = forkwise("run", "smoke", f"run.dir={tmp_path / 'run'}", f"sharding.deepspeed={own}")
    assert result.code == 2
    assert re.search("DeepSpeed refuses it: .* overlap", result.err)
