import numpy as np
import pytest
import scipy.sparse

from gpunorm.factors.pooling.pooled import pooled_size_factors
from gpunorm.matrix import as_counts
from gpunorm.matrix.counts import split_counts
from gpunorm.matrix.scaling import stored
from gpunorm.simulation import draw


def as_array(counts):
    matrix = stored(counts).compute()
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_halves_add_up_and_depend_on_the_seed_alone(device, dtype):
    rng = np.random.default_rng(0)
    X = (rng.poisson(np.geomspace(0.1, 500, 70), (30, 70)) * 1.25).astype(dtype)
    dispersions = rng.random(70)
    counts = as_counts(scipy.sparse.csr_matrix(X), device)
    counts.source.most_cells = 7
    first, second = split_counts(counts, 1, dispersions)
    np.testing.assert_array_equal(as_array(first) + as_array(second), X)
    np.testing.assert_array_equal(second.totals, as_array(second).sum(axis=1))
    assert min(as_array(first).min(), as_array(second).min()) == 0
    same, other = (split_counts(as_counts(X, "cpu"), seed, dispersions)[0] for seed in (1, 2))
    np.testing.assert_array_equal(as_array(first), as_array(same))
    assert (as_array(first) != as_array(other)).mean() > 0.3


@pytest.mark.parametrize("mean", [1, 20, 400])
@pytest.mark.parametrize("dispersion", [0, 0.3])
def test_halves_are_uncorrelated_and_have_half_the_variance(mean, dispersion):
    rng, shape = np.random.default_rng(0), (400, 200)
    rates = rng.gamma(1 / dispersion, dispersion, shape) if dispersion else np.ones(shape)
    counts = as_counts(rng.poisson(mean * rates), "cpu")
    first, second = map(as_array, split_counts(counts, 0, np.full(200, dispersion)))
    assert first.mean() == pytest.approx(mean / 2, rel=0.02)
    assert first.var() == pytest.approx((mean + dispersion * mean**2) / 2, rel=0.03)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


def test_a_method_sees_the_same_half_through_groups_of_cells():
    counts = as_counts(draw("moderate", n_cells=240, n_genes=400).counts, "cpu")
    half = split_counts(counts, 0)[1]
    np.testing.assert_allclose(
        pooled_size_factors(half).size_factors,
        pooled_size_factors(as_array(half), device="cpu").size_factors,
    )
