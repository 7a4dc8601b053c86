"""LoRA adapters, against what PEFT itself computes with them."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from forkwise.errors import UserError
from tests.merge.models import WORDS, merge, reload, save, stored, tiny, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(20)[None]
TIED = {"tie_word_embeddings": True}


def adapter(model, folder, base, seed=0, saving=None, **options):
    """Returns the adapted model."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=saving or False)
    edit(folder, base_model_name_or_path=str(base))
    return adapted


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def same_output(folder, model):
    assert_close(reload(folder).eval()(IDS).logits, model(IDS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"model_type": "gpt2"}, {}),
        ({}, {"use_rslora": True}),
        ({}, {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"mlp.up_proj": 20}}),
        ({"attention_bias": True}, {"bias": "all"}),
        ({}, {"modules_to_save": ["lm_head", "norm"]}),
        (TIED, {"modules_to_save": ["lm_head", "embed_tokens"]}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        ({}, {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "saving": True}),
        (TIED, {"target_modules": ["lm_head", "v_proj"]}),
        (TIED, {"trainable_token_indices": [3, 7]}),
        (TIED, {"trainable_token_indices": [3, 7], "saving": True}),
        ({}, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}}),
    ],
)
def test_an_adapter_is_folded_as_peft_applies_it(tmp_path, shape, options):
    model = tiny(**shape)
    base = save(model, tmp_path / "base")
    adapted = adapter(model, tmp_path / "lora", base, **options)
    merge(base, [tmp_path / "lora"], tmp_path / "out", method="sum")
    same_output(tmp_path / "out", adapted)
    assert not (tmp_path / "out" / "adapter_config.json").exists()


@pytest.mark.parametrize("shape", [{}, TIED])
def test_an_adapter_that_added_tokens(tmp_path, shape):
    model = tiny(**shape)
    base = save(model, tmp_path / "base", WORDS)
    model.resize_token_embeddings(22, mean_resizing=False)
    lora = save(model, tmp_path / "lora", [*WORDS, "<a>", "<b>"])
    for name in ("config.json", "model.safetensors"):
        (lora / name).unlink()
    adapted = adapter(model, lora, base, saving=True, trainable_token_indices=[20, 21])
    merge(base, [lora], tmp_path / "out", method="sum")
    same_output(tmp_path / "out", adapted)
    assert reload(tmp_path / "out").config.tie_word_embeddings == bool(shape)


@pytest.mark.parametrize("stacked", [True, False])
def test_an_adapter_that_follows_another_needs_to_be_told_how(tmp_path, stacked):
    model = tiny()
    base, loras = save(model, tmp_path / "base"), [tmp_path / "sft", tmp_path / "rl"]
    folded = adapter(model, loras[0], base).merge_and_unload()
    last = adapter(folded if stacked else model, loras[1], base, seed=1)
    with pytest.raises(UserError, match="--adapters stacked"):
        merge(base, loras, tmp_path / "out")
    merge(base, loras, tmp_path / "out", method="sum", stacked=stacked)
    same_output(tmp_path / "out", last)


def test_an_adapter_after_a_full_stage_sits_on_it(tmp_path):
    base, sft = save(tiny(), tmp_path / "base"), trained(tiny(), 1)
    last = adapter(sft, tmp_path / "rl", base)
    merge(base, [save(sft, tmp_path / "sft"), tmp_path / "rl"], tmp_path / "out", method="sum")
    same_output(tmp_path / "out", last)


def test_an_adapter_and_a_full_expert_side_by_side(tmp_path):
    model = tiny()
    base, full = save(model, tmp_path / "base"), save(trained(model, 1), tmp_path / "full")
    folded = adapter(model, tmp_path / "lora", "org/model").merge_and_unload().state_dict()
    merge(base, [full, tmp_path / "lora"], tmp_path / "out", method="sum", experts=True)
    expected = {name: stored(full)[name] + folded[name] - old for name, old in stored(base).items()}
    assert_close(stored(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ({}, {"use_dora": True}, "not plain LoRA .see its use_dora"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({}, {"peft_type": "IA3"}, "peft_type"),
        ({}, {"lora_alpha": None}, "does not fit model.layers.0"),
        ({"num_hidden_layers": 2}, {}, r"layers\.1\.\S+ in \S+lora fits no tensor"),
        ({"intermediate_size": 32}, {}, "does not fit model.layers.0.mlp.down_proj.weight"),
    ],
)
def test_refusals(tmp_path, shape, changes, message):
    base = save(tiny(), tmp_path / "base")
    adapter(tiny(**shape), tmp_path / "lora", base)
    edit(tmp_path / "lora", **changes)
    with pytest.raises(UserError, match=message):
        merge(base, [tmp_path / "lora"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_nan_in_an_adapter_and_an_adapter_as_the_base(tmp_path):
    base, lora = save(tiny(), tmp_path / "base"), tmp_path / "lora"
    adapter(tiny(), lora, base)
    tensors = {k: v.clone() for k, v in load_file(lora / "adapter_model.safetensors").items()}
    tensors["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"][0, 0] = torch.nan
    save_file(tensors, lora / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"up_proj.weight in \S+lora holds NaN"):
        merge(base, [lora], tmp_path / "out")
    with pytest.raises(UserError, match="lora is an adapter"):
        merge(lora, [base], tmp_path / "out")
