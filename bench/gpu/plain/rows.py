"""Sparse rows as arrays."""

import numpy as np

CELLS_PER_BLOCK = 20_000


def totals_of(xp, X):
    return xp.asarray(X.sum(axis=1), np.float64).ravel()


def rows_of_entries(xp, X):
    return xp.searchsorted(X.indptr, xp.arange(X.nnz, dtype=X.indptr.dtype), "right") - 1


def dense(xp, X):
    """cupyx's `toarray` would sort the entries first."""
    block = xp.zeros(X.shape, X.dtype)
    block[rows_of_entries(xp, X), X.indices] = X.data
    return block


def blocks_of(X):
    for first in range(0, X.shape[0], CELLS_PER_BLOCK):
        yield X[first : first + CELLS_PER_BLOCK]


def dense_columns(xp, X, genes):
    return xp.concatenate([dense(xp, block)[:, genes] for block in blocks_of(X)])
