"""Dask arrays for the tests, and the comparison of every method with its answer in memory."""

from functools import cache
from uuid import uuid4

import anndata
import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from dask.task_spec import DataNode

import gpunorm as gn
from gpunorm.simulation import draw
from tests.matrices import dense


@cache
def counts():
    """Three populations, whose cells are spread over all blocks."""
    X = draw("strong", n_cells=600, n_genes=200).counts
    return X[np.random.default_rng(0).permutation(600)]


def from_blocks(blocks):
    name = f"blocks-{uuid4().hex}"
    graph = {(name, i, 0): DataNode((name, i, 0), block) for i, block in enumerate(blocks)}
    chunks = tuple(block.shape[0] for block in blocks), (blocks[0].shape[1],)
    return da.Array(graph, name, chunks, meta=blocks[0])


def read_lazily(X, path, height):
    getattr(anndata.AnnData(X), f"write_{path.suffix[1:]}")(path)
    if path.suffix == ".zarr":
        return anndata.experimental.read_elem_lazy(zarr.open(path, mode="r")["X"], (height, -1))
    with h5py.File(path) as file:
        return anndata.experimental.read_elem_lazy(file["X"], (height, -1))


def assert_one_answer(array, X, device="cpu"):
    assert_one_answer_of_scaling(array, X, device)
    assert_one_answer_of_count_models(array, X, device)


def assert_one_answer_of_scaling(array, X, device="cpu"):
    batch = np.arange(X.shape[0]) % 2
    for options in {"max_cluster_size": 120}, {"batch": batch, "genes": np.arange(3, X.shape[1])}:
        found = gn.pooled_size_factors(array, device=device, **options)
        expected = gn.pooled_size_factors(X, device="cpu", **options)
        np.testing.assert_array_equal(found.clusters, expected.clusters)
        np.testing.assert_allclose(found.size_factors, expected.size_factors, 1e-6)

    np.testing.assert_allclose(
        gn.size_factors(array, device=device), gn.size_factors(X, device="cpu"), 1e-6
    )
    assert_close_embeddings(
        gn.embed(array, 2, device=device).scores, gn.embed(X, 2, device="cpu").scores, 1e-5
    )
    logged = gn.log_normalize(array, found.size_factors, device=device)
    assert_lazy_and_equal(logged, gn.log_normalize(X, found.size_factors, device="cpu"))


def assert_one_answer_of_count_models(array, X, device):
    def both(function, *arguments, **options):
        options["batch"] = np.arange(X.shape[0]) % 2
        found = function(array, *arguments, device=device, **options)
        return found, function(X, *arguments, device="cpu", **options)

    np.testing.assert_allclose(*both(gn.gene_deviance), 1e-8)
    genes = np.arange(90, 10, -1)
    assert_lazy_and_equal(*both(gn.null_residuals, genes=genes))
    found, expected = both(gn.residual_pca, 2, genes=genes)
    np.testing.assert_allclose(found.variance, expected.variance, 1e-5)
    assert_close_embeddings(found.scores, expected.scores, 1e-5)
    with pytest.warns(gn.GpunormWarning, match="not converged"):
        found, expected = both(gn.glm_pca, 2, genes=genes, max_iter=2)
    np.testing.assert_allclose(found.deviance, expected.deviance, 1e-5)
    assert_close_embeddings(found.scores, expected.scores, 1e-5)


def assert_close_embeddings(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def assert_lazy_and_equal(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert lazy.shape == expected.shape
    blocks = dask.compute(*lazy.to_delayed().ravel())
    assert {(type(block), block.dtype) for block in blocks} == {(type(lazy._meta), lazy.dtype)}
    np.testing.assert_allclose(np.vstack(list(map(dense, blocks))), dense(expected), 1e-5, 1e-5)
