import re
from dataclasses import asdict
from pathlib import Path

import pytest

from forkwise.configs.load import flatten, load_config, override, packaged_recipes, to_yaml
from forkwise.configs.schema import InferenceConfig
from forkwise.errors import UserError


def test_every_packaged_recipe_loads():
    assert set(packaged_recipes()) > {"quickstart", "smoke", "smollm2", "widths", "qwen3-8b"}
    for name in packaged_recipes():
        assert load_config(name).run.dir == f"runs/{name}"


def test_overrides_beat_the_recipe_which_beats_the_defaults(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("seed: 3\nstages:\n  one: {kind: grpo, steps: 7, learning_rate: 1e-5}\n")
    config = load_config(str(recipe), ["stages.one.steps=9", "stages.one.kl=1e-2"])
    stage = config.stages["one"]
    assert (config.seed, stage.steps, stage.rollouts) == (3, 9, 4)
    assert (stage.learning_rate, stage.kl) == (1e-5, 1e-2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=1", "unknown key 'sed'. Did you mean 'seed'?"),
        ("sharding.zer=1", "Did you mean 'sharding.zero'?"),
        ("stages.sft.kl=1", "unknown key 'stages.sft.kl'"),
        ("stages.grop.steps=1", "Did you mean 'grpo'?"),
        ("stages.sft.kind=dpo", "stages.sft.kind: unknown kind 'dpo'"),
        ("stages.sft.learning_rate=fast", "stages.sft.learning_rate: Value 'fast'"),
        ("stages.sft.learning_rate=nan", "stages.sft.learning_rate must be at least 0"),
        ("stages.sft.steps=1.5", "stages.sft.steps"),
        ("stages.sft.optimizer=sgd", "stages.sft.optimizer"),
        ("sharding.zero=4", "sharding.zero must be from 0 to 3, not 4"),
        ("sharding=3", "sharding is a section"),
        ("launch.ranks=3", "launch.ranks=3"),
        ("launch.ranks=16", "its 8 traces a step are too few"),
        ("sharding.tensor=2", "sharding.tensor=2 does not divide launch.ranks=1"),
        ("sharding.offload_optimizer=true", "needs a sharding.zero of 1 or more"),
        ("sharding={zero: 2, offload_parameters: true}", "needs sharding.zero=3"),
        ("sharding.deepspeed=none.json", "cannot read none.json"),
        ("lora.rank=4", "set model.name"),
        ("vllm.mode=server", "vllm.url and vllm.mode=server go together"),
        ("seed=", "seed"),
        ("seed", "'seed' is not of the form key=value"),
        ("seed=[1", "seed=[1"),
        ("seed=${nothing}", "seed"),
        ("model.scratch.heads=3", "model.scratch.width"),
        ("task.options=3", "task.options"),
        ("task.options.terms.x=3", "task.options.terms"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("smoke", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [", "mine.yaml"),
        ("- a", "mine.yaml"),
        ("", "stages"),
        ("stages: [sft]", "stages"),
        ("stages: {../up: {kind: sft}}", "write a name with letters"),
        ("seed: 1\nseed: 2", "duplicate key"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "mine.yaml"))


def test_muon_is_refused_under_sharding():
    with pytest.raises(UserError, match=r"stages\.base\.optimizer"):
        load_config("quickstart", ["sharding.zero=2"])


def test_the_reference_lists_every_key():
    reference = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    config = asdict(load_config("quickstart", ["retention.x.text=prose"]))
    del config["retention"]["x"]["columns"]  # those of `task`
    keys = {re.sub(r"^(stages|retention)\.\w+\.", "", key) for key, _ in flatten(config)}
    assert [key for key in keys if f"`{key}`" not in reference] == []


def test_paths_are_taken_as_typed_apart_from_the_home_folder():
    config = load_config("smoke", ["run.dir=2024_01", "task.train=~/a #1: b.jsonl"])
    assert (config.run.dir, config.task.train) == ("2024_01", str(Path.home() / "a #1: b.jsonl"))


def test_task_options_can_be_replaced_whole_or_one_by_one():
    assert load_config("smoke", ["task.options={modulus: 7}"]).task.options == {"modulus": 7}
    assert len(load_config("smoke", ["task.options.modulus=7"]).task.options) == 3


@pytest.mark.parametrize("text", ["${seed}", r"a\${seed}", r"\\${oc.env:HOME} $ {", "1e3", "~x"])
def test_text_survives_being_stored_as_a_recipe(tmp_path, text):
    config = load_config("smoke", ["task.train=~nobody-at-all/file"])
    config.wandb.project, config.task.options = text, {"deep": [text]}
    (tmp_path / "stored.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "stored.yaml")) == config


@pytest.mark.parametrize("stored", ["${oc.env:HOME}", ["${oc.env:HOME}"], {"a": r"\${seed}"}])
def test_a_stored_setting_is_never_interpolated(stored):
    inference = override(InferenceConfig(template={"note": stored}), ["threads.max_tokens=9"])
    assert inference.template == {"note": stored}
