import json

import pytest
from safetensors.torch import load_file, save_file

from forkwise import Reasoner, UserError
from forkwise.models.init import new_tokenizer
from tests.support import plain_model

NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    """A model that forkwise did not train: no tags and no settings."""
    plain_model("llama").save_pretrained(tmp_path)
    new_tokenizer([]).save_pretrained(tmp_path)
    return tmp_path


def test_a_model_without_tags_answers_sequentially(folder):
    response = Reasoner(folder).generate("Why?", temperature=1.0)
    assert response.widths == []
    assert response.critical_path == response.total_tokens > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop(NORM), NORM),
        (lambda weights: weights.update({NORM: weights[NORM][:5]}), NORM),
        (lambda weights: weights[NORM].fill_(float("nan")), "not numbers"),
    ],
    ids=["missing", "another shape", "nan"],
)
def test_damaged_weights_are_refused(folder, change, message):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(weights)
    save_file(weights, path)
    with pytest.raises(UserError, match=message):
        Reasoner(folder).generate("Why?")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors", "cut short", "cannot load the model"),
        ("forkwise.json", '{"format_version": 1, "threads": {"max_tokens": "x"}}', "damaged"),
        ("forkwise.json", '{"format_version": 1, "tasks": {}, "threads": {"join": 1}}', "damaged"),
        ("forkwise.json", '{"format_version": 1, "threads": {"max_depth": 1.5}}', "cannot be 1.5"),
        ("forkwise.json", json.dumps({"format_version": 2}), "newer forkwise"),
    ],
)
def test_a_damaged_file_is_refused(folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=message):
        Reasoner(folder)
