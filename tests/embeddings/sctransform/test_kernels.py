"""Each device against sums over dense arrays."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.embeddings.sctransform import residuals
from gpunorm.embeddings.sctransform.fit import (
    dispersion_trend,
    fit_genes,
    fit_samples,
    random_draws,
    survey_cells,
)
from gpunorm.embeddings.sctransform.residuals import as_sparse
from gpunorm.matrix import as_counts
from gpunorm.stats.moments import as_batches
from gpunorm.stats.pca.components import scatter_matrix, with_split
from gpunorm.stats.regression import regressed, standardized
from tests.matrices import dense
from tests.reference import sctransform as plain


def counts_like_droplets(n_cells=90, n_genes=40, depth=1.0):
    rng = np.random.default_rng(0)
    means = depth * np.outer(rng.lognormal(0, 0.7, n_cells), np.geomspace(0.06, 20, n_genes))
    return rng.poisson(means * rng.gamma(2, 0.5, means.shape)).astype(np.float64)


def fitted(X, device, batch=None, n_cells=5000, n_genes=2000):
    counts, samples = as_counts(sp.csr_matrix(X), device), as_batches(batch, len(X))
    return counts, samples, fit_samples(counts, samples, random_draws(n_cells, n_genes, 0))


@pytest.mark.parametrize(("depth", "scale"), [(1, 1), (3000, 1), (1, 0.75)])
def test_each_genes_fit_is_that_over_all_cells(device, depth, scale):
    X = counts_like_droplets(n_genes=13, depth=depth) * scale
    counts, cells = as_counts(sp.csr_matrix(X), device), np.arange(len(X))
    survey, totals = survey_cells(counts, cells), X.sum(axis=1)
    np.testing.assert_allclose(survey.geometric_means, np.expm1(np.log1p(X).mean(axis=0)))
    np.testing.assert_allclose(survey.variances, X.var(axis=0, ddof=1))
    genes = np.flatnonzero(survey.overdispersed)[-8:]
    fits = fit_genes(counts, cells, genes, survey, survey)
    expected = np.array([plain.dispersion(X[:, gene], totals) for gene in genes])
    np.testing.assert_allclose(1 / fits.theta, expected, rtol=1e-6)
    # So few genes have one value as their trend.
    trend = dispersion_trend(expected, fits.intercept)[0]
    own = [plain.intercept(X[:, gene], totals, trend) for gene in genes]
    np.testing.assert_allclose(fits.intercept, own, atol=1e-7)


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
def test_residuals_their_moments_and_corrected_counts(device, dtype):
    X, batch = counts_like_droplets(n_genes=20), np.arange(90) % 2
    X[7], X[batch == 1, 15] = 0, 0
    with pytest.warns(gn.GpunormWarning, match="1 of 90 cells are empty"):
        counts, samples, models = fitted(X.astype(dtype), device, batch, n_cells=40, n_genes=12)
    assert np.isnan(models.theta[:, 15]).tolist() == [False, True]
    found = models.residuals(counts, samples.codes).compute()
    corrected = dense(as_sparse(models.corrected(counts, samples.codes)))
    assert not found[7].any()
    assert not corrected[7].any()
    members = [(batch == sample) & X.any(axis=1) for sample in (0, 1)]
    total = min(np.median(X[cells].sum(axis=1)) for cells in members)
    for sample, cells in enumerate(members):
        theta, intercept = models.theta[sample], models.intercept[sample]
        own, floor = (X[cells], theta, intercept), models.floors[sample]
        variances = plain.residuals(*own, floor, np.sqrt(cells.sum())).var(axis=0, ddof=1)
        np.testing.assert_allclose(np.nan_to_num(models.residual_variance[sample]), variances, 1e-5)
        expected = plain.residuals(*own, floor, np.sqrt(89 / 30))
        np.testing.assert_allclose(found[cells], expected - expected.mean(axis=0), atol=2e-6)
        mu = total * np.exp(intercept)
        expected = mu + plain.residuals(*own, 0, np.inf) * np.sqrt(mu + mu**2 / theta)
        np.testing.assert_array_equal(corrected[cells], np.nan_to_num(expected.round().clip(0)))


@pytest.mark.parametrize("steps", ["plain", "regressed", "scaled", "clipped"])
def test_the_split_gives_the_covariance(fast_device, monkeypatch, steps):
    monkeypatch.setattr(residuals, "CELLS_PER_BAND", 50)
    X, rng = counts_like_droplets(400, depth=0.3), np.random.default_rng(0)
    X[3] = 0
    with pytest.warns(gn.GpunormWarning, match="empty"):
        counts, samples, models = fitted(X, fast_device, np.arange(400) % 2)
    view = models.residuals(counts, samples.codes).taking(genes := rng.permutation(40)[:30])
    if steps != "plain":
        view = regressed(view, rng.random((400, 2)), as_batches(np.arange(400) % 3, 400))
    if steps in ("scaled", "clipped"):
        view = standardized(view, 2 if steps == "clipped" else np.inf).values
    values, (view, split) = view.on_host(np.float64), with_split(view)
    mean, scatter = map(fast_device.to_host, scatter_matrix(view, split, np.ones(400)))
    np.testing.assert_allclose(mean, values.mean(axis=0)[split.order], atol=1e-5)
    np.testing.assert_allclose(scatter / 399, np.cov(values[:, split.order].T), atol=1e-5)
    if steps != "clipped":
        sparse = type(view)(counts, split.sparse, view.per_cell).on_host(np.float32)
        assert (sparse != 0).mean() < (X[:, genes] != 0).mean() + 0.1
