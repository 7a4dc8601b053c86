import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from forkwise.data.trace import Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.init import add_tags, new_tokenizer
from tests.support import plain_model, vocabulary


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("spare_rows", [0, 4, 30])
def test_a_new_tag_starts_as_the_mean_of_its_spelling(tmp_path, tied, spare_rows):
    tokenizer = new_tokenizer(["spawn"])
    size = len(tokenizer)
    model = plain_model("llama", vocab_size=size + spare_rows, tie_word_embeddings=tied)
    before = [t.weight.clone() for t in (model.model.embed_tokens, model.lm_head)]
    spelling = tokenizer.convert_tokens_to_ids(["<", "spawn", ">"])

    add_tags(model, tokenizer)
    model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)

    assert (model.lm_head.weight is model.model.embed_tokens.weight) is tied
    assert all(len(tokenizer.tokenize(tag.value)) == 1 for tag in Tag)
    spawn = ModelVocabulary(tokenizer).ids[Tag.SPAWN]
    for old, table in zip(before, (model.model.embed_tokens, model.lm_head), strict=True):
        assert len(table.weight) == size + max(spare_rows, len(Tag))
        assert torch.equal(table.weight[:size], old[:size])
        assert torch.allclose(table.weight[spawn], old[spelling].mean(0))


def test_tags_that_a_model_has_learned_are_left_alone():
    model = plain_model("llama")
    before = model.lm_head.weight.clone()
    add_tags(model, vocabulary().tokenizer)
    assert torch.equal(model.lm_head.weight, before)


def test_a_new_tokenizer_gives_each_label_and_number_one_token():
    text = "Sum A 3^12 #12 *3 =10"
    assert new_tokenizer([text]).tokenize(text) == ["Sum", " A", " 3", "^12", " #12", " *3", " =10"]


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)))
def test_a_new_tokenizer_spells_out_what_it_never_saw(text):
    assert vocabulary().decode(vocabulary().encode(text)) == text
