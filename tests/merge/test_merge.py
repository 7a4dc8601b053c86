"""The arithmetic of whole merges, against the same sums done on state dicts."""

from itertools import pairwise
from pathlib import Path
from threading import Barrier
from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from forkwise.configs.schema import MergeMethod
from forkwise.merge.conflicts import summarize
from forkwise.merge.devices import map_on_devices
from forkwise.merge.methods.continual import Method
from forkwise.merge.methods.gcwm import merge_matrix
from tests.merge.models import (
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


def gcwm(deltas):
    return sum(deltas) + merge_matrix(deltas).correction


def close(actual, expected):
    assert_close(actual, expected, atol=5e-7, rtol=0)


def updates(folders):
    return list(pairwise(folders))


@pytest.mark.parametrize("step", [0.0, 0.3, 1.0])
def test_first_stage_is_interpolation(tmp_path, step):
    base, sft = save_chain(tiny(), tmp_path, [0.02])
    report = merge_last([(base, sft)], tmp_path / "out", step=step)
    old, new, out = stored(base), stored(sft), reload(tmp_path / "out").state_dict()
    close(out, {name: old[name] + step * (new[name] - old[name]) for name in old})
    if step in (0, 1):
        assert_close(out, new if step else old, atol=0, rtol=0)
    assert [(row.conflict, row.correction) for row in report] == [(0, 0)] * 7


def test_sequence_merges_per_stage_deltas(tmp_path):
    base, *stages = save_chain(tiny(attention_bias=True), tmp_path)
    calls = []
    report = merge(
        base, stages, tmp_path / "out", step=0.5, progress=lambda *call: calls.append(call)
    )
    states, out = [stored(folder) for folder in (base, *stages)], stored(tmp_path / "out")
    rows = {(row.matrix, Path(row.stage).name): row for row in report}
    assert len(rows) == 14
    for name in states[0]:
        deltas = [end[name] - start[name] for start, end in pairwise(states)]
        is_matrix = name.endswith("proj.weight")
        close(out[name], states[0][name] + 0.5 * (gcwm(deltas) if is_matrix else sum(deltas)))
        if is_matrix:
            row, result = rows[name, "stage2"], merge_matrix(deltas)
            norms = [float(m.norm()) for m in (deltas[1], states[0][name], result.correction)]
            expected = [result.conflict, result.gate, *norms]
            found = [row.conflict, row.gate, row.update, row.weight, row.correction]
            assert found == pytest.approx(expected)
            assert rows[name, "stage1"].conflict == 0
    assert calls == [(done + 1, len(out)) for done in range(len(out))]


def test_each_stage_adds_the_change_in_the_merged_delta(tmp_path):
    running, history = save(tiny(), tmp_path / "base"), []
    for number, step in enumerate([0.5, 0.8, 0.6], start=1):
        end = save(trained(reload(running), number), tmp_path / f"stage{number}")
        history.append((running, end))
        running = tmp_path / f"merged{number}"
        merge_last(history, running, step=step)

    states = [(stored(start), stored(end)) for start, end in history]
    for name, tensor in stored(running).items():
        deltas = [end[name] - start[name] for start, end in states]
        change = gcwm(deltas) - gcwm(deltas[:-1]) if "proj" in name else deltas[-1]
        close(tensor, states[-1][0][name] + 0.6 * change)


def test_cap_shortens_the_correction_of_a_small_update(tmp_path):
    folders = save_chain(tiny(), tmp_path, [0.02, 2e-5])
    caps = {"free": None, "capped": 0.25, "loose": 1e3}
    reports = {
        name: summarize(
            merge_last(updates(folders), tmp_path / name, method=Method("gcwm", max_correction=cap))
        )
        for name, cap in caps.items()
    }
    assert reports["free"]["correction"] > 0.5
    assert reports["capped"]["correction"] == pytest.approx(0.25, 1e-4)
    assert reports["loose"] == reports["free"]

    start, end, free, capped = map(stored, (*folders[1:], tmp_path / "free", tmp_path / "capped"))
    for name in (name for name in end if "proj" in name):
        direction = (free[name] - end[name]) / (free[name] - end[name]).norm()
        expected = 0.25 * (end[name] - start[name]).norm() * direction
        assert_close(capped[name] - end[name], expected, atol=2e-8, rtol=0)


def test_a_stage_that_changed_nothing_changes_nothing(tmp_path):
    folders = save_chain(tiny(), tmp_path, [0.02, 0.02, 0.0])
    report = merge_last(updates(folders), tmp_path / "out", step=0.7)
    assert_close(stored(tmp_path / "out"), stored(folders[-1]), atol=0, rtol=0)
    assert summarize(report)["correction"] == 0


def test_gpt2_with_a_base_stored_as_on_the_hub(tmp_path):
    base, *stages = save_chain(tiny("gpt2"), tmp_path)
    states = [stored(folder) for folder in (base, *stages)]
    bare = {name.removeprefix("transformer."): tensor for name, tensor in states[0].items()}
    rewrite(base, bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()})

    assert len(merge(base, stages, tmp_path / "out", step=0.5)) == 2 * 4
    out = reload(tmp_path / "out").state_dict()
    for name in states[0]:
        deltas = [end[name] - start[name] for start, end in pairwise(states)]
        is_matrix = ".c_" in name and name.endswith("weight")
        change = gcwm([delta.T.contiguous() for delta in deltas]).T if is_matrix else sum(deltas)
        close(out[name], states[0][name] + 0.5 * change)

    merge(stages[0], [base], tmp_path / "back", step=1)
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
    assert len(merge(base, stages, tmp_path / "out", step=1)) == 2 * matrices
    reload(tmp_path / "out")


