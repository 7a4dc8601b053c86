"""Saving piece by piece, against transformers' own `save_pretrained`."""

import weakref

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from forkwise.models.save import save_in_pieces
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.storage import shards
from tests.support import GROUPED, plain_model

EXPERTS = {**GROUPED, "num_local_experts": 2, "num_experts_per_tok": 2}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied": ("qwen3", {}),
    "gpt2": ("gpt2", {}),
    "experts that are fused on loading": ("mixtral", EXPERTS),
    "a stored buffer": (
        "glm4_moe",
        EXPERTS | {"first_k_dense_replace": 1, "moe_intermediate_size": 8},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_files_are_those_of_save_pretrained(name, tmp_path):
    family, changes = MODELS[name]
    plain_model(family, **changes).bfloat16().save_pretrained(tmp_path / "start")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    inference = InferenceModel(model, World())
    model.float().save_pretrained(theirs := tmp_path / "theirs")
    save_in_pieces(ours := tmp_path / "ours", inference.skeleton, inference.masters())

    assert {p.name for p in ours.iterdir()} == {p.name for p in theirs.iterdir()}
    for file in ("config.json", "generation_config.json"):
        assert (ours / file).read_text() == (theirs / file).read_text()
    stored = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    torch.testing.assert_close(*stored, atol=0, rtol=0)


def test_no_more_than_a_shard_and_a_layer_are_held(tmp_path, monkeypatch):
    model, alive, most = plain_model("llama", num_hidden_layers=12), weakref.WeakSet(), 0
    monkeypatch.setattr(shards, "SHARD_BYTES", 30_000)

    def gathered():
        nonlocal most
        for name, parameter in model.named_parameters():
            alive.add(weight := parameter.detach().clone())
            most = max(most, sum(tensor.numel() for tensor in alive))
            yield name, weight

    save_in_pieces(tmp_path, model, gathered())
    assert most < model.num_parameters() / 3
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (3, 2)])
def test_weights_replace_those_of_any_number_of_shards(tmp_path, monkeypatch, before, after):
    def write(folder, count):
        folder.mkdir(exist_ok=True)
        shards.write_weights(((str(n), torch.zeros(1)) for n in range(count)), folder)
        return {path.name for path in folder.iterdir()}

    monkeypatch.setattr(shards, "SHARD_BYTES", 4)
    write(tmp_path / "used", before)
    assert write(tmp_path / "used", after) == write(tmp_path / "new", after)
