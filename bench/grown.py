"""Count matrices of any size with real sparsity.

Each grown cell is the sum of two random cells of one label, with each molecule kept with
probability 0.8. The label serves as the cluster.
"""

import os
from pathlib import Path

import numba
import numpy as np
import scipy.sparse

DATA = Path(os.environ.get("GPUNORM_SHARED", Path(__file__).parents[2] / "shared")) / "data"
KEPT_SHARE = 0.8


def seed_cells() -> tuple[scipy.sparse.csr_matrix, np.ndarray, str]:
    """The cells to grow from, their labels, and their origin in words."""
    path = DATA / "pbmc_facs.h5ad"
    if not path.exists():
        return *stand_in(), "a simulated stand-in for pbmc_facs"
    import anndata

    adata = anndata.read_h5ad(path)
    return adata.X, adata.obs["label"].cat.codes.to_numpy(), "pbmc_facs"


def stand_in(n_genes: int = 16_791) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    """Ten populations with about the shape, depth and sparsity of `pbmc_facs`."""
    rng = np.random.default_rng(0)
    base = rng.lognormal(0, 2.8, n_genes)
    blocks = []
    for _ in range(10):
        profile = base * rng.lognormal(0, 0.4, base.size)
        depth = rng.lognormal(np.log(1900), 0.4, 377)
        blocks.append(
            scipy.sparse.csr_matrix(rng.poisson(np.outer(depth, profile / profile.sum())))
        )
    return scipy.sparse.vstack(blocks, "csr", np.int32), np.repeat(np.arange(10), 377)


def grow(n_cells: int, seed: int = 0, origin=None) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    """Grown cells as float32 CSR, as scanpy holds counts, and their labels.

    `origin` is the cells to grow from and their labels, by default `seed_cells`.
    """
    cells, labels = origin or seed_cells()[:2]
    rng = np.random.default_rng(seed)
    first = rng.integers(len(labels), size=n_cells)
    by_label, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    second = by_label[
        (np.cumsum(sizes) - sizes)[labels[first]] + rng.integers(sizes[labels[first]])
    ]

    cells.sort_indices()
    arguments = (cells.indptr, cells.indices, cells.data, first, second, rng.integers(2**31))
    indptr = np.zeros(n_cells + 1, np.int64)
    _thin_pairs(*arguments, indptr, np.empty(0, np.int32), np.empty(0, np.float32))
    np.cumsum(indptr, out=indptr)
    indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    _thin_pairs(*arguments, indptr, indices, data)
    grown = scipy.sparse.csr_matrix((data, indices, indptr), shape=(n_cells, cells.shape[1]))
    return grown, labels[first]


@numba.njit(parallel=True, cache=True)
def _thin_pairs(indptr, indices, data, first, second, seed, out_indptr, out_indices, out_data):
    """Fills the output; given an empty one, it writes the row lengths to `out_indptr[1:]`."""
    counting, past_the_end = out_data.size == 0, 2**31 - 1
    for cell in numba.prange(first.size):
        state = np.uint64(seed + cell) * np.uint64(0x9E3779B97F4A7C15)
        a, a_end = indptr[first[cell]], indptr[first[cell] + 1]
        b, b_end = indptr[second[cell]], indptr[second[cell] + 1]
        length = 0
        while a < a_end or b < b_end:
            gene_a = indices[a] if a < a_end else past_the_end
            gene_b = indices[b] if b < b_end else past_the_end
            gene, molecules, kept = min(gene_a, gene_b), 0, 0
            if gene_a == gene:
                molecules, a = molecules + data[a], a + 1
            if gene_b == gene:
                molecules, b = molecules + data[b], b + 1
            for _ in range(molecules):  # a generator of its own makes both passes draw alike
                state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                kept += (state >> np.uint64(32)) < KEPT_SHARE * 2**32
            if kept and not counting:
                out_indices[out_indptr[cell] + length] = gene
                out_data[out_indptr[cell] + length] = kept
            length += kept > 0
        if counting:
            out_indptr[cell + 1] = length
