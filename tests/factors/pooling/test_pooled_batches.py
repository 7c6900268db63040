"""Batches that differ in depth, in their mix of cell types and in their genes, with known truth."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.simulation import draw, estimation_error
from tests.matrices import real_counts, small_counts


@cache
def batches(n_batches, n_cells, n_genes=3000, depth=0.5):
    """Depths span a factor of 8, and each batch has 10 abundant genes of its own level."""
    rng = np.random.default_rng(0)
    means = draw("moderate", n_cells=3, n_genes=n_genes, depth=depth).means
    blocks, types, truth = [], [], []
    for level in np.geomspace(0.25, 2, n_batches):
        types.append(rng.choice(3, n_cells, p=rng.dirichlet([1, 1, 1])))
        truth.append(level * 2 ** rng.normal(0, 0.5, n_cells))
        profiles = means * rng.lognormal(0, 0.1, n_genes)
        profiles[:, :10] = rng.uniform(0, 0.03) * depth * n_genes
        expected = truth[-1][:, None] * profiles[types[-1]]
        blocks.append(sp.csr_matrix(rng.poisson(expected * rng.gamma(10, 0.1, expected.shape))))
    order = rng.permutation(n_batches * n_cells)
    return SimpleNamespace(
        X=sp.vstack(blocks, "csr", np.int32)[order],
        batch=np.repeat(np.arange(n_batches), n_cells)[order],
        types=np.concatenate(types)[order],
        truth=np.concatenate(truth)[order],
    )


@pytest.mark.parametrize("clusters", ["auto", "types"])
@pytest.mark.parametrize(("n_batches", "n_cells"), [(4, 700), (40, 75), (100, 25)])
def test_factors_are_comparable_across_batches(n_batches, n_cells, clusters):
    data = batches(n_batches, n_cells)
    clusters = data.types if clusters == "types" else clusters
    factors = gn.size_factors(data.X, method="pooled", batch=data.batch, clusters=clusters)
    library = gn.size_factors(data.X, method="library")
    assert estimation_error(factors, data.truth) < 0.6 * estimation_error(library, data.truth)
    errors = np.log2(factors / data.truth)
    error_per_doubling_of_depth = np.polyfit(data.batch * 3 / (n_batches - 1), errors, 1)[0]
    assert abs(error_per_doubling_of_depth) < 0.02


def test_small_thinned_batches_of_real_cells_keep_their_level():
    X, labels = real_counts("pbmc_facs")
    rng = np.random.default_rng(0)
    batch = rng.integers(10, size=len(labels))
    kept, thinned = np.geomspace(0.2, 1, 10)[batch], X.copy()
    thinned.data = rng.binomial(X.data, np.repeat(kept, np.diff(X.indptr)))
    expected = gn.size_factors(X, method="pooled", clusters=labels) * kept
    errors = np.log2(
        gn.size_factors(thinned, method="pooled", clusters=labels, batch=batch) / expected
    )
    assert abs(np.polyfit(np.log2(kept), errors, 1)[0]) < 0.02


@pytest.mark.parametrize("clusters", ["auto", None])
def test_clusters_stay_inside_a_batch(clusters):
    data = batches(4, 700)
    found = gn.pooled_size_factors(data.X, batch=data.batch, clusters=clusters).clusters
    assert len(set(zip(found, data.batch, strict=True))) == len(set(found)) >= 4


def test_pools_stay_inside_a_batch(fast_device):
    X, _ = small_counts(300, 400)
    batch = np.arange(300) % 2
    together = gn.size_factors(X, method="pooled", batch=batch, clusters=None, device=fast_device)
    for cells in batch == 0, batch == 1:
        alone = gn.size_factors(X[cells], method="pooled", clusters=None, device="cpu")
        np.testing.assert_allclose(together[cells] / together[cells].mean(), alone, rtol=1e-6)
    on_cpu = gn.size_factors(X, method="pooled", batch=batch, clusters=None, device="cpu")
    np.testing.assert_allclose(together, on_cpu, rtol=1e-6)


def test_parts_too_small_for_pools_follow_their_totals():
    X, _ = small_counts(200, 200)
    X[0] = 0
    batch = np.r_[np.arange(80), np.full(25, 80), np.full(95, 81)]
    with pytest.warns(gn.GpunormWarning, match="empty"):
        result = gn.pooled_size_factors(X, batch=batch, clusters=None)
    assert result.status.tolist() == ["empty"] + ["library_size"] * 104 + ["pooled"] * 95
    assert result.clusters[0] == -1
    ratios = result.size_factors[1:80] / X[1:80].sum(axis=1)
    np.testing.assert_allclose(ratios, ratios[0])


def test_one_batch_is_no_batch():
    X, _ = small_counts(300, 200)
    np.testing.assert_array_equal(
        gn.size_factors(X, method="pooled", batch=["a"] * 300), gn.size_factors(X, method="pooled")
    )


def test_given_labels_name_the_reference_and_are_returned():
    data = batches(4, 700)
    options = {"batch": data.batch, "clusters": np.array(list("abc"))[data.types]}
    first, last = (gn.pooled_size_factors(data.X, reference_cluster=c, **options) for c in "ac")
    np.testing.assert_array_equal(first.clusters, options["clusters"])
    assert 0 < estimation_error(first.size_factors, last.size_factors) < 0.03


@pytest.mark.parametrize(
    ("batch", "message"), [([0, 1], "length 2"), ([None] + ["a"] * 74, "missing labels")]
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(gn.InputError, match=f"`batch` has {message}"):
        gn.size_factors(small_counts()[0], method="pooled", batch=batch)


def test_batch_may_name_a_column():
    adata = gn.simulate(n_cells=300, n_genes=200)
    adata.obs["donor"] = ["x", "y"] * 150
    gn.pp.normalize(adata, method="pooled", batch="donor")
    expected = gn.size_factors(adata.X, method="pooled", batch=np.arange(300) % 2)
    np.testing.assert_array_equal(adata.obs["size_factors"], expected)
    assert adata.uns["gpunorm"]["size_factors"]["params"]["batch"] == "donor"


@pytest.mark.parametrize("method", ["pooled", "refined"])
@pytest.mark.parametrize("clusters", ["auto", None])
def test_the_order_of_the_samples_does_not_matter(method, clusters):
    X = gn.simulate("strong", n_cells=4500, n_genes=400).X
    batch = np.array(["a", "b", "c"])[np.arange(4500) % 3]
    found = []
    for names in "abc", "cab":
        order = np.concatenate([np.flatnonzero(batch == name) for name in names])
        labels = pd.Categorical(batch[order], categories=list(names))
        factors = gn.size_factors(X[order], method=method, batch=labels, clusters=clusters)
        found.append(factors[np.argsort(order)])
    np.testing.assert_allclose(*found, rtol=1e-9)
