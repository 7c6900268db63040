"""The default embedding of very many cells, with its thresholds lowered to suit a few."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.embeddings import default
from gpunorm.stats.pca import components
from tests.embeddings.test_default import X, assert_is_the_reference

N_CELLS, N_TYPES, N_RARE = 12_000, 5, 60


def sorted_types():
    """Types that lie one after another. The last cells have markers of their own."""
    rng = np.random.default_rng(0)
    levels = rng.lognormal(0, 1, (N_TYPES, 60))[np.arange(N_CELLS) * N_TYPES // N_CELLS]
    levels[:, :8] = 0.01
    levels[-N_RARE:, :8] = 8
    return sp.csr_matrix(rng.poisson(levels * rng.lognormal(0, 0.3, (N_CELLS, 1))))


@pytest.fixture
def drawn(monkeypatch):
    """The numbers of cells that each pass for the covariance has read."""
    sizes, scatter_matrix = [], components.scatter_matrix

    def counting(view, split, weights, cells):
        sizes.append(len(cells))
        return scatter_matrix(view, split, weights, cells)

    monkeypatch.setattr(components, "scatter_matrix", counting)
    return sizes


def variance_held(fit, counts):
    totals = np.asarray(counts.sum(axis=1)).ravel()
    weights = np.minimum(totals / np.median(totals), 4)
    return np.cov((fit.scores / fit.model.shrinkage).T, aweights=weights).trace()


@pytest.mark.parametrize(("n_comps", "shares"), [(5, (0.1, 0.5)), (20, (0.8, 1))])
def test_a_sample_grows_until_it_holds_the_variance(n_comps, shares, drawn, monkeypatch):
    exact = gn.embed(counts := sorted_types(), n_comps, device="cpu")
    monkeypatch.setattr(components, "FIRST_SAMPLE", 1500)
    fit = gn.embed(counts, n_comps, device="cpu")
    assert shares[0] <= sum(drawn[1:]) / N_CELLS <= shares[1]
    assert variance_held(fit, counts) > 0.999 * variance_held(exact, counts)
    np.testing.assert_allclose(fit.variance[:3], exact.variance[:3], rtol=0.05)
    np.testing.assert_allclose(fit.transform(counts, device="cpu"), fit.scores, atol=1e-4)
    apart = np.linalg.norm(fit.scores - fit.scores[-N_RARE:].mean(axis=0), axis=1)
    assert apart[-N_RARE:].max() < apart[:-N_RARE].min()


def test_samples_of_all_cells_add_up_to_the_exact_axes(fast_device, drawn, monkeypatch):
    monkeypatch.setattr(components, "FIRST_SAMPLE", 40)
    assert_is_the_reference(gn.embed(X, 4, device=fast_device), X)
    assert drawn == [40, 40, 70]


def test_sparse_products_give_the_same_scores(fast_device, monkeypatch):
    dense = gn.embed(X, 70, device=fast_device)  # more components than fit in the registers
    monkeypatch.setattr(default, "MOST_SCORED_DENSELY", 0)
    sparse = gn.embed(X, 70, device=fast_device)
    np.testing.assert_allclose(sparse.scores, dense.scores, atol=1e-5 * np.abs(dense.scores).max())


@pytest.mark.parametrize("storage", ["backed", "dask"])
def test_every_storage_draws_the_same_cells(storage, tmp_path, monkeypatch):
    annotated = pytest.importorskip("tests.annotated")
    adata = annotated.annotated(n_cells=200, n_genes=80)
    monkeypatch.setattr(components, "FIRST_SAMPLE", 50)
    monkeypatch.setattr(components, "MOST_LOSS", 1)
    monkeypatch.setattr(default, "MOST_SCORED_DENSELY", 0)
    with annotated.in_storage(adata, storage, tmp_path) as stored:
        gn.pp.embed(stored, 3)
    gn.pp.embed(adata, 3)
    np.testing.assert_allclose(stored.obsm["X_pca"], adata.obsm["X_pca"], atol=1e-3)
