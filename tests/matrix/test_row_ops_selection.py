"""Choosing rows and genes, against SciPy's indexing."""

import numpy as np
import pytest
import scipy.sparse as sp

from gpunorm import InputError
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.matrix.row_ops import selected
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.subset import subset_in_memory
from tests.matrices import GPU_FORMS, HOST_FORMS, awkward_counts, dense

X = awkward_counts(20, 90, depth=3)[0]
CELLS, GENES = np.arange(20) % 3 > 0, np.arange(90) % 4 > 0
MASKS = [(CELLS, GENES), (CELLS, GENES | True), (CELLS | True, np.arange(90) != 7)]
MASKS += [(CELLS & False, GENES), (CELLS, GENES & False)]


@pytest.mark.parametrize("genes", [None, [80, 2, 41, 3], [5], range(90)])
def test_rows_and_genes_in_any_order(device, genes):
    cells, expected = [7, 4, 0, 19, 7], X if genes is None else X[:, genes]
    rows = as_counts(sp.csr_matrix(X), device).source.read(np.array(cells))
    columns = None if genes is None else device.asarray(columns_of(np.array(genes), 90))
    found = selected(rows, columns, expected.shape[1])
    values, places, _, ends = map(device.to_host, found.arrays)
    found = sp.csr_matrix((values, places, np.append(0, ends)), (5, found.n_genes))
    np.testing.assert_array_equal(found.toarray(), expected[cells])


@pytest.mark.parametrize("form", HOST_FORMS)
def test_format_and_type_are_kept(form):
    matrix = HOST_FORMS[form](X)
    for cells, genes in MASKS:
        found = subset_in_memory(matrix, cells, genes, device=CpuDevice(chunk_bytes=2000))
        assert (type(found), found.dtype) == (type(matrix), matrix.dtype)
        np.testing.assert_array_equal(dense(found), dense(matrix)[cells][:, genes])


@pytest.mark.parametrize("form", GPU_FORMS)
def test_in_gpu_memory(gpu, form):
    matrix = GPU_FORMS[form](gpu, X)
    for cells, genes in MASKS:
        found = subset_in_memory(matrix, cells, genes, device=gpu)
        assert (type(found), found.dtype) == (type(matrix), matrix.dtype)
        np.testing.assert_array_equal(dense(found.get()), X[cells][:, genes])


def test_large_integers_keep_every_bit():
    values = np.array([[2**63 - 1, 0, 2**53 + 1], [-1, 0x7FF0000000000001, 3]])
    found = subset_in_memory(sp.csr_matrix(values), np.ones(2, bool), np.arange(3) > 0)
    np.testing.assert_array_equal(found.toarray(), values[:, 1:])


@pytest.mark.parametrize("stray", [-1, 90])
def test_stray_indices_are_refused(device, stray):
    matrix = sp.csr_matrix(X.astype(np.float32))
    matrix.indices[-1] = stray
    with pytest.raises(InputError, match="out of range"):
        subset_in_memory(device.sparse.csr_matrix(matrix), CELLS, GENES, device=device)
