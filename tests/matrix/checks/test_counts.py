import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix import as_counts
from tests.matrices import small_counts

X = small_counts(n_cells=40, depth=5)[0].astype(np.float32)
PER_MILLION = X / X.sum(axis=1, keepdims=True) * 1e6


def with_entry(value):
    changed = X.copy()
    changed[17, 4] = value
    return changed


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (with_entry(np.nan), r"NaN values in 1 of 40 cells \(first in cell 17\)"),
        (with_entry(np.inf), "infinite values"),
        (with_entry(-1), "negative values"),
        (with_entry(-1).astype(np.int32), "negative values"),
        ((X - X.mean(axis=0)) / (1 + X.std(axis=0)), "scaled"),
        (np.log1p(X), "log-transformed"),
        (np.log2(1 + PER_MILLION), "log-transformed"),
        (PER_MILLION, "already normalized"),
    ],
)
def test_what_is_not_counts_is_named(device, form, matrix, message):
    with pytest.raises(gn.InputError, match=f"{message}.*Pass the raw counts"):
        as_counts(form(matrix), device)


@pytest.mark.parametrize(
    "matrix", [X * 0.93, X[:1] * 0.93, np.ones((5, 4)), X > 2, with_entry(-0.0)], ids=range(5)
)
def test_fractional_small_or_level_counts_are_accepted(device, matrix):
    np.testing.assert_allclose(as_counts(matrix, device).totals, matrix.sum(axis=1, dtype=float))


@pytest.mark.parametrize("index", [-1, 90])
def test_indices_out_of_range(device, index):
    matrix = sp.csr_matrix(X)
    matrix.indices[100] = index
    with pytest.raises(gn.InputError, match="damaged: column indices"):
        as_counts(matrix, device)


def test_offsets_out_of_order():
    matrix = sp.csr_matrix(X)
    matrix.indptr[3] = matrix.nnz + 5
    with pytest.raises(gn.InputError, match="damaged: its row offsets"):
        as_counts(matrix, "cpu")


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (X[0], "cells x genes"),
        (X[:0], "at least one"),
        (X.astype(complex), "integers or floats"),
        (X.astype(str), "integers or floats"),
        (np.ma.masked_equal(X, 1), "masked"),
        ("counts.h5ad", "not str"),
    ],
)
def test_what_is_not_a_matrix(matrix, message):
    with pytest.raises(gn.InputError, match=message):
        as_counts(matrix, "cpu")


def test_rounded_counts_per_million_of_some_genes(device):
    counts = small_counts(n_cells=40, n_genes=300, depth=0.5)[0]
    rounded = (counts / counts.sum(axis=1, keepdims=True) * 1e6).round()[:, :150]
    with pytest.raises(gn.InputError, match="smallest value repeats"):
        as_counts(rounded, device)
