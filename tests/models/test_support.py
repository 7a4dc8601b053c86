import pytest
from transformers import AutoConfig

from forkwise.errors import UserError
from forkwise.models.load import load_model
from forkwise.models.support import enable_trees
from tests.support import plain_model


@pytest.mark.parametrize("family", ["mamba", "t5", "qwen3_next", "jamba", "rwkv"])
def test_a_model_without_plain_softmax_attention_is_refused_before_its_weights(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"model type '{family}'.* is not supported"):
        load_model(tmp_path)


def test_an_encoder_is_refused():
    with pytest.raises(UserError, match="model type 'bert'"):
        enable_trees(plain_model("bert", intermediate_size=48))


def test_a_model_that_ignores_position_ids_is_refused():
    model = plain_model("llama")
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(UserError, match="differs from a plain forward pass"):
        enable_trees(model)


def test_alibi_is_refused():
    with pytest.raises(UserError, match="model type 'falcon'"):
        enable_trees(plain_model("falcon", alibi=True))
