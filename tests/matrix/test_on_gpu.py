"""A matrix that lies on the GPU and leaves little of its memory free."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import selection
from gpunorm.matrix import as_counts
from gpunorm.matrix.rows import entries_of
from gpunorm.matrix.subset import subset_in_memory
from tests.matrices import dense, with_int64_indices

COUNTS = np.random.default_rng(0).poisson(2, (600, 400)).astype(np.float32)
CSR = sp.csr_matrix(COUNTS)
TWICE = sp.csr_matrix((CSR.data.repeat(2), CSR.indices.repeat(2), 2 * CSR.indptr))
FACTORS = np.linspace(0.5, 2, len(COUNTS))


@pytest.fixture
def crowded(small_gpu, monkeypatch):
    """Puts a matrix on a GPU, which then has no room for another int32 for each entry."""
    gpu = small_gpu(64 << 20)
    monkeypatch.setattr(selection, "find_gpu", lambda: gpu)

    def place(X):
        matrix = getattr(gpu.sparse, type(X).__name__)(X) if sp.issparse(X) else gpu.asarray(X)
        gpu.xp.memory.total_bytes = gpu.xp.memory.used_bytes + 3 * CSR.nnz
        return matrix

    return place


@pytest.mark.parametrize("X", [with_int64_indices(CSR), CSR > 0], ids=["int64 indices", "bool"])
@pytest.mark.parametrize(
    "function",
    [
        gn.gene_deviance,
        lambda X, **device: gn.size_factors(X, method="library", **device),
        lambda X, **device: gn.gene_deviance(X, batch=np.arange(600) % 7, **device),
    ],
    ids=["deviance", "library sizes", "batches"],
)
def test_types_that_kernels_do_not_take_are_converted_by_chunk(crowded, function, X):
    with gn.settings.override(assume_counts=True):
        np.testing.assert_allclose(function(crowded(X)), function(X, device="cpu"), rtol=1e-6)


def test_values_with_int64_indices_are_changed_in_place(crowded):
    gn.pp.log1p(matrix := crowded(with_int64_indices(CSR)))
    np.testing.assert_allclose(dense(matrix), np.log1p(COUNTS), rtol=1e-6)


@pytest.mark.parametrize("cells", [[5, 0, 2, 2, 599, 3], [3]])
def test_scattered_rows_with_int64_indices(gpu, cells):
    X, cells = COUNTS * (np.arange(600) != 3)[:, None], np.array(cells, np.int64)
    source = as_counts(gpu.sparse.csr_array(with_int64_indices(X)), gpu).source
    entries = entries_of(source.read(cells))
    found = [gpu.to_host(each) for each in (entries.rows, entries.genes, entries.values)]
    np.testing.assert_array_equal(found, [*X[cells].nonzero(), X[cells][X[cells] > 0]])


def normalized(X):
    return gn.log_normalize(X, FACTORS)


def without_the_first_cell(X):
    with selection.find_gpu().in_use(None):  # as in the filters, which take an AnnData
        return subset_in_memory(X, np.arange(600) > 0)


@pytest.mark.parametrize(
    ("function", "X"),
    [
        (normalized, CSR),
        (normalized, with_int64_indices(CSR)),
        (normalized, COUNTS),
        (lambda X: gn.pp.log1p(X, copy=True), CSR),
        (without_the_first_cell, CSR),
        (gn.gene_deviance, CSR.tocsc()),
        (gn.gene_deviance, CSR.tocoo()),
        (gn.gene_deviance, TWICE),
    ],
)
def test_a_result_or_a_copy_without_room_names_the_remedy(crowded, function, X):
    with pytest.raises(gn.InputError, match=r"GPU has no room .* host memory"):
        function(crowded(X))
