"""The closed form and the conflict, against least squares on the tokens and against SciPy."""

import pytest
import torch
from scipy.linalg import sqrtm
from torch.testing import assert_close

from forkwise.merge.activations import moments, solve
from forkwise.merge.activations.moments import accumulate, block_widths, conflict, gate
from forkwise.merge.activations.solve import Solver

WIDTH, TOKENS = 12, 200


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def inputs(seed, tokens=TOKENS):
    return drawn(seed, tokens, WIDTH) @ (torch.eye(WIDTH) + 0.2 * drawn(seed + 50, WIDTH, WIDTH))


def moment(left, right=None):
    total = []
    accumulate(total, left, left if right is None else right, torch.ones(len(left)) / len(left))
    return total


def solver(wanted, fed, protected, strength):
    return Solver(moment(fed), moment(wanted - fed, fed), moment(protected), strength)


def least_squares(wanted, fed, protected, strength, old, new):
    left = torch.cat([fed, strength**0.5 * protected]).double()
    right = torch.cat([wanted @ new.T, strength**0.5 * protected @ old.T]).double()
    return torch.linalg.lstsq(left, right).solution.T.float()


@pytest.fixture
def no_ridge(monkeypatch):
    monkeypatch.setattr(solve, "_RIDGE", 0)


OLD, NEW = drawn(1, 5, WIDTH), drawn(1, 5, WIDTH) + 0.5 * drawn(2, 5, WIDTH)
SIDES = inputs(3), inputs(3) + 0.2 * inputs(4), inputs(5)


@pytest.mark.parametrize("strength", [0, 0.3, 5])
def test_the_result_is_the_least_squares_fit_to_both_sides(strength, no_ridge):
    expected = least_squares(*SIDES, strength, OLD, NEW)
    assert_close(solver(*SIDES, strength).merge(OLD, NEW), expected, atol=1e-3, rtol=0)


def test_each_row_of_a_head_has_its_own_strength(no_ridge):
    ratios = torch.tensor([0, 0.1, 1, 4, 100])
    merged = solver(*SIDES, 0.5).merge(OLD, NEW, ratios)
    for row, ratio in enumerate(ratios.tolist()):
        expected = least_squares(*SIDES, 0.5 * ratio, OLD, NEW)[row]
        assert_close(merged[row], expected, atol=1e-3, rtol=0)


def test_a_wide_input_is_solved_block_by_block(monkeypatch, no_ridge):
    monkeypatch.setattr(moments, "MAX_WIDTH", 5)
    assert (block_widths(WIDTH), block_widths(11), block_widths(5)) == ([4] * 3, [4, 4, 3], [5])
    parts = zip(*(each.split(4, dim=1) for each in (*SIDES, OLD, NEW)), strict=True)
    expected = torch.cat([least_squares(*part[:3], 1, *part[3:]) for part in parts], dim=1)
    assert_close(solver(*SIDES, 1).merge(OLD, NEW), expected, atol=1e-3, rtol=0)


def test_sides_that_share_no_direction_both_get_their_own_model():
    rotation = torch.linalg.qr(drawn(6, WIDTH, WIDTH)).Q
    own, other = inputs(7)[:, :6] @ rotation[:6], inputs(8)[:, :6] @ rotation[6:]
    merged = solver(own, own, other, 1).merge(OLD, NEW)
    assert_close(own @ merged.T, own @ NEW.T, atol=1e-3, rtol=0)
    assert_close(other @ merged.T, other @ OLD.T, atol=0.02, rtol=0)
    assert conflict(moment(own), moment(other)) > 0.8


SINK = torch.cat([1e4 * drawn(9, 1, WIDTH), inputs(9)])
SINGULAR = {"one token": inputs(9, 1), "zeros": torch.zeros(3, WIDTH), "a huge token": SINK}


@pytest.mark.parametrize("own", SINGULAR)
@pytest.mark.parametrize("other", SINGULAR)
@pytest.mark.parametrize("ratios", [None, torch.ones(5)])
def test_singular_moments_give_a_result_near_the_two_models(own, other, ratios):
    own, other = SINGULAR[own], SINGULAR[other]
    merged = solver(own, own, other, 1).merge(OLD, NEW, ratios)
    assert (merged - NEW).norm() <= 2 * (NEW - OLD).norm()
    assert 0 <= conflict(moment(own), moment(other)) <= 1


@pytest.mark.parametrize("share", [1, 0.25, 0])
def test_kept_and_removed_are_what_the_tokens_show(share):
    _, fed, protected = SIDES
    merged = (solving := solver(*SIDES, 0.6)).merge(OLD, NEW)
    effect = solving.effect(OLD[:2], NEW[:2], merged[:2])
    effect += solving.effect(OLD[2:], NEW[2:], merged[2:])
    update, result = NEW - OLD, NEW.lerp(merged, share) - OLD
    kept = ((fed @ update.T) * (fed @ result.T)).sum() / (fed @ update.T).square().sum()
    removed = 1 - (protected @ result.T).norm() / (protected @ update.T).norm()
    assert effect.kept(share) == pytest.approx(float(kept), abs=1e-4)
    assert effect.removed(share) == pytest.approx(float(removed), abs=1e-4)


def test_the_conflict_is_the_bures_distance_whatever_the_scale_of_a_feature():
    (a,), (b,) = moment(inputs(1)), moment(inputs(2))
    scale = (a + b).diag().rsqrt()
    first, second = ((scale[:, None] * m * scale).double().numpy() for m in (a, b))
    overlap = sqrtm(sqrtm(first) @ second @ sqrtm(first)).trace().real
    assert conflict([a], [b]) == pytest.approx(1 - 2 * overlap / WIDTH, abs=1e-3)
    units = torch.logspace(-3, 3, WIDTH)
    rescaled = conflict(moment(inputs(1) * units), moment(inputs(2) * units))
    assert rescaled == pytest.approx(conflict([a], [b]), abs=1e-4)
    assert gate(conflict([a], [a])) < 1e-6 < gate(conflict([a], [b])) < gate(1) < 1
