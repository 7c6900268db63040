"""Dask arrays on the default scheduler."""

import pickle
import subprocess
import sys
import threading
import tracemalloc

import anndata
import dask
import dask.array as da
import numba
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix import as_counts
from tests.matrices import dense, with_duplicates
from tests.matrix.dask.answers import (
    assert_close_embeddings,
    assert_one_answer,
    assert_one_answer_of_scaling,
    counts,
    from_blocks,
    read_lazily,
)

FORMS = {
    "csr": lambda X: da.from_array(X, (130, -1)),
    "csr array, one block": lambda X: da.from_array(sp.csr_array(X, dtype=np.float64), -1),
    "dense": lambda X: da.from_array(X.toarray().astype(np.uint16), (250, -1)),
    "dense tiles": lambda X: da.from_array(X.toarray(), (250, 70)),
    "csc columns": lambda X: da.from_array(X.tocsc(), (-1, 70)),
    "csc tiles": lambda X: da.from_array(X.tocsc(), ((250, 350), 70)),
    "csc rows": lambda X: da.from_array(X.tocsc(), (250, -1)),
    "uneven and empty blocks": lambda X: from_blocks([X[:1], X[:0], X[1:400], X[400:]]),
    "duplicates": lambda X: from_blocks([X[:300], with_duplicates(X[300:].toarray())]),
    "unknown height": lambda X: da.from_array(X.toarray(), (250, -1))[da.ones(600, chunks=250) > 0],
}


@pytest.mark.parametrize("form", FORMS)
def test_one_answer_in_every_form(form):
    check = assert_one_answer if form in ("dense", "duplicates") else assert_one_answer_of_scaling
    check(FORMS[form](counts()), counts())


def test_large_and_fractional_counts_are_gathered_unchanged():
    blocks = [counts()[:200] * 1.0, counts()[200:400] * 70_000.0, counts()[400:] * 1.5]
    assert_one_answer_of_scaling(from_blocks(blocks), sp.vstack(blocks))


@pytest.mark.parametrize(("suffix", "height"), [("h5ad", 1000), ("zarr", 151)])
def test_one_answer_from_a_file(tmp_path, suffix, height):
    assert_one_answer(read_lazily(counts(), tmp_path / f"in.{suffix}", height), counts())


@pytest.mark.parametrize("form", ["host", "sparse", "dense"])
def test_one_answer_on_a_gpu(gpu, form):
    X = counts()[::2, :100].astype(np.float32)
    move = {
        "host": lambda block: block,
        "sparse": gpu.sparse.csr_matrix,
        "dense": lambda block: gpu.asarray(block.toarray()),
    }[form]
    assert_one_answer(from_blocks([move(X[:110]), move(X[110:])]), X, gpu)


def test_a_gpu_is_found_anew_where_it_is_unpickled(found_gpu):
    assert pickle.loads(pickle.dumps(found_gpu)) is found_gpu


