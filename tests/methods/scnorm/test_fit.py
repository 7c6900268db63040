"""SCnorm on simulated counts, whose genes grow with depth at different rates."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.base.errors import ConvergenceError, GpunormWarning, InputError
from gpunorm.matrix import as_counts
from gpunorm.methods.scnorm.fit import scnorm
from tests.matrices import HOST_FORMS, dense, real_adata


def simulated(n_cells=40, n_genes=600, rng=0):
    """The lower half of the genes grows as the root of the depth, the upper half in proportion."""
    rng = np.random.default_rng(rng)
    powers = np.repeat([0.5, 1], n_genes // 2)
    means = np.geomspace(20, 400, n_genes) * np.exp(rng.normal(0, 0.6, (n_cells, 1))) ** powers
    return rng.poisson(means * rng.gamma(30, 1 / 30, means.shape)).astype(np.int32)


def fitted(X, device="cpu", **options):
    return scnorm(as_counts(X, device), **{"log": False} | options)


def test_both_kinds_of_gene_lose_their_slope():
    X = simulated()
    fit = fitted(X)
    slopes = np.polyfit(np.log(X.sum(axis=1)), np.log(fit.normalized.compute() + 0.01), 1)[0]
    assert np.abs(np.median(slopes.reshape(2, -1), axis=1)).max() < 0.05
    np.testing.assert_allclose(
        fit.normalized.compute(), X / fit.factors[:, fit.group[:, 0]], rtol=1e-6
    )
    np.testing.assert_allclose(
        fitted(X, log=True).normalized.compute(), np.log1p(fit.normalized.compute()), rtol=1e-6
    )


def test_k_is_the_least_that_meets_the_threshold():
    X = simulated()
    fit = fitted(X)
    assert fit.k.tolist() == [2]
    assert np.abs(fit.modes).max() <= 0.1 < np.abs(fitted(X, k=1).modes).max()


def test_conditions_come_to_one_scale():
    X = np.vstack([simulated(rng=1), 3 * simulated(rng=2)])
    fit = fitted(X, conditions=np.repeat(["a", "b"], 40))
    ratios = fit.normalized.compute()[:40].mean(axis=0) / fit.normalized.compute()[40:].mean(axis=0)
    np.testing.assert_allclose(np.median(ratios.reshape(4, -1), axis=1), 1, atol=0.03)
    assert fit.conditions.tolist() == ["a", "b"]


def test_the_gpu_agrees(gpu):
    X = sp.csr_matrix(simulated(12, 200) // 20)
    ours, expected = fitted(X, gpu, k=2), fitted(X, k=2)
    np.testing.assert_array_equal(ours.group, expected.group)
    np.testing.assert_allclose(ours.factors, expected.factors, rtol=1e-9)
    np.testing.assert_allclose(ours.modes, expected.modes, atol=1e-8)
    np.testing.assert_allclose(
        dense(ours.normalized.compute()), dense(expected.normalized.compute()), rtol=1e-6
    )


@pytest.mark.parametrize("form", ["csc", "unsorted", "explicit zeros", "dask"])
def test_the_form_and_the_order_of_cells_do_not_matter(form):
    X = simulated() // 15
    if form == "dask":
        other = pytest.importorskip("dask.array").from_array(X[::-1], (15, -1))
    else:
        other = HOST_FORMS[form](X[::-1])
    normalized = dense(fitted(other, k=2).normalized.compute())[::-1]
    np.testing.assert_allclose(normalized, fitted(X, k=2).normalized.compute(), rtol=1e-6)


def test_empty_cells_rare_genes_and_spike_ins(tmp_path):
    anndata = pytest.importorskip("anndata")
    X = simulated()
    X[3], X[:, 5], X[6:, 6] = 0, 0, 0
    adata = anndata.AnnData(sp.csr_matrix(X))
    adata.var["spike_in"] = np.arange(600) >= 590
    adata.obs["plate"] = np.where(np.arange(40) == 3, "empty", "full")
    with pytest.warns(GpunormWarning, match="1 of 40 cells are empty"):
        gn.pp.normalize(adata, method="scnorm", conditions="plate", log=False)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    adata = anndata.read_h5ad(tmp_path / "saved.h5ad")
    normalized, unfitted = dense(adata.layers["normalized"]), [5, 6, *range(590, 600)]
    assert np.flatnonzero(adata.varm["scnorm_group"] < 0).tolist() == unfitted
    np.testing.assert_array_equal(normalized[:, unfitted], X[:, unfitted])
    expected = fitted(np.delete(X, 3, axis=0)[:, :590]).normalized.compute()
    np.testing.assert_allclose(np.delete(normalized, 3, axis=0)[:, :590], expected, rtol=1e-6)


def test_genes_that_only_ever_have_one_count_keep_it():
    X = np.hstack([simulated(), np.random.default_rng(0).integers(2, size=(40, 400))])
    np.testing.assert_allclose(fitted(X, k=3).normalized.compute()[:, 600:], X[:, 600:], atol=1e-6)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (simulated(9), {}, "10 cells with counts, but there are 9.*pooled"),
        (simulated(), {"conditions": [0] * 36 + [1] * 4}, "there are 4 in condition 1.*merge"),
        (simulated(40, 98), {}, "100 genes.*there are 98.*pooled"),
        (np.random.default_rng(0).multinomial(9000, [0.005] * 200, 20), {}, "same total"),
        (simulated(), {"k": 26}, "at most 25"),
        (simulated(), {"threshold": 0}, "`threshold`"),
    ],
)
def test_unusable_input(X, options, message):
    with pytest.raises(InputError, match=message):
        fitted(X, **options)


def test_shallow_counts_are_never_returned_as_they_are():
    ones = np.random.default_rng(0).integers(2, size=(40, 4000))
    with pytest.raises(InputError, match=r"too shallow.*pooled"):
        fitted(ones[:, :300])
    X = np.hstack([simulated(40, 120), ones])
    with pytest.warns(GpunormWarning, match="only the highest genes"):
        normalized = fitted(X).normalized.compute()
    slopes = np.polyfit(np.log(X.sum(axis=1)), np.log(normalized[:, :120] + 0.01), 1)[0]
    assert abs(np.median(slopes)) < 0.1


def test_a_search_that_does_not_meet_the_threshold(monkeypatch):
    with pytest.warns(GpunormWarning, match="With 2 clusters.*200 genes are too few"):
        fitted(simulated(20, 200), threshold=1e-6)
    monkeypatch.setattr("gpunorm.methods.scnorm.fit.MOST_K", 3)
    with pytest.raises(ConvergenceError, match=r"With 3 clusters.*pooled"):
        fitted(simulated(), threshold=1e-6)


def test_counts_too_large_for_the_device_are_refused(small_gpu):
    with pytest.raises(InputError, match=r"24,000 non-zero counts in memory.*pooled"):
        fitted(sp.csr_matrix(simulated() + 1), small_gpu(2_000_000))


@pytest.mark.filterwarnings("ignore:With 10 clusters")
@pytest.mark.parametrize("name", ["mixology_celseq2", "mixology_rnamix_celseq2", "zeisel_subset"])
def test_real_counts_by_default(name):
    adata = real_adata(name)
    gn.pp.normalize(adata, method="scnorm")
    values = adata.layers["normalized"].data
    assert np.isfinite(values).all()
    assert (values > 0).all()


def test_memory_for_the_trial_curves_is_counted(small_gpu):
    X = sp.random(400, 2500, 0.03, "csr", random_state=0, data_rvs=np.ones)
    with pytest.raises(InputError, match="30,000 non-zero counts in memory"):
        fitted(X, small_gpu(20_000_000))


def test_depth_that_is_left_is_told():
    rng = np.random.default_rng(0)
    X = rng.poisson(np.outer(rng.lognormal(0, 0.5, 100), rng.lognormal(-2, 1.3, 2000)))
    with pytest.warns(GpunormWarning, match=r"'scnorm' leaves.*pooled"):
        fitted(X)
