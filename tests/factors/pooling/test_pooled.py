import numba
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.simulation import draw, estimation_error
from tests.matrices import real_adata, real_counts, small_counts
from tests.reference import pooling as plain


def assert_like_the_plain_way(X, labels, device, **options):
    result = gn.pooled_size_factors(X, clusters=labels, device=device, **options)
    factors, pooled = plain.pooled_size_factors(X, labels, **options)
    np.testing.assert_allclose(result.size_factors, factors, rtol=1e-6)
    np.testing.assert_array_equal(result.status == "pooled", pooled)
    return result


@pytest.mark.parametrize(
    "options",
    [{}, {"max_cluster_size": 22}, {"min_mean": 0}, {"pool_sizes": [4, 2, 9]}, {"min_mean": 1e9}],
    ids=str,
)
def test_against_the_plain_way(device, options):
    X, labels = small_counts(n_cells=100)
    labels[:10] = 2
    assert_like_the_plain_way(X, labels, device, **options)


@pytest.mark.parametrize("seed", range(3))
def test_cells_on_the_bound_get_the_median_of_the_free_ones(fast_device, seed):
    X, _ = small_counts(n_cells=200, n_genes=12, depth=2, rng=seed)
    X[::9, 0] += 1000  # cells that one gene dominates look almost empty in the others
    result = assert_like_the_plain_way(X, np.zeros(200), fast_device)
    assert 0 < (result.status == "library_size").sum() < 100


def test_pools_whose_medians_are_all_zero_give_library_sizes(fast_device):
    X = np.diag(np.arange(1, 301))
    result = gn.pooled_size_factors(X, clusters=None, min_mean=0, device=fast_device)
    np.testing.assert_allclose(result.size_factors, X.sum(axis=1) / X.sum(axis=1).mean())
    assert set(result.status) == {"library_size"}


def test_clusters_with_no_gene_in_common_are_scaled_by_their_totals(device):
    X, _ = small_counts(n_cells=25, n_genes=20)
    assert_like_the_plain_way(sp.block_diag([X, 3 * X]).toarray(), np.repeat([0, 1], 25), device)


@pytest.mark.parametrize("n_cells", [1, 2, 20, 21, 60])
@pytest.mark.parametrize("clusters", ["auto", None])
def test_few_cells(device, n_cells, clusters):
    X, _ = small_counts(n_cells)
    result = gn.pooled_size_factors(X, clusters=clusters, device=device)
    np.testing.assert_allclose(
        result.size_factors, plain.pooled_size_factors(X, np.zeros(n_cells))[0], rtol=1e-6
    )
    assert (result.size_factors > 0).all()
    assert set(result.status) == {"pooled" if n_cells > 20 else "library_size"}


def test_clusters_of_one_cell(device):
    X, labels = small_counts(depth=100)  # for shallow ones, see test_rescaling_tiny_clusters.py
    labels[[3, 40]] = 7, 9
    result = assert_like_the_plain_way(X, labels, device)
    assert np.flatnonzero(result.status == "library_size").tolist() == [3, 40]
    assert (assert_like_the_plain_way(X, np.arange(len(X)), device).size_factors > 0).all()


@pytest.mark.parametrize("auto", [False, True])
def test_empty_cells_take_no_part(fast_device, auto):
    X, labels = small_counts(n_cells=330)
    empty = np.isin(np.arange(330), [0, 100, 329])
    X[empty], labels[0] = 0, 5
    with pytest.warns(gn.GpunormWarning, match="3 of 330 cells are empty") as warned:
        result = gn.pooled_size_factors(X, clusters="auto" if auto else labels, device=fast_device)
    assert [warning.filename for warning in warned] == [__file__]
    without = gn.size_factors(
        X[~empty], method="pooled", clusters="auto" if auto else labels[~empty], device="cpu"
    )
    np.testing.assert_allclose(result.size_factors[~empty], without, rtol=1e-9)
    assert not result.size_factors[empty].any()
    np.testing.assert_array_equal(result.status == "empty", empty)


def test_no_counts_at_all(device):
    with pytest.raises(gn.InputError, match="No cell has any counts"):
        gn.pooled_size_factors(sp.csr_matrix((300, 5)), device=device)


