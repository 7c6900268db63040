"""Counts for the tests, and the forms in which users hold them."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from gpunorm.simulation import draw

SHARED = Path(os.environ.get("GPUNORM_SHARED", Path(__file__).parents[2] / "shared"))


def shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip("the folder of real data and R results is absent")
    return SHARED / name


def real_adata(name):
    return pytest.importorskip("anndata").read_h5ad(shared_path(f"data/{name}.h5ad"))


@cache
def real_counts(name):
    """Counts and label codes as the R references saw them: without spike-ins and empty cells."""
    adata = real_adata(name)
    X = adata.X[:, ~adata.var["spike_in"].to_numpy()] if "spike_in" in adata.var else adata.X
    cells = np.asarray(X.sum(axis=1)).ravel() > 0
    return X[cells], adata.obs["label"].cat.codes.to_numpy()[cells]


def small_counts(n_cells=75, n_genes=90, *, depth=1.0, rng=0):
    """A dense int32 matrix of three populations, and the populations."""
    simulation = draw("moderate", n_cells=n_cells, n_genes=n_genes, depth=depth, rng=rng)
    return simulation.counts.toarray(), simulation.populations


def thinned(X, shares, seed=0):
    """Each molecule of a CSR matrix is kept with its cell's chance."""
    X = X.copy()
    chances = np.repeat(np.broadcast_to(shares, X.shape[0]), np.diff(X.indptr))
    X.data[:] = np.random.default_rng(seed).binomial(X.data.astype(np.int64), chances)
    X.eliminate_zeros()
    return X


def with_empty_droplets(cells, n_droplets):
    """The cells, and then droplets with about three molecules of their average each."""
    rng, ambient = np.random.default_rng(0), cells.sum(axis=0).A1
    rows = np.repeat(np.arange(n_droplets), 1 + rng.poisson(2, n_droplets))
    genes = rng.choice(len(ambient), len(rows), p=ambient / ambient.sum())
    entries = np.ones(len(rows), cells.dtype), (rows, genes)
    return sp.vstack([cells, sp.csr_matrix(entries, (n_droplets, len(ambient)))], "csr")


def totals(*groups):
    """Each group is its number of barcodes, their median total, and the spread of its log."""
    rng = np.random.default_rng(0)
    return np.concatenate([rng.poisson(rng.lognormal(np.log(m), s, n)) for n, m, s in groups])


def drawn_from(cells, sizes, seed=0):
    """Barcodes with these totals, all of the cells' average profile."""
    rows, ambient = np.repeat(np.arange(len(sizes)), sizes), cells.sum(axis=0).A1
    genes = np.random.default_rng(seed).choice(len(ambient), len(rows), p=ambient / ambient.sum())
    return sp.csr_matrix((np.ones(len(rows), np.int32), (rows, genes)), (len(sizes), len(ambient)))


def dense(matrix):
    matrix = matrix.get() if hasattr(matrix, "get") and not sp.issparse(matrix) else matrix
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def with_int64_indices(X):
    csr = sp.csr_array(X)
    csr.indices, csr.indptr = csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    return csr


def from_shuffled_entries(rows, genes, values, shape):
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows))
    offsets = np.searchsorted(rows[order], np.arange(shape[0] + 1))
    return sp.csr_matrix((values[order], genes[order], offsets), shape=shape)


def unsorted(X):
    rows, genes = np.nonzero(X)
    return from_shuffled_entries(rows, genes, X[rows, genes], X.shape)


def with_explicit_zeros(X):
    rows, genes = np.indices(X.shape).reshape(2, -1)
    return from_shuffled_entries(rows, genes, X.ravel(), X.shape)


def with_duplicates(X):
    """One entry a molecule, in a type whose sums would overflow."""
    rows, genes = (np.repeat(index, X[X > 0]) for index in np.nonzero(X))
    return from_shuffled_entries(rows, genes, np.ones(len(rows), np.int8), X.shape)


def read_only(X):
    csr = sp.csr_matrix(X)
    for array in csr.data, csr.indices, csr.indptr:
        array.flags.writeable = False
    return csr


#: Each makes the same counts from a dense int32 matrix.
HOST_FORMS = {
    "dense": lambda X: X,
    "dense column-major": np.asfortranarray,
    "dense strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "dense float16": lambda X: X.astype(np.float16),
    "dense big-endian": lambda X: X.astype(">f4"),
    "dense uint64": lambda X: X.astype(np.uint64),
    "csr": sp.csr_matrix,
    "csr array": sp.csr_array,
    "csc": sp.csc_matrix,
    "csc array": sp.csc_array,
    "coo": sp.coo_matrix,
    "coo array with duplicates": lambda X: sp.coo_array(with_duplicates(X)),
    "lil": sp.lil_matrix,
    "csr uint16": lambda X: sp.csr_matrix(X.astype(np.uint16)),
    "csr uint32": lambda X: sp.csr_matrix(X.astype(np.uint32)),
    "csr int64": lambda X: sp.csr_matrix(X.astype(np.int64)),
    "csr float32": lambda X: sp.csr_matrix(X.astype(np.float32)),
    "csr float64": lambda X: sp.csr_matrix(X.astype(np.float64)),
    "int64 indices": with_int64_indices,
    "unsorted": unsorted,
    "explicit zeros": with_explicit_zeros,
    "duplicates": with_duplicates,
    "read-only": read_only,
}

#: The same in a GPU's memory.
GPU_FORMS = {
    "dense int32": lambda gpu, X: gpu.asarray(X),
    "dense column-major": lambda gpu, X: gpu.asarray(X.T.astype(np.float32)).T,
    "csr": lambda gpu, X: gpu.sparse.csr_matrix(sp.csr_matrix(X.astype(np.float32))),
    "csr array": lambda gpu, X: gpu.sparse.csr_array(with_int64_indices(X.astype(np.float64))),
    "csc": lambda gpu, X: gpu.sparse.csc_matrix(sp.csc_matrix(X.astype(np.float32))),
    "coo": lambda gpu, X: gpu.sparse.coo_matrix(sp.coo_matrix(X.astype(np.float32))),
    "unsorted": lambda gpu, X: gpu.sparse.csr_matrix(unsorted(X.astype(np.float32))),
}


def awkward_counts(n_cells=60, n_genes=70, **options):
    """Counts with an empty cell, an all-zero gene, a gene absent from one batch and an abundant
    gene; and three interleaved batches."""
    X, _ = small_counts(n_cells, n_genes, **options)
    batch = np.arange(n_cells) % 3
    X[:, 2] += np.random.default_rng(0).poisson(300, n_cells)
    X[4], X[:, 5], X[batch == 1, 6] = 0, 0, 0
    return X, batch