def test_half_precision_is_rounded_once_to_the_last_dtype(tmp_path):
    model = tiny()
    base = save(model, tmp_path / "base")
    stage = save(trained(model, 1, 1e-3).bfloat16(), tmp_path / "stage")
    merge(base, [stage], tmp_path / "out", step=0.5)
    old, new = stored(base), stored(stage)
    expected = {name: ((old[name] + new[name].float()) / 2).bfloat16() for name in old}
    assert_close(stored(tmp_path / "out"), expected, atol=0, rtol=0)


def test_a_small_update_is_not_lost_to_half_precision(tmp_path, caplog):
    model = tiny().bfloat16()
    base, stage = save(model, tmp_path / "base"), save(trained(model, 1, 5e-5), tmp_path / "stage")
    old, new = ({k: v.float() for k, v in stored(folder).items()} for folder in (base, stage))
    expected = {name: torch.lerp(old[name], new[name], 0.4) for name in old}

    merge(base, [stage], tmp_path / "out", step=0.4)
    assert_close(reload(tmp_path / "out").state_dict(), expected, atol=0, rtol=0)
    assert "Writing float32" in caplog.text

    for name, options in {"whole": {}, "asked": {"step": 0.4, "dtype": torch.bfloat16}}.items():
        merge(base, [stage], tmp_path / name, **options)
        assert reload(tmp_path / name).dtype == torch.bfloat16


def test_experts_are_each_measured_from_the_base(tmp_path):
    model = tiny()
    base = save(model, tmp_path / "base")
    experts = [save(trained(model, seed), tmp_path / str(seed)) for seed in (1, 2, 3)]
    merge(base, experts, tmp_path / "out", experts=True, step=0.2)
    for name, start in stored(base).items():
        deltas = [stored(expert)[name] - start for expert in experts]
        change = gcwm(deltas) if "proj" in name else sum(deltas)
        close(stored(tmp_path / "out")[name], start + 0.2 * change)


def test_the_anchor_stands_for_all_earlier_stages(tmp_path):
    folders = save_chain(tiny(), tmp_path, [0.02] * 3)
    method, states = Method("gcwm", "current_anchor"), [stored(folder) for folder in folders]
    merge(folders[0], folders[1:], tmp_path / "all", method=method, step=0.5)
    merge_last(updates(folders), tmp_path / "last", method=method, step=0.5)
    for name in (name for name in states[0] if "proj" in name):
        first, second, third = (end[name] - start[name] for start, end in pairwise(states))
        anchor = gcwm([first, second])
        merged = gcwm([anchor, third])
        close(stored(tmp_path / "all")[name], states[0][name] + 0.5 * merged)
        close(stored(tmp_path / "last")[name], states[2][name] + 0.5 * (merged - anchor))


@pytest.mark.gpu
@pytest.mark.parametrize("method", get_args(MergeMethod))
def test_a_gpu_merges_as_the_cpu_does(tmp_path, method):
    base, *stages = save_chain(tiny(), tmp_path)
    for device in ("cpu", "cuda"):
        merge(base, stages, tmp_path / device, method=method, devices=[device])
    assert_close(stored(tmp_path / "cuda"), stored(tmp_path / "cpu"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", get_args(MergeMethod))
def test_several_devices_merge_as_one_does(tmp_path, method):
    base, *stages = save_chain(tiny(), tmp_path)
    one, three = (
        merge(base, stages, tmp_path / str(count), method=method, devices=["cpu"] * count)
        for count in (1, 3)
    )
    assert three == one
    assert_close(stored(tmp_path / "3"), stored(tmp_path / "1"), atol=0, rtol=0)


def test_all_devices_work_at_once_each_on_one_tensor():
    together, busy = Barrier(3, timeout=30), []

    def work(key, device):
        assert device not in busy
        busy.append(device)
        together.wait()
        busy.remove(device)
        return key

    assert "".join(map_on_devices(work, "abcdefghi", ["cpu:0", "cpu:1", "cpu:2"])) == "abcdefghi"


@pytest.mark.parametrize("method", ["sum", "gcwm"])
@pytest.mark.parametrize("step", [0.5, 1.0])
def test_a_float32_stage_on_a_bfloat16_base_loses_none_of_a_small_update(tmp_path, method, step):
    model = tiny().bfloat16()
    base = save(model, tmp_path / "base")
    stage = save(trained(model.float(), 1, 1e-6), tmp_path / "stage")
    merge_last([(base, stage)], tmp_path / "out", method=method, step=step)
    out = reload(tmp_path / "out")
    assert out.dtype == torch.float32
    for name, start in stored(base).items():
        update = stored(stage)[name].double() - start
        error = out.get_parameter(name).double() - start - step * update
        assert error.norm() <= (0.1 if step < 1 else 0) * update.norm()


def test_earlier_stages_are_read_only_for_the_matrices_that_the_method_corrects(tmp_path):
    folders = save_chain(tiny(), tmp_path)
    merge_last(updates(folders), tmp_path / "before", step=0.5)
    tensors = stored(folders[0]).items()
    rewrite(folders[0], {name: t if "proj" in name else t * torch.nan for name, t in tensors})
    merge_last(updates(folders), tmp_path / "after", step=0.5)
    assert_close(stored(tmp_path / "after"), stored(tmp_path / "before"), atol=0, rtol=0)
