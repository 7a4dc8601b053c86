"""The fit of a whole model, block by block, against plain forward passes of whole models."""

import json
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from forkwise.data.trace import Span, Thread, Trace
from forkwise.errors import UserError
from forkwise.merge.activations import batches, layerwise
from forkwise.merge.activations.fit import Fit, FitPlan, why_unsupported
from forkwise.merge.activations.memory import open_memory
from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.io.writer import copy_side_files
from forkwise.storage.shards import write_weights
from tests.merge.models import reload, save, stored, tiny, trained

ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2},
    "phi3": {},
    "gpt2": {},
}
DOWN = "layers.1.mlp.down_proj.weight"


def texts(tokens, seed, count=24):
    """Traces that all begin with token 2, which packing places once."""
    rng = Random(seed)
    spans = [Span(tuple(rng.choices(tokens, k=9)), sampled=True) for _ in range(count)]
    return [Trace((2,), Thread((span,))) for span in spans]


OWN, GENERAL = texts(range(3, 7), 0), texts(range(7, 12), 1)


def ids(traces):
    return torch.tensor([trace.prompt + trace.root.parts[0].ids for trace in traces])


def layer_inputs(model, name, traces):
    found = []
    module = model.base_model.get_submodule(name.removesuffix(".weight"))
    with module.register_forward_pre_hook(lambda _, args: found.append(args[0])), torch.no_grad():
        model.eval()(ids(traces))
    return found[0].flatten(0, -2)


def distance(model, other, traces):
    with torch.no_grad():
        return float((model.eval()(ids(traces)).logits - other.eval()(ids(traces)).logits).norm())


def fit(old, new, out, own=OWN, general=GENERAL, memory=None, whole=()):
    update = Update("stage", open_checkpoint(old), open_checkpoint(new))
    out.mkdir()
    fitting = Fit(FitPlan(update, own, general, memory, 1.0, whole, torch.device("cpu")), out)
    copy_side_files(update.end, out)
    write_weights(fitting.tensors(), out)
    return fitting.conflicts()


@pytest.fixture
def pair(tmp_path):
    model = tiny(num_hidden_layers=2)
    return save(model, tmp_path / "old"), save(trained(model, 1, 0.005), tmp_path / "new")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_side_gets_nearly_its_own_model(tmp_path, name):
    old = tiny(name, num_hidden_layers=2, tie_word_embeddings=False, **ARCHITECTURES[name])
    new = trained(old, 1, 0.005)
    # Biases and positions pass whole, and at this size their noise would outweigh the matrices'.
    whole = {k: v for k, v in old.state_dict().items() if "bias" in k or "wpe" in k}
    new.load_state_dict(whole, strict=False)
    rows = fit(save(old, tmp_path / "old"), save(new, tmp_path / "new"), tmp_path / "out")
    merged = reload(tmp_path / "out")
    kept = distance(merged, new, OWN) / distance(old, new, OWN)
    removed = distance(merged, old, GENERAL) / distance(old, new, GENERAL)
    assert kept + removed < 0.85  # which is 1 for a sum at any step
    assert len(rows) == 1 + sum(w.ndim == 2 for k, w in new.named_parameters() if k.count(".") > 2)
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "new").keys()


def test_a_tied_table_is_the_head_that_is_fitted_on_the_stages_rows(tmp_path):
    old = tiny(num_hidden_layers=2, tie_word_embeddings=True)
    new = trained(old, 1, 0.005)
    fit(save(old, tmp_path / "old"), save(new, tmp_path / "new"), tmp_path / "out")
    merged = reload(tmp_path / "out")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    for model, traces in ((new, OWN), (old, GENERAL)):
        merged.model.embed_tokens = model.model.embed_tokens
        assert distance(merged, model, traces) < 0.4 * distance(old, new, traces)


def test_a_matrix_is_fitted_on_what_the_merged_layers_feed_it(pair, tmp_path):
    (row,) = [row for row in fit(*pair, tmp_path / "out") if row.matrix.endswith(DOWN)]
    old, new, merged = map(reload, (*pair, tmp_path / "out"))
    wanted, fed = (layer_inputs(model, DOWN, OWN).double() for model in (new, merged))
    protected = row.gate**0.5 * layer_inputs(old, DOWN, GENERAL).double()
    before, after, found = (m.model.get_parameter(DOWN).double() for m in (old, new, merged))
    ridge = (1e-3 * fed.square().sum(0).median()).sqrt() * torch.eye(24).double()
    targets = torch.cat([wanted @ after.T, protected @ before.T, ridge @ after.T])
    expected = torch.linalg.lstsq(torch.cat([fed, protected, ridge]), targets).solution.T
    assert (found - expected).norm() < 0.02 * (after - expected).norm()