def counting_reads(X, height):
    """A Dask array of X, and the list to which each block's number is added when it is made."""
    reads = []

    def read(block_id):
        reads.append(block_id[0])
        return X[block_id[0] * height : (block_id[0] + 1) * height]

    chunks = (height,) * (X.shape[0] // height), (X.shape[1],)
    return da.map_blocks(read, chunks=chunks, meta=X[:0, :0], name="read"), reads


@pytest.mark.parametrize("form", [sp.csc_array, np.asarray])
def test_blocks_of_genes_are_read_once_and_never_all_held(form):
    block = form(np.random.default_rng(0).poisson(2, (4000, 25)).astype(np.float64))
    reads = []

    def read(block_id):
        reads.append(block_id[1])
        return block * (block_id[1] + 1)

    array = da.map_blocks(read, chunks=((4000,), (25,) * 30), meta=block[:0, :0], name="columns")
    with gn.settings.override(memory="8MB"), dask.config.set({"array.chunk-size": "1MB"}):
        gn.log_normalize(array[:, :50], np.ones(4000))  # compiles
        reads.clear()
        tracemalloc.start()
        logged = gn.log_normalize(array, np.ones(4000))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8e6  # the matrix takes 24 MB or more
    expected = np.log1p(np.kron(np.arange(1, 31), dense(block)))
    np.testing.assert_allclose(dense(logged.compute()), expected)
    np.testing.assert_allclose(
        dense(pickle.loads(pickle.dumps(logged))[:9].compute()), expected[:9]
    )
    assert reads == list(range(30))


def test_small_blocks_that_share_a_task_give_one_answer():
    assert_one_answer(counting_reads(counts(), 15)[0], counts())


def test_matrix_results_are_lazy_and_keep_their_inputs():
    array, reads = counting_reads(counts(), 100)
    factors = np.ones(600)
    logged = gn.log_normalize(array, factors)
    assert sorted(reads) == list(range(6))  # the check that these are counts
    factors[:] = 2
    np.testing.assert_allclose(dense(logged[:50].compute()), np.log1p(dense(counts()[:50])), 1e-6)
    assert reads[6:] == [0]


@pytest.mark.parametrize(("share", "passes"), [(2, 1), (0.4, 3)])
def test_groups_are_gathered_in_as_few_passes_as_the_budget_allows(monkeypatch, share, passes):
    X = counts()
    array, reads = counting_reads(X, 20)
    opened = as_counts(array, "cpu")
    monkeypatch.setattr(gn.settings, "memory", share * X.nnz * 8)
    cells, offsets = np.random.default_rng(0).permutation(600), np.arange(0, 601, 10)
    reads.clear()

    def describe(rows, groups, members):
        np.testing.assert_array_equal(members, cells[offsets[groups.start] : offsets[groups.stop]])
        return [rows.values[a:b].sum() for a, b in zip(rows.starts, rows.ends, strict=True)]

    totals = list(opened.map_groups(describe, cells, offsets, cells))
    np.testing.assert_array_equal(np.concatenate(totals), opened.totals[cells])
    assert np.bincount(reads).max() == passes


@pytest.mark.parametrize("tight", [False, True])
def test_tasks_share_the_threads_and_the_budget(monkeypatch, tight):
    opened = as_counts(da.from_array(counts(), (50, -1)), "cpu")
    if tight:
        monkeypatch.setattr(gn.settings, "memory", counts().nnz * 8 // 3)
    seen = opened.map(lambda _: (threading.get_ident(), numba.get_num_threads()))
    tasks_at_once, threads = (set(each) for each in zip(*seen, strict=True))
    assert threads == {numba.get_num_threads() if tight else 1}
    assert len(tasks_at_once) <= (1 if tight else numba.get_num_threads())


def test_the_users_scheduler_is_used():
    opened = as_counts(da.from_array(counts(), (50, -1)), "cpu")
    with dask.config.set(scheduler="synchronous"):
        assert set(opened.map(lambda _: threading.get_ident())) == {threading.get_ident()}


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (lambda: da.from_array(counts().log1p(), (100, -1)), "log-transformed"),
        (lambda: from_blocks([counts(), -counts()[:5]]), "negative.*first in cell 600"),
        (lambda: da.ones(5), "cells x genes"),
        (lambda: da.ones((0, 5)), "cells x genes"),
        (lambda: da.ones((5, 5), dtype=complex), "integers or floats"),
    ],
)
def test_bad_input_is_refused(matrix, message):
    with pytest.raises(gn.InputError, match=message):
        gn.size_factors(matrix())


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_lazy_anndata(tmp_path, suffix):
    adata = gn.simulate(n_cells=300, n_genes=200)
    adata.obs["donor"] = np.array(["x", "y"] * 150)
    adata.var["spike_in"], adata.var["chosen"] = np.arange(200) < 5, np.arange(200) < 150
    getattr(adata, f"write_{suffix}")(tmp_path / f"in.{suffix}")
    lazy = anndata.experimental.read_lazy(tmp_path / f"in.{suffix}")
    for each in adata, lazy:
        gn.pp.normalize(each, clusters="label", batch="donor", genes="chosen")
        gn.pp.highly_deviant_genes(each, n_top_genes=50, batch="donor")
        gn.pp.residual_pca(each, 2)
    assert isinstance(lazy.layers["normalized"], da.Array)
    with pytest.raises(gn.InputError, match="no such column"):
        gn.pp.normalize(lazy, batch="plate")

    lazy.to_memory().write_h5ad(tmp_path / "out.h5ad")
    written = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_allclose(written.obs["size_factors"], adata.obs["size_factors"], 1e-9)
    assert list(written.obs["size_factor_status"]) == list(adata.obs["size_factor_status"])
    np.testing.assert_allclose(*(dense(a.layers["normalized"]) for a in (written, adata)), 1e-6)
    assert list(written.var["highly_variable"]) == list(adata.var["highly_variable"])
    assert_close_embeddings(written.obsm["X_pca"], adata.obsm["X_pca"], 1e-5)
    gn.pp.size_factors(lazy, method="library")
    assert "size_factor_status" not in lazy.obs


def test_query_planning():
    """It must be set before Dask's arrays are imported."""
    script = """
import dask
dask.config.set({"array.query-planning": True})
import dask.array as da, numpy as np, scipy.sparse as sp
import gpunorm as gn
from tests.matrices import dense, small_counts

X = small_counts(90, 40)[0]
by_gene = da.from_array(X, (-1, 15))
sparse = by_gene.map_blocks(sp.csc_matrix, meta=sp.csc_matrix(X[:0]))
for array in by_gene.rechunk((40, 40)) + 0, by_gene, sparse:
    factors = gn.size_factors(array, method="pooled")
    logged = gn.log_normalize(array, factors)
    assert isinstance(logged, da.Array)
    expected = gn.log_normalize(X, gn.size_factors(X, method="pooled"))
    np.testing.assert_allclose(dense((2 * logged)[:50].compute()), 2 * expected[:50], rtol=1e-6)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_spike_ins_and_names_of_a_lazy_anndata_without_its_index(tmp_path):
    adata = anndata.AnnData(sp.csr_matrix([[5.0, 5, 90], [5, 15, 0]]))
    adata.var_names = ["A", "B", "ERCC-00002"]
    adata.write_h5ad(tmp_path / "lazy.h5ad")
    lazy = anndata.experimental.read_lazy(tmp_path / "lazy.h5ad", load_annotation_index=False)
    for genes, expected in (None, [2 / 3, 4 / 3]), (["A"], [1, 1]):
        gn.pp.size_factors(lazy, method="library", genes=genes)
        np.testing.assert_allclose(np.asarray(lazy.obs["size_factors"]), expected)
