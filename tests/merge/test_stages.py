"""The arithmetic of whole merges, against the same sums done on state dicts."""

from itertools import pairwise
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close

from forkwise.merge.gcwm import merge_matrix
from forkwise.merge.stages import Update, merge_sequence, merge_stage
from tests.merge.models import reload, rewrite, save, save_chain, stored, tiny, trained


def gcwm(deltas):
    return sum(deltas) + merge_matrix(deltas).correction


def close(actual, expected):
    assert_close(actual, expected, atol=5e-7, rtol=0)


def updates(folders):
    return [Update(start, end) for start, end in pairwise(folders)]


@pytest.mark.parametrize("step", [0.0, 0.3, 1.0])
def test_first_stage_is_interpolation(tmp_path, step):
    base, sft = save_chain(tiny(), tmp_path, [0.02])
    report = merge_stage([Update(base, sft)], tmp_path / "out", step=step)
    old, new, out = stored(base), stored(sft), reload(tmp_path / "out").state_dict()
    close(out, {name: old[name] + step * (new[name] - old[name]) for name in old})
    if step in (0, 1):
        assert_close(out, new if step else old, atol=0, rtol=0)
    assert (report.matrices, report.conflict, report.correction) == (7, 0, 0)


def test_sequence_merges_per_stage_deltas(tmp_path):
    base, *stages = save_chain(tiny(attention_bias=True), tmp_path)
    calls = []
    report = merge_sequence(
        base, stages, tmp_path / "out", step=0.5, progress=lambda *call: calls.append(call)
    )
    states, out = [stored(folder) for folder in (base, *stages)], stored(tmp_path / "out")
    results, plain = [], []
    for name in states[0]:
        deltas = [end[name] - start[name] for start, end in pairwise(states)]
        is_matrix = name.endswith("proj.weight")
        close(out[name], states[0][name] + 0.5 * (gcwm(deltas) if is_matrix else sum(deltas)))
        if is_matrix:
            results.append(merge_matrix(deltas))
            plain.append(sum(deltas).flatten())

    added = torch.cat([result.correction.flatten() for result in results])
    assert report.correction == pytest.approx(float(added.norm() / torch.cat(plain).norm()), 1e-4)
    assert report.conflict == pytest.approx(fmean(result.conflict for result in results))
    assert report.gate == pytest.approx(fmean(result.gate for result in results))
    assert calls == [(done + 1, len(out)) for done in range(len(out))]


def test_each_stage_adds_the_change_in_the_merged_delta(tmp_path):
    running, history = save(tiny(), tmp_path / "base"), []
    for number, step in enumerate([0.5, 0.8, 0.6], start=1):
        end = save(trained(reload(running), number), tmp_path / f"stage{number}")
        history.append(Update(running, end))
        running = tmp_path / f"merged{number}"
        merge_stage(history, running, step=step)

    states = [(stored(update.start), stored(update.end)) for update in history]
    for name, tensor in stored(running).items():
        deltas = [end[name] - start[name] for start, end in states]
        change = gcwm(deltas) - gcwm(deltas[:-1]) if "proj" in name else deltas[-1]
        close(tensor, states[-1][0][name] + 0.6 * change)


def test_cap_shortens_the_correction_of_a_small_update(tmp_path):
    folders = save_chain(tiny(), tmp_path, [0.02, 2e-5])
    caps = {"free": None, "capped": 0.25, "loose": 1e3}
    reports = {
        name: merge_stage(updates(folders), tmp_path / name, step=1, max_correction=cap)
        for name, cap in caps.items()
    }
    assert reports["free"].correction > 0.5
    assert reports["capped"].correction == pytest.approx(0.25, 1e-4)
    assert reports["loose"] == reports["free"]

    start, end, free, capped = map(stored, (*folders[1:], tmp_path / "free", tmp_path / "capped"))
    for name in (name for name in end if "proj" in name):
        direction = (free[name] - end[name]) / (free[name] - end[name]).norm()
        expected = 0.25 * (end[name] - start[name]).norm() * direction
        assert_close(capped[name] - end[name], expected, atol=2e-8, rtol=0)


def test_a_stage_that_changed_nothing_changes_nothing(tmp_path):
    folders = save_chain(tiny(), tmp_path, [0.02, 0.02, 0.0])
    report = merge_stage(updates(folders), tmp_path / "out", step=0.7)
    assert_close(stored(tmp_path / "out"), stored(folders[-1]), atol=0, rtol=0)
    assert report.correction == 0


def test_gpt2_with_a_base_stored_as_on_the_hub(tmp_path):
    base, *stages = save_chain(tiny("gpt2"), tmp_path)
    states = [stored(folder) for folder in (base, *stages)]
    bare = {name.removeprefix("transformer."): tensor for name, tensor in states[0].items()}
    rewrite(base, bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()})

    assert merge_sequence(base, stages, tmp_path / "out", step=0.5).matrices == 4
    out = reload(tmp_path / "out").state_dict()
    for name in states[0]:
        deltas = [end[name] - start[name] for start, end in pairwise(states)]
        is_matrix = ".c_" in name and name.endswith("weight")
        change = gcwm([delta.T.contiguous() for delta in deltas]).T if is_matrix else sum(deltas)
        close(out[name], states[0][name] + 0.5 * change)

    merge_sequence(stages[0], [base], tmp_path / "back", step=1)
    assert_close(stored(tmp_path / "back"), stored(base), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options", "matrices"),
    [
        ("qwen3", {"head_dim": 8}, 7),
        ("gpt_neox", {}, 4),
        ("phi", {}, 6),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}, 10),
    ],
)
def test_other_architectures(tmp_path, model_type, options, matrices):
    base, *stages = save_chain(tiny(model_type, **options), tmp_path)
    assert merge_sequence(base, stages, tmp_path / "out", step=1).matrices == matrices
    reload(tmp_path / "out")


def test_half_precision_is_rounded_once_to_the_last_dtype(tmp_path):
    model = tiny()
    base = save(model, tmp_path / "base")
    stage = save(trained(model, 1, 1e-3).bfloat16(), tmp_path / "stage")
    merge_sequence(base, [stage], tmp_path / "out", step=0.5)
    old, new = stored(base), stored(stage)
    expected = {name: ((old[name] + new[name].float()) / 2).bfloat16() for name in old}
    assert_close(stored(tmp_path / "out"), expected, atol=0, rtol=0)
