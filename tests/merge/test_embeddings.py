from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from forkwise.errors import UserError
from forkwise.merge import embeddings as tables
from forkwise.merge.methods.continual import Method
from tests.merge.models import (
    WORDS,
    merge,
    merge_last,
    reload,
    rewrite,
    save,
    save_chain,
    stored,
    tiny,
    trained,
)
from tests.merge.test_methods import as_documented

NEW = ["<a>", "<b>", "<c>", "<d>"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("model_type", ["llama", "phi", "gpt_neox"])
@pytest.mark.parametrize(("before", "after"), [(20, 24), (22, 28), (32, 32), (32, 24)])
def test_new_tokens_are_whole_and_padding_survives(tmp_path, model_type, before, after):
    model = tiny(model_type, vocab_size=before, intermediate_size=40)
    base = save(model, tmp_path / "base", WORDS)
    stage = save(trained(model, 1, rows=after), tmp_path / "stage", WORDS + NEW)
    merge(base, [stage], tmp_path / "out", step=0.5)

    old, new, out = stored(base), stored(stage), stored(tmp_path / "out")
    tables = [name for name in new if len(new[name]) == after]
    assert len(tables) == (3 if model_type == "phi" else 2)  # phi's head has a bias
    for name in tables:
        expected = new[name].clone()
        for row in [*range(20), *range(24, min(before, after))]:
            expected[row] = (old[name][row] + new[name][row]) / 2
        assert_close(out[name], expected)
    assert reload(tmp_path / "out").config.vocab_size == after
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()["<d>"] == 23


def test_rows_follow_their_token(tmp_path):
    model = tiny()
    base = save(model, tmp_path / "base", WORDS)
    stage = save(trained(model, 1), tmp_path / "stage", WORDS[::-1])
    merge(base, [stage], tmp_path / "out", step=0.5)
    expected = (stored(base)[HEAD].flip(0) + stored(stage)[HEAD]) / 2
    assert_close(stored(tmp_path / "out")[HEAD], expected)


def test_a_token_added_by_an_earlier_stage_of_a_sequence_is_whole(tmp_path):
    model = tiny()
    first = trained(model, 1, rows=24)
    stages = [
        save(m, tmp_path / f"{i}", WORDS + NEW) for i, m in enumerate([first, trained(first, 2)])
    ]
    merge(save(model, tmp_path / "base", WORDS), stages, tmp_path / "out", step=0.2)
    assert torch.equal(stored(tmp_path / "out")[HEAD][20:], stored(stages[1])[HEAD][20:])


@pytest.mark.parametrize("base_words", [WORDS, None])
def test_named_tokens_are_whole(tmp_path, base_words):
    model = tiny()
    base = save(model, tmp_path / "base", base_words)
    stage = save(trained(model, 1), tmp_path / "stage", WORDS)
    merge_last([(base, stage)], tmp_path / "out", step=0, whole_tokens=["w3", "absent"])
    for name in (EMBEDDING, HEAD):
        expected = stored(base)[name].clone()
        expected[3] = stored(stage)[name][3]
        assert torch.equal(stored(tmp_path / "out")[name], expected)


@pytest.mark.parametrize("stores_head", [None, "base", "stage"])
def test_tied_head(tmp_path, stores_head):
    model = tiny(tie_word_embeddings=True)
    base, stage = save(model, tmp_path / "base"), save(trained(model, 1), tmp_path / "stage")
    assert HEAD not in stored(base)
    if stores_head:
        tensors = stored(tmp_path / stores_head)
        rewrite(tmp_path / stores_head, tensors | {HEAD: tensors[EMBEDDING]})
    merge(base, [stage], tmp_path / "out", step=0.5)

    out = reload(tmp_path / "out")
    assert out.lm_head.weight is out.model.embed_tokens.weight
    assert_close(out.lm_head.weight, (stored(base)[EMBEDDING] + stored(stage)[EMBEDDING]) / 2)


def test_a_head_untied_by_the_stage_starts_from_the_embeddings(tmp_path):
    base = save(tiny(tie_word_embeddings=True), tmp_path / "base")
    stage = save(trained(tiny(), 1), tmp_path / "stage")
    merge(base, [stage], tmp_path / "out", step=0.5)
    expected = (stored(base)[EMBEDDING] + stored(stage)[HEAD]) / 2
    assert_close(reload(tmp_path / "out").lm_head.weight, expected)


@pytest.mark.parametrize("order", [1, -1])
def test_the_expert_that_added_tokens_gives_the_tokenizer(tmp_path, monkeypatch, order):
    monkeypatch.setattr(tables, "_CHUNK", 7 * 16)
    model = tiny()
    base = save(model, tmp_path / "base", WORDS)
    wider = save(trained(model, 1, rows=24), tmp_path / "wider", WORDS + NEW)
    turned = save(trained(model, 2), tmp_path / "turned", WORDS[::-1])
    merge(base, [wider, turned][::order], tmp_path / "out", experts=True, step=0.5)
    old, expected = stored(base)[HEAD], stored(wider)[HEAD].clone()
    expected[:20] = old + (expected[:20] - old + stored(turned)[HEAD].flip(0) - old) / 2
    assert_close(reload(tmp_path / "out").lm_head.weight, expected)


def test_experts_that_added_different_tokens_are_refused(tmp_path):
    model = tiny()
    experts = [
        save(trained(model, 1, rows=21), tmp_path / f"{n}", [*WORDS, NEW[n]]) for n in (0, 1)
    ]
    with pytest.raises(UserError, match="has the token '<a>'"):
        merge(save(model, tmp_path / "base", WORDS), experts, tmp_path / "out", experts=True)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("memory", ["all_history", "current_anchor"])
def test_the_head_is_protected_on_its_input_side(tmp_path, monkeypatch, tied, memory):
    monkeypatch.setattr(tables, "_CHUNK", 7 * 16)
    folders = save_chain(tiny(tie_word_embeddings=tied), tmp_path, [0.02, 0.01, 0.03])
    method, name = Method("gcwm-protect", memory), EMBEDDING if tied else HEAD
    report = merge(folders[0], folders[1:], tmp_path / "out", method=method, step=0.5)

    states = [stored(folder)[name] for folder in folders]
    deltas = [end - start for start, end in pairwise(states)]
    expected = states[0]
    for count, row in enumerate(row for row in report if row.matrix == name):
        earlier = [sum(deltas[:count])] if count and memory == "current_anchor" else deltas[:count]
        passed, *found = as_documented(deltas[count], states[count], earlier, inputs_only=True)
        expected = expected + 0.5 * passed
        sizes = [float(deltas[count].norm()), float(states[0].norm())]
        assert [row.conflict, row.gate, row.update, row.weight] == pytest.approx(
            found + sizes, 1e-4
        )
    assert_close(stored(tmp_path / "out")[name], expected)
    if not tied:
        first, last = (stored(folder)[EMBEDDING] for folder in (folders[0], folders[-1]))
        assert_close(stored(tmp_path / "out")[EMBEDDING], (first + last) / 2)


def test_protection_leaves_new_and_named_tokens_whole(tmp_path):
    model = tiny()
    first = trained(model, 1, rows=24)
    stages = [
        save(m, tmp_path / f"{i}", WORDS + NEW) for i, m in enumerate([first, trained(first, 2)])
    ]
    base = save(model, tmp_path / "base", WORDS)
    merge(base, stages, tmp_path / "out", method="gcwm-protect", step=0.5, whole_tokens=["w3"])
    same = (stored(tmp_path / "out")[HEAD] == stored(stages[1])[HEAD]).all(1)
    assert same.nonzero().flatten().tolist() == [3, 20, 21, 22, 23]
