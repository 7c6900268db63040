import numpy as np
import pytest
import scipy.sparse as sp
from scipy.cluster.hierarchy import ward
from scipy.spatial.distance import pdist, squareform
from scipy.stats import rankdata, spearmanr

import gpunorm as gn
from gpunorm.factors.clustering import ranks
from gpunorm.factors.clustering.ranks import dynamic_cut, rank_clusters
from gpunorm.matrix import as_counts
from gpunorm.simulation import draw
from tests.matrices import real_counts, shared_path, small_counts, unsorted

DRAWN = draw("strong", n_cells=450, n_genes=200, depth=3)


def labels_of(X, device="cpu", rng=0):
    return rank_clusters(as_counts(X, device), 0.1, rng)


def assert_same_groups(labels, others):
    assert len(set(zip(labels, others, strict=True))) == len(set(labels)) == len(set(others))


@pytest.mark.parametrize("name", ["pbmc3k", "pbmc_facs"])
def test_same_as_scran(name):
    r = np.load(shared_path(f"reference/scran-variance/{name}.npz"))
    counts = as_counts(real_counts(name)[0][r["subset_cells"]], "cpu")
    view = ranks.ranked(counts, 0.1)
    assert np.flatnonzero(view.transform.columns >= 0).tolist() == r["subset_rank_genes"].tolist()
    first = ranks.ranks_on_host(view, np.arange(50))
    distances = ranks.rank_distances(counts.device, first)
    np.testing.assert_allclose(distances, r["subset_rank_distances"], atol=1e-7)
    np.testing.assert_array_equal(rank_clusters(counts, 0.1, 0) + 1, r["subset_ranks_hclust"])


@pytest.mark.parametrize("scale", [1, 40, 0.5])
def test_ranks_and_distances_are_spearmans(device, scale, monkeypatch):
    monkeypatch.setattr(ranks, "MOST_CELLS_PER_BLOCK", 5)
    X = small_counts(12, 300, depth=3)[0] * scale
    X = X[:, X.any(axis=0)]
    counts = as_counts(unsorted(X), device, lambda *_: None)
    found = ranks.ranks_on_host(ranks.ranked(counts, 1e-8), np.arange(12))
    np.testing.assert_array_equal(found, 2 * rankdata(X, axis=1) - X.shape[1] - 1)
    squares = ranks.rank_distances(device, found) ** 2
    np.testing.assert_allclose(squares, (1 - spearmanr(X, axis=1).statistic) / 2, atol=1e-14)


def test_the_cut_keeps_large_branches_and_hands_out_a_small_one():
    centres = np.repeat([[0, 0], [20, 0], [0, 60], [15, -60]], [40, 40, 40, 3], axis=0)
    distances = pdist(centres + np.random.default_rng(0).normal(0, 0.1, centres.shape))
    labels = dynamic_cut(ward(distances), squareform(distances), 20)
    assert_same_groups(labels, np.repeat([0, 1, 2, 1], [40, 40, 40, 3]))


@pytest.mark.parametrize("largest_tree", [4000, 400])
def test_populations_are_found_also_from_a_sample(fast_device, largest_tree, monkeypatch):
    monkeypatch.setattr(ranks, "LARGEST_TREE", largest_tree)
    labels = labels_of(DRAWN.counts, fast_device)
    assert_same_groups(labels, DRAWN.populations)
    np.testing.assert_array_equal(labels, labels_of(DRAWN.counts))


def test_on_disk_and_on_dask(tmp_path, fast_device, monkeypatch):
    anndata, da = pytest.importorskip("anndata"), pytest.importorskip("dask.array")
    monkeypatch.setattr(ranks, "LARGEST_TREE", 400)
    X = DRAWN.counts
    anndata.AnnData(X).write_h5ad(tmp_path / "counts.h5ad")
    backed = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    for stored in backed.X, da.from_array(X, (170, -1), asarray=False):
        with gn.settings.override(scratch=tmp_path, memory="1MB"):
            np.testing.assert_array_equal(labels_of(stored, fast_device), labels_of(X))


def test_empty_cells_tied_cells_copies_and_few_cells():
    X = DRAWN.counts.toarray()
    X[0], X[1] = 0, 2
    labels = labels_of(X)
    assert (labels[0], labels[1:].min()) == (-1, 0)
    assert_same_groups(labels[2:], DRAWN.populations[2:])
    assert not labels_of(X[2:32]).any()
    assert not labels_of(np.tile(X[2], (250, 1))).any()
    assert not labels_of(sp.csr_matrix(np.ones((250, 20), int))).any()


@pytest.mark.parametrize("name", ["osmfish_cortex", "worm_neurons", "islam2011"])
def test_hard_input_is_finite(name, monkeypatch):
    monkeypatch.setattr(ranks, "LARGEST_TREE", 1000)
    factors = gn.size_factors(real_counts(name)[0], method="pooled", clusters="ranks")
    assert np.isfinite(np.log(factors)).all()


def test_as_an_option_of_pooling():
    found = gn.pooled_size_factors(DRAWN.counts, clusters="ranks")
    given = gn.pooled_size_factors(DRAWN.counts, clusters=labels_of(DRAWN.counts))
    np.testing.assert_array_equal(found.size_factors, given.size_factors)
    batch = np.arange(450) % 2
    divided = gn.pooled_size_factors(DRAWN.counts, clusters="ranks", batch=batch)
    assert_same_groups(divided.clusters, 2 * found.clusters + batch)
    with pytest.raises(gn.InputError, match=r"at least 2 genes .* Lower `min_mean`"):
        gn.pooled_size_factors(DRAWN.counts, clusters="ranks", min_mean=1e6)


@pytest.mark.parametrize("has_column", [False, True])
def test_on_anndata_and_the_command_line_a_column_comes_first(has_column, tmp_path):
    adata = pytest.importorskip("anndata").AnnData(DRAWN.counts)
    from gpunorm.cli import main

    if has_column:
        adata.obs["ranks"] = np.arange(450) % 2
    expected = gn.size_factors(adata.X, method="pooled", clusters=adata.obs.get("ranks", "ranks"))
    adata.write_h5ad(source := tmp_path / "in.h5ad")
    options = ["-o", str(tmp_path / "out.h5ad"), "--method", "pooled", "--clusters", "ranks"]
    assert main(["normalize", str(source), *options]) == 0
    gn.pp.size_factors(adata, method="pooled", clusters="ranks")
    for each in adata, gn.read(tmp_path / "out.h5ad"):
        np.testing.assert_allclose(each.obs["size_factors"], expected)
