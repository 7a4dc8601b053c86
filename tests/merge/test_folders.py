"""What is read, what is written and what is refused."""

import json

import pytest
import torch
from torch.testing import assert_close

from forkwise.errors import UserError
from forkwise.merge.io import writer as output
from forkwise.storage import shards
from tests.merge.models import (
    WORDS,
    merge,
    reload,
    rewrite,
    save,
    save_chain,
    stored,
    tiny,
    trained,
)


@pytest.fixture
def pair(tmp_path):
    return save_chain(tiny(), tmp_path, [0.02])


def refused(base, stages, match, step=1.0):
    before = set(base.parent.iterdir())
    with pytest.raises(UserError, match=match):
        merge(base, stages, base.parent / "out", step=step)
    assert set(base.parent.iterdir()) == before


def test_shards_in_and_out(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    model = trained(tiny(), 1)
    base = save(tiny(), tmp_path / "base", max_shard_size=3000)
    stage = save(model, tmp_path / "stage", max_shard_size=7000)
    merge(base, [stage], tmp_path / "out", step=1)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert_close(reload(tmp_path / "out").state_dict(), model.state_dict())


def test_side_files_come_from_the_last_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "SMALL_BYTES", 10_000)
    base, stage = save(tiny(), tmp_path / "base", WORDS), save(tiny(), tmp_path / "stage", WORDS)
    (stage / "additional_chat_templates").mkdir()
    for name in ("forkwise.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"):
        (stage / name).write_text("{}")
    (stage / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    wanted = {path.relative_to(stage) for path in stage.rglob("*") if path.is_file()}
    for name in ("optimizer.pt", "pytorch_model.bin", "pytorch_model.bin.index.json"):
        (stage / name).write_text("{}")
    for name in ("README.md", "rollouts.jsonl", ".rollouts.jsonl.forkwise"):
        (stage / name).write_text("{}")
    (stage / "large.txt").write_text("x" * 20_000)
    (base / "notes.txt").write_text("")

    out = tmp_path / "deep" / "out"
    merge(base, [stage], out, step=1)
    assert {path.relative_to(out) for path in out.rglob("*") if path.is_file()} == wanted
    for name in (name for name in wanted if name.suffix != ".safetensors"):
        assert (out / name).read_bytes() == (stage / name).read_bytes()
    assert out.stat().st_mode == stage.stat().st_mode
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_out_may_be_an_empty_folder_and_nothing_else(tmp_path, pair):
    base, stage = pair
    (tmp_path / "out").mkdir()
    merge(base, [stage], tmp_path / "out", step=1)
    refused(base, [stage], "out already exists")
    with pytest.raises(UserError, match="already exists"):
        merge(base, [stage], base / "config.json", step=1)
    with pytest.raises(UserError, match="Cannot create"):
        merge(base, [stage], base / "config.json" / "out", step=1)


def test_an_interrupted_merge_leaves_nothing(tmp_path, pair):
    def interrupt(done, total):
        assert not (tmp_path / "out").exists()
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        merge(pair[0], pair[1:], tmp_path / "out", progress=interrupt)
    assert set(tmp_path.iterdir()) == set(pair)


def test_missing_stages(tmp_path, pair):
    refused(pair[0], [], "no stage")
    refused(pair[0], [tmp_path / "nowhere"], "nowhere is not a folder")


@pytest.mark.parametrize(
    ("name", "text", "match"),
    [
        ("model.safetensors", None, "stage1 has no safetensors"),
        ("model.safetensors", "cut short", "Cannot read .*stage1"),
        ("config.json", None, "stage1 has no config.json"),
        ("config.json", "{", "stage1.config.json"),
        ("config.json", '{"model_type": "t5"}', "causal language model"),
        ("tokenizer.json", "{", "tokenizer in .*stage1"),
    ],
)
def test_damaged_files(pair, name, text, match):
    base, stage = pair
    if text is None:
        (stage / name).unlink()
    else:
        (stage / name).write_text(text)
    refused(base, [stage], match)


def test_damaged_shards(tmp_path):
    base, stage = (save(tiny(), tmp_path / name, max_shard_size=3000) for name in "ab")
    next(stage.glob("model-00002-*")).unlink()
    refused(base, [stage], "model-00002")
    (stage / "model.safetensors.index.json").write_text("[]")
    refused(base, [stage], "not a safetensors index")


def test_quantized(pair):
    path = pair[1] / "config.json"
    config = json.loads(path.read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    path.write_text(json.dumps(config))
    refused(pair[0], pair[1:], "stage1 is quantized")


@pytest.mark.parametrize(
    ("first", "second", "match"),
    [
        ({}, {"model_type": "gpt2"}, "llama and the other gpt2"),
        ({}, {"intermediate_size": 32}, r"down_proj.weight is \(16, 24\)"),
        ({}, {"num_hidden_layers": 2}, "only one has model.layers.1"),
        ({"num_hidden_layers": 2}, {}, "only one has model.layers.1"),
        ({}, {"tie_word_embeddings": True}, "ties its head"),
        ({}, {"vocab_size": 24}, "has no tokenizer"),
    ],
)
def test_unrelated_checkpoints(tmp_path, first, second, match):
    refused(save(tiny(**first), tmp_path / "a"), [save(tiny(**second), tmp_path / "b")], match)


@pytest.mark.parametrize(
    "key", ["layers.0.mlp.up_proj.weight", "norm.weight", "embed_tokens.weight"]
)
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_is_traced_to_its_tensor_and_folder(tmp_path, key, position, value):
    folders = save_chain(tiny(), tmp_path)
    tensors = {name: tensor.clone() for name, tensor in stored(folders[position]).items()}
    tensors[f"model.{key}"].view(-1)[3] = value
    rewrite(folders[position], tensors)
    refused(folders[0], folders[1:], f"{key} in .*{folders[position].name} holds NaN")


def test_overflow(tmp_path):
    base, stage = save_chain(tiny().half(), tmp_path, [0.02])
    refused(base, [stage], "overflows", step=1e9)