def test_micro_batches_and_reused_outputs_change_nothing(pair, tmp_path, monkeypatch):
    fit(*pair, tmp_path / "whole")
    monkeypatch.setattr(batches, "MICRO_TOKENS", 40)
    monkeypatch.setattr(layerwise, "REUSED_OUTPUTS", 0)
    fit(*pair, tmp_path / "parts")
    assert_close(stored(tmp_path / "parts"), stored(tmp_path / "whole"), atol=2e-5, rtol=0)


def test_a_stage_that_changed_nothing_is_returned_exactly(pair, tmp_path):
    rows = fit(pair[0], pair[0], tmp_path / "out")
    assert_close(stored(tmp_path / "out"), stored(pair[0]), atol=0, rtol=0)
    assert {(row.correction, row.kept, row.removed) for row in rows} == {(0, None, None)}


@pytest.mark.parametrize("tied", [False, True])
def test_the_rows_of_tags_pass_whole(tmp_path, tied):
    old = tiny(tie_word_embeddings=tied)
    new = save(trained(old, 1), tmp_path / "new")
    fit(save(old, tmp_path / "old"), new, tmp_path / "out", whole=[3, 8, 19])
    for key, table in stored(tmp_path / "out").items():
        if "embed" in key or "head" in key:
            assert torch.equal(table[[3, 8, 19]], stored(new)[key][[3, 8, 19]])
            assert not torch.equal(table[9], stored(new)[key][9])


def test_stored_moments_are_the_mean_over_stages_and_protect_them(pair, tmp_path):
    def size(folder):
        return sum(file.stat().st_size for file in (folder / "moments").iterdir())

    first, second, later = tmp_path / "first", tmp_path / "second", texts(range(14, 18), 2)
    fit(*pair, first)
    end = save(trained(reload(first), 2, 0.005), tmp_path / "end")
    fit(first, end, second, later, general=[], memory=open_memory(first))
    stages = [layer_inputs(reload(f), DOWN, t) for f, t in ((first, OWN), (second, later))]
    expected = sum(x.T @ x / len(x) for x in stages) / 2
    (found,) = open_memory(second).moment(1, DOWN, [expected])
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert (open_memory(second).stages, size(second)) == (2, size(first))
    old, new, merged = map(reload, (first, end, second))
    assert distance(merged, old, OWN) < 0.5 * distance(new, old, OWN)


def test_an_earlier_stage_on_the_same_inputs_takes_nothing_from_this_one(pair, tmp_path):
    fit(*pair, first := tmp_path / "first")
    end = save(trained(reload(first), 2, 0.005), tmp_path / "end")
    fit(first, end, tmp_path / "alone")
    fit(first, end, tmp_path / "after", texts(range(3, 7), 0), memory=open_memory(first))
    alone, after = (distance(reload(tmp_path / f), reload(end), OWN) for f in ("alone", "after"))
    assert after < alone + 0.1 * distance(reload(first), reload(end), OWN)


def _not_finite(file):
    save_file({key: value * torch.nan for key, value in load_file(file).items()}, file)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("1.safetensors", lambda file: file.unlink()),
        ("1.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9])),
        (
            "1.safetensors",
            lambda file: file.write_bytes((file.parent / "0.safetensors").read_bytes()),
        ),
        ("1.safetensors", _not_finite),
        ("tokens.safetensors", lambda file: save_file({"tokens": torch.ones(3)}, file)),
        ("index.json", lambda file: file.unlink()),
        (
            "index.json",
            lambda file: file.write_text(json.dumps({"format_version": 1, "stages": 0})),
        ),
    ],
)
def test_damaged_moments_are_named(pair, tmp_path, name, damage):
    fit(*pair, first := tmp_path / "first")
    damage(first / "moments" / name)
    with pytest.raises(UserError, match="moments is damaged"):
        fit(first, pair[1], tmp_path / "out", memory=open_memory(first))


def test_activations_that_overflow_are_refused(tmp_path):
    old = tiny()
    new = trained(old, 1, 1e12)
    with pytest.raises(UserError, match="overflow"):
        fit(save(old, tmp_path / "old"), save(new, tmp_path / "new"), tmp_path / "out")


def test_a_mixture_of_experts_is_known_not_to_run(pair, tmp_path):
    experts = save(tiny("mixtral", num_local_experts=2), tmp_path / "experts")
    assert "mixture of experts" in why_unsupported(open_checkpoint(experts))
    assert why_unsupported(open_checkpoint(pair[0])) is None


@pytest.mark.gpu
def test_a_gpu_gives_what_the_cpu_gives(pair, tmp_path):
    fit(*pair, tmp_path / "cpu")
    update = Update("stage", *map(open_checkpoint, pair))
    plan = FitPlan(update, OWN, GENERAL, None, 1.0, (), torch.device("cuda"))
    assert_close(dict(Fit(plan, tmp_path).tensors()), stored(tmp_path / "cpu"), atol=1e-4, rtol=0)
