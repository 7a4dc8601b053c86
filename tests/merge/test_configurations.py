"""Checkpoints merge if their configs compute the same, as transformers' own logits show."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forkwise.errors import UserError
from tests.merge.models import merge, save, stored, tiny
from tests.merge.test_adapters import adapter

GONE = object()
OLD_ROPE = {"rope_parameters": GONE, "rope_theta": 10000}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": GONE}


def edited(folder, name, changes, section=None):
    copy = shutil.copytree(folder, folder.with_name(name))
    config = json.loads((copy / "config.json").read_text())
    settings = config[section] if section else config
    settings |= changes
    for key in [key for key, value in settings.items() if value is GONE]:
        del settings[key]
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def edited_pair(tmp_path, family, first, second):
    folder = save(tiny(family, initializer_range=0.5), tmp_path / "model")
    return edited(folder, "first", first), edited(folder, "second", second)


@torch.no_grad()
def compute_the_same(*folders):
    models = (AutoModelForCausalLM.from_pretrained(f, attn_implementation="eager") for f in folders)
    first, second = (model(torch.arange(40)[None] % 17 + 2).logits for model in models)
    return torch.allclose(first, second, rtol=0, atol=1e-4)


def refused_in_every_order(pair, named):
    out = pair[0].with_name("out")
    for one, other in (pair, pair[::-1]):
        for stages, experts in (([other], False), ([other, one], False), ([other, one], True)):
            with pytest.raises(UserError, match=named) as refusal:
                merge(one, stages, out, method="sum", experts=experts)
            assert all(str(folder) in str(refusal.value) for folder in pair)
    assert not out.exists()


@pytest.mark.parametrize(
    ("family", "first", "second", "named"),
    [
        ("llama", {}, OLD_ROPE | {"rope_theta": 500}, "rope_theta is .*500"),
        ("llama", {}, {"rope_parameters": {"rope_theta": 500.0}}, "rope_theta is .*10000"),
        ("llama", {}, {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type is .*linear"),
        ("llama", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"factor": 2.0}}, "factor"),
        (
            "llama",
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 8},
            "max_position_embeddings",
        ),
        ("llama", {}, {"hidden_act": "relu"}, 'hidden_act is .*"relu"'),
        ("llama", {}, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ("llama", {}, {"is_causal": False}, "is_causal is .*true"),
        ("llama", {}, {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}, "heads"),
        ("mistral", {"sliding_window": None}, {"sliding_window": 4}, "sliding_window"),
        ("qwen2", {}, SLIDING | {"max_window_layers": 0}, "sliding_window"),
        ("gemma2", {}, {"final_logit_softcapping": 1.0}, "final_logit_softcapping"),
        ("gemma3_text", {}, {"query_pre_attn_scalar": 4}, "query_pre_attn_scalar"),
        ("granite", {}, {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("gpt2", {}, {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_a_setting_that_changes_the_logits_is_named(tmp_path, family, first, second, named):
    pair = edited_pair(tmp_path, family, first, second)
    assert not compute_the_same(*pair)
    refused_in_every_order(pair, named)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", {}, OLD_ROPE | {"rope_scaling": None, "dtype": GONE, "torch_dtype": "float32"}),
        ("llama", {}, dict.fromkeys(["rope_parameters", "hidden_act", "head_dim"], GONE)),
        ("llama", {}, {"transformers_version": "4.40.0", "_name_or_path": "a/b", "by": {"x": 1}}),
        ("llama", {}, {"use_cache": False, "eos_token_id": [1, 2], "pad_token_id": 0}),
        ("llama", {}, {"attention_dropout": 0.1, "initializer_range": 0.1, "pretraining_tp": 2}),
        ("llama", {}, {"max_position_embeddings": 64, "sliding_window": None, "is_causal": True}),
        ("llama", {}, {"hidden_act": "swish", "partial_rotary_factor": 1.0}),
        (
            "llama",
            {"rope_parameters": YARN | {"rope_theta": 1e4, "beta_fast": 32.0}},
            OLD_ROPE | {"rope_scaling": {k.removeprefix("rope_"): v for k, v in YARN.items()}},
        ),
        ("qwen2", {}, {"sliding_window": 4, "max_window_layers": 0, "layer_types": GONE}),
        ("qwen2", {}, SLIDING | {"max_window_layers": 1, "head_dim": 8}),
        ("gemma2", {}, {"hidden_act": "gelu", "hidden_activation": "gelu_new"}),
        (
            "gemma3_text",
            {},
            {"rope_parameters": GONE, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
            | {"layer_types": GONE, "sliding_window_pattern": 6, "cache_implementation": "hybrid"},
        ),
    ],
)
def test_other_spellings_of_one_model_merge(tmp_path, family, first, second):
    pair = edited_pair(tmp_path, family, first, second)
    assert compute_the_same(*pair)
    for base, stage in (pair, pair[::-1]):
        merge(base, [stage], out := tmp_path / f"from-{base.name}", method="sum")
        assert compute_the_same(out, stage)


def test_the_text_config_of_a_multimodal_model_is_compared(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=sizes | {"vocab_size": 20, "num_key_value_heads": 2, "head_dim": 8},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    base = save(AutoModelForCausalLM.from_config(config), tmp_path / "base")
    stage = edited(base, "stage", {"sliding_window": 4}, "text_config")
    refused_in_every_order((base, stage), "text_config.sliding_window")
    same = edited(base, "same", {"use_cache": False}, "text_config")
    merge(base, [same], tmp_path / "out", method="sum")
    assert stored(tmp_path / "out").keys() == stored(base).keys()


@pytest.mark.parametrize("tied", [True, False])
def test_a_config_that_was_only_edited_to_tie_or_untie_the_head_is_refused(tmp_path, tied):
    base = save(tiny(tie_word_embeddings=tied), tmp_path / "base")
    pair = base, edited(base, "stage", {"tie_word_embeddings": not tied})
    for one, other in (pair, pair[::-1]):
        with pytest.raises(UserError, match="tie_word_embeddings"):
            merge(one, [other], tmp_path / "out")


def test_a_config_beside_an_adapter_is_compared_too(tmp_path):
    base = save(model := tiny(), tmp_path / "base")
    adapter(model, tmp_path / "lora", base)
    shutil.copy(edited(base, "other", {"hidden_act": "relu"}) / "config.json", tmp_path / "lora")
    with pytest.raises(UserError, match="hidden_act"):
        merge(base, [tmp_path / "lora"], tmp_path / "out")
