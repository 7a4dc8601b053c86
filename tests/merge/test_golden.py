"""Outputs of the authors' code on seeded random matrices. golden.json says how they were made."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forkwise.merge.methods.constants import REFERENCE, GcwmSettings
from forkwise.merge.methods.gcwm import merge_matrix
from forkwise.merge.methods.geometry import leading_spectrum, measure_geometry, shared_metric

FOLDER = Path(__file__).parent / "golden"
GOLDEN = json.loads((FOLDER / "golden.json").read_text())
TENSORS = load_file(FOLDER / "golden.safetensors")
CASES = {case["name"]: case for case in GOLDEN["cases"]}
FIELDS = {
    "r_max": "max_rank",
    "rho": "energy",
    "lam": "ridge",
    "metric": "metric",
    "K": "barycenter_steps",
    "tol": "barycenter_tolerance",
    "damp": "barycenter_damping",
    "gate": "gate",
    "tau": "gate_midpoint",
    "kappa": "gate_steepness",
    "a_min": "gate_min",
    "a_max": "gate_max",
    "skip": "skip_margin",
    "N": "adam_steps",
    "lr": "adam_lr",
}


def settings_of(symbols):
    return GcwmSettings(**{FIELDS[symbol]: value for symbol, value in symbols.items()})


def inputs(name):
    case = CASES[name]
    deltas = [TENSORS[key] * case["input_scale"] for key in case["inputs"]]
    return deltas, case["weights"], settings_of(case["overrides"])


def tolerance(name):
    # The expected values come from a float32 eigensolver, which is at its worst on large deltas.
    return 1e-3 if name == "large_scale" else 3e-4


def error(actual, key):
    return float((actual - TENSORS[key]).norm() / TENSORS[key].norm())


def test_defaults_are_the_authors():
    assert settings_of(GOLDEN["defaults"]) == REFERENCE


@pytest.mark.parametrize("name", CASES)
def test_merged_delta_conflict_and_gate(name):
    deltas, weights, settings = inputs(name)
    result = merge_matrix(deltas, weights, settings)
    assert error(sum(deltas) + result.correction, f"{name}.merged") < tolerance(name)
    assert result.conflict == pytest.approx(CASES[name]["conflict"], abs=1e-5)
    assert result.gate == pytest.approx(CASES[name]["gate"], abs=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_ranks_and_metric(name):
    deltas, weights, settings = inputs(name)
    geometry = measure_geometry(deltas, settings)
    if kept := CASES[name]["kept_ranks"]:
        assert [len(leading_spectrum(delta, settings).values) for delta in deltas] == kept
        assert geometry.basis.shape[1] == CASES[name]["union_rank"]
    metric = shared_metric(geometry.covariances, [w / sum(weights) for w in weights], settings)
    eigenvalues = torch.linalg.eigvalsh(metric).flip(0)
    assert error(eigenvalues, f"{name}.metric_eigenvalues") < tolerance(name)


@pytest.mark.parametrize("name", ["two_default", "three_default"])
@pytest.mark.parametrize(("branch", "gate"), [("plain", 0.04), ("geo", 0.96)])
def test_a_gate_near_either_end_gives_one_branch(name, branch, gate):
    deltas, weights, settings = inputs(name)
    result = merge_matrix(deltas, weights, replace(settings, gate_min=gate, gate_max=gate))
    assert error(sum(deltas) + result.correction, f"{name}.{branch}") < 3e-4