def test_min_mean_follows_the_depth_before_the_mask():
    X, _ = small_counts(n_cells=10, depth=2000)
    assert gn.pooled_size_factors(X, genes=[0, 1, 2]).min_mean == 1
    assert gn.pooled_size_factors(X // 100).min_mean == 0.1


@pytest.mark.filterwarnings("ignore:.*cells are empty")
@pytest.mark.parametrize(
    "options", [{}, {"min_mean": 0}, {"clusters": None}, {"pool_sizes": [20, 40, 60]}], ids=str
)
@pytest.mark.parametrize("name", ["osmfish_cortex", "worm_neurons"])
def test_small_panels_and_shallow_cells(name, options):
    X = real_adata(name).X
    totals = np.asarray(X.sum(axis=1)).ravel()
    factors = gn.size_factors(X, method="pooled", **options)
    assert np.isfinite(factors).all()
    np.testing.assert_array_equal(factors > 0, totals > 0)
    assert (factors >= 0.01 * totals / totals.mean()).all()


def test_the_bound_on_a_real_panel(fast_device):
    X, labels = real_counts("osmfish_cortex")
    result = assert_like_the_plain_way(X.toarray(), labels, fast_device, max_cluster_size=300)
    assert (result.status == "library_size").any()


@pytest.mark.parametrize("seed", range(5))
def test_multiples_of_one_profile_get_factors_like_their_totals(fast_device, seed):
    rng = np.random.default_rng(seed)
    multiples = rng.integers(1, 30, rng.integers(30, 300))
    X = np.outer(multiples, rng.poisson(2, rng.integers(10, 200)))
    for clusters in "auto", rng.integers(3, size=len(X)):
        factors = gn.size_factors(X, method="pooled", clusters=clusters, device=fast_device)
        np.testing.assert_allclose(factors, multiples / multiples.mean(), rtol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_genes_does_not_matter(fast_device, seed):
    X, _ = small_counts(n_cells=400, n_genes=1200, rng=seed)
    shuffled = X[:, np.random.default_rng(seed).permutation(X.shape[1])]
    np.testing.assert_allclose(
        gn.size_factors(shuffled, method="pooled", device=fast_device),
        gn.size_factors(X, method="pooled", device="cpu"),
        rtol=1e-9,
    )


def test_a_gene_mask_equals_dropping_the_genes(fast_device):
    X, _ = small_counts(n_cells=400, n_genes=300)
    mask = np.arange(300) % 3 > 0
    np.testing.assert_allclose(
        gn.size_factors(X, method="pooled", genes=mask, device=fast_device),
        gn.size_factors(X[:, mask], method="pooled"),
        rtol=1e-9,
    )


def test_the_same_bits_for_any_number_of_threads(monkeypatch):
    X = draw("moderate", n_cells=4000, n_genes=600).counts * 1.1
    results = []
    for threads in 1, 2, 7:
        monkeypatch.setattr(numba, "get_num_threads", lambda threads=threads: threads)
        results.append(gn.size_factors(X, method="pooled", device="cpu"))
    np.testing.assert_array_equal(results, [results[0]] * 3)


def test_chunk_sizes_do_not_matter():
    X = draw("moderate", n_cells=900, n_genes=300).counts
    tiny = CpuDevice(chunk_bytes=20_000, tile_bytes=20_000)
    np.testing.assert_allclose(
        gn.size_factors(X, method="pooled", device=tiny),
        gn.size_factors(X, method="pooled"),
        rtol=1e-9,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": "leiden"}, "Column names work in gpunorm.pp"),
        ({"clusters": [0, 1]}, "length 2, but the matrix has 75 cells"),
        ({"clusters": [None] + ["a"] * 74}, "missing labels for 1 of 75"),
        ({"pool_sizes": []}, "pool_sizes"),
        ({"pool_sizes": [21, 21]}, "distinct"),
        ({"pool_sizes": [0]}, "at least 1"),
        ({"pool_sizes": [2.5]}, "whole number"),
        ({"min_mean": -1}, "min_mean"),
        ({"min_mean": np.nan}, "min_mean"),
        ({"max_cluster_size": 0}, "max_cluster_size"),
        ({"clusters": ["a"] * 75, "reference_cluster": "b"}, "clusters with counts are 'a'"),
        ({"scaling": np.zeros(75)}, "must be positive"),
        ({"scaling": np.ones(3)}, "length 3"),
        ({"genes": np.zeros(90, bool)}, "no gene"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gn.InputError, match=message):
        gn.pooled_size_factors(small_counts()[0], **options)


@pytest.mark.parametrize("stray", [0, 0.002, 0.02, 0.08])
@pytest.mark.parametrize("reference", [True, False])
def test_two_species_keep_their_totals_scale(fast_device, stray, reference):
    rng, first = np.random.default_rng(0), np.arange(200) < 100
    truth, genes = rng.lognormal(0, 0.3, 200), rng.gamma(2, 5, 1000)
    own = first[:, None] == (np.arange(1000) < 600)
    shares = np.where(own, genes, stray * genes)
    X = rng.poisson(5000 * truth[:, None] * shares / shares.sum(axis=1, keepdims=True))
    found = gn.size_factors(
        X, method="pooled", clusters=first, reference_cluster=reference, device=fast_device
    )
    assert estimation_error(found, truth) < 0.1
