import pytest
import torch

from forkwise.merge.methods.constants import REFERENCE, GcwmSettings
from forkwise.merge.methods.gcwm import merge_matrix
from forkwise.merge.methods.geometry import (
    leading_spectrum,
    measure_geometry,
    rescale,
    shared_metric,
)
from forkwise.merge.methods.wudi import wudi_offset


def low_rank(seed, shape=(24, 32), rank=4, scale=0.02):
    generator = torch.Generator().manual_seed(seed)
    left = torch.randn(shape[0], rank, generator=generator)
    return scale * left @ torch.randn(rank, shape[1], generator=generator)


@pytest.mark.parametrize("shape", [(24, 16), (4, 40)], ids=["gram", "direct"])
def test_inner_loop_matches_autograd_and_adam(shape):
    deltas, weights = [low_rank(seed, shape).double() for seed in range(3)], [1.0, 0.5, 2.0]
    merged = sum(deltas).requires_grad_()
    optimizer = torch.optim.Adam([merged], lr=1e-5)
    for _ in range(100):
        optimizer.zero_grad()
        for z, w in zip(deltas, weights, strict=True):
            (w * ((merged - z) @ z.T).square().sum() / z.square().sum()).backward()
        optimizer.step()
    expected = merged.detach() - sum(deltas)
    torch.testing.assert_close(wudi_offset(deltas, weights, REFERENCE), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("shape", [(24, 32), (32, 24)])
def test_spectrum_matches_the_svd(shape):
    delta = low_rank(0, shape, rank=10)
    spectrum = leading_spectrum(delta, REFERENCE)
    rank = len(spectrum.values)
    _, values, rows = torch.linalg.svd(delta.double())
    torch.testing.assert_close(spectrum.values, values[:rank])
    torch.testing.assert_close(spectrum.vectors @ spectrum.vectors.T, rows[:rank].T @ rows[:rank])


def test_a_minute_delta_gets_no_directions_beyond_its_rank():
    assert len(leading_spectrum(low_rank(0, rank=2, scale=1e-9), REFERENCE).values) == 2


@pytest.mark.parametrize("factor", [1.0, -1.0, 0.3])
def test_parallel_deltas_share_their_directions(factor):
    delta = low_rank(0)
    alone = measure_geometry([delta], REFERENCE)
    assert measure_geometry([delta, factor * delta], REFERENCE).basis.shape == alone.basis.shape


def test_recolouring_undoes_whitening():
    deltas = [low_rank(0), low_rank(1)]
    geometry = measure_geometry(deltas, REFERENCE)
    metric = shared_metric(geometry.covariances, [0.5, 0.5], REFERENCE)
    matrix = low_rank(2).double()
    white = rescale(matrix, geometry.basis, metric, -0.5, 1e-6)
    torch.testing.assert_close(rescale(white, geometry.basis, metric, 0.5, 1e-6), matrix)


@pytest.mark.parametrize("damping", [1.0, 0.5])
def test_barycenter_of_diagonal_covariances_averages_their_roots(damping):
    roots = torch.tensor([[1.0, 4.0], [3.0, 2.0]], dtype=torch.float64)
    covariances = [torch.diag(root**2) for root in roots]
    centre = shared_metric(covariances, [0.5, 0.5], GcwmSettings(barycenter_damping=damping))
    torch.testing.assert_close(centre, torch.diag(roots.mean(0) ** 2), atol=1e-3, rtol=0)


def test_one_delta_is_left_as_it_is():
    assert not merge_matrix([low_rank(0)]).correction.any()


def test_zero_deltas_take_no_part():
    a, b, zero = low_rank(0), low_rank(1), torch.zeros(24, 32)
    with_zero, without = merge_matrix([a, zero, b]), merge_matrix([a, b])
    assert torch.equal(with_zero.correction, without.correction)
    assert with_zero.conflict == without.conflict
    assert not merge_matrix([zero, zero]).correction.any()


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e3])
def test_extreme_sizes_stay_finite(scale):
    result = merge_matrix([low_rank(0, scale=scale), low_rank(1, scale=scale)])
    assert result.correction.isfinite().all()
    assert 0 <= result.conflict <= 1


@pytest.mark.parametrize(("given", "meant"), [([-1, 1], [0, 1]), ([0, -2], [1, 1])])
def test_weights_below_zero(given, meant):
    deltas = [low_rank(0), low_rank(1)]
    result = merge_matrix(deltas, given)
    assert torch.equal(result.correction, merge_matrix(deltas, meant).correction)
    assert result.conflict == pytest.approx(merge_matrix(deltas).conflict)


def test_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        merge_matrix([low_rank(0), low_rank(1) * torch.nan])
