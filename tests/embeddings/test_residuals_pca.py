import numba
import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.stats.pca import components
from tests.matrices import awkward_counts, real_counts, shared_path, small_counts
from tests.reference.count_models import residuals

X, BATCH = awkward_counts(n_cells=230, n_genes=150, depth=0.5)


def assert_is_the_svd(result, matrix):
    centred = matrix - matrix.mean(axis=0)
    n_comps = len(result.variance)
    variance = np.linalg.eigvalsh(centred.T @ centred)[::-1] / (len(matrix) - 1)
    np.testing.assert_allclose(result.variance, variance[:n_comps], rtol=2e-5)
    np.testing.assert_allclose(
        result.variance_ratio, variance[:n_comps] / variance.sum(), rtol=2e-5
    )
    np.testing.assert_allclose(result.loadings.T @ result.loadings, np.eye(n_comps), atol=1e-9)
    scores, spread = centred @ result.loadings, np.sqrt(variance[:n_comps])
    np.testing.assert_allclose(result.scores / spread, scores / spread, atol=1e-3)
    np.testing.assert_allclose(np.cov((scores / spread).T), np.eye(n_comps), atol=1e-4)
    assert (result.loadings.max(axis=0) > -result.loadings.min(axis=0)).all()


@pytest.mark.parametrize(
    "options", [{}, {"batch": BATCH, "clip": 1.5, "theta": 0.5}], ids=["", "all"]
)
@pytest.mark.parametrize("kind", ["deviance", "pearson"])
@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_equals_an_exact_svd(device, family, kind, options):
    result = gn.residual_pca(X, 8, family=family, kind=kind, device=device, **options)
    assert_is_the_svd(result, residuals(X, family, kind, **options))
    assert result.scores.dtype == np.float32


@pytest.mark.parametrize("family", ["binomial", "negative_binomial"])
@pytest.mark.parametrize("depth", [1, 10_000])
def test_deep_counts_and_cells_of_very_different_depth(fast_device, family, depth):
    rng = np.random.default_rng(0)
    counts = rng.poisson(depth * np.outer(np.geomspace(0.01, 100, 300), rng.gamma(0.3, size=200)))
    result = gn.residual_pca(counts, 10, family=family, theta=2, device=fast_device)
    assert_is_the_svd(result, residuals(counts, family, theta=2))


@pytest.mark.parametrize("n_genes", [30, 900])
def test_too_many_genes_for_a_covariance(fast_device, monkeypatch, n_genes):
    monkeypatch.setattr(components, "MOST_GENES_FOR_COVARIANCE", 10)
    counts, batch = awkward_counts(n_cells=600, n_genes=n_genes)
    result = gn.residual_pca(counts, 20, batch=batch, device=fast_device)
    assert_is_the_svd(result, residuals(counts, batch=batch))


@pytest.mark.parametrize("most_genes", [10, 5000])
def test_fewer_dimensions_than_components(fast_device, monkeypatch, most_genes):
    monkeypatch.setattr(components, "MOST_GENES_FOR_COVARIANCE", most_genes)
    for profiles in np.ones((1, 600), int), small_counts(3, 600)[0]:
        result = gn.residual_pca(np.tile(profiles, (30, 1)), 10, device=fast_device)
        assert np.isfinite(result.scores).all()
        # Equal rows round alike, so errors add up over the 30 copies and the 600 genes.
        rounding = 30 * 600 * np.finfo(np.float32).eps / 2
        assert result.variance[2:].max() <= rounding
        np.testing.assert_allclose(result.loadings.T @ result.loadings, np.eye(10), atol=1e-8)


def test_real_counts(fast_device):
    counts = real_counts("pbmc_facs")[0]
    genes = np.load(shared_path("reference/scry/pbmc_facs.npz"))["glm_pca_genes"]
    result = gn.residual_pca(counts, genes=genes, device=fast_device)
    assert_is_the_svd(result, gn.null_residuals(counts.astype(float), genes=genes, device="cpu"))


def test_chunks_and_threads(monkeypatch):
    small = CpuDevice(chunk_bytes=200_000, tile_bytes=3000)
    results = []
    for threads in 1, 3:
        monkeypatch.setattr(numba, "get_num_threads", lambda threads=threads: threads)
        results.append(gn.residual_pca(X, 5, batch=BATCH, device=small))
    assert_is_the_svd(results[0], residuals(X, batch=BATCH))
    np.testing.assert_array_equal(results[0].scores, results[1].scores)


def test_several_tiles_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "tile_bytes", lambda: 40 * X.shape[1] * 4)
    assert_is_the_svd(gn.residual_pca(X, 5, device=gpu), residuals(X))


def test_too_many_components():
    with pytest.raises(gn.InputError, match="at most 3 components"):
        gn.residual_pca(X, 50, genes=[1, 2, 3])


def test_repeated_variances_are_all_found():
    rng = np.random.default_rng(0)
    counts, batch = (
        np.kron(np.eye(20), rng.poisson(rng.gamma(1, 5, (40, 40)))),
        np.arange(800) // 40,
    )
    assert_is_the_svd(gn.residual_pca(counts, 20, batch=batch), residuals(counts, batch=batch))


def test_small_components_beside_a_gene_of_a_million_times_their_variance():
    rng = np.random.default_rng(0)
    log_means = 3 + 0.07 * rng.normal(size=(700, 5)) @ rng.normal(size=(5, 520))
    log_means[:, 0] = 16 + rng.normal(size=700)
    counts = rng.poisson(np.exp(log_means))
    options = {"family": "poisson", "size_factors": np.ones(700), "device": "cpu"}
    exact = np.linalg.eigvalsh(np.cov(gn.null_residuals(counts, **options).T))[::-1]
    result = gn.residual_pca(counts, 20, **options)
    assert exact[0] > 1e6 * exact[19]
    np.testing.assert_allclose(result.variance, exact[:20], rtol=2e-5)


def test_a_huge_theta_is_the_poisson():
    huge = gn.residual_pca(X, 3, family="negative_binomial", theta=1e39)
    np.testing.assert_allclose(
        huge.variance, gn.residual_pca(X, 3, family="poisson").variance, rtol=1e-5
    )
