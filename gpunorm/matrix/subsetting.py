"""Some rows and columns of an array in memory, in its own format and type, where it lies.

Masks are on the host. Of an array with more axes than masks, the others are kept whole.
"""

import numpy as np

from gpunorm.device import Array, CpuDevice, Device, device_holding
from gpunorm.matrix.one_pass import lies_by_gene, sparse_type, transposed
from gpunorm.matrix.row_matrix import Matrix
from gpunorm.matrix.rows import Rows, value_dtype
from gpunorm.matrix.selection import (
    columns_of_mask,
    copy_selected,
    device_offsets,
    selected_lengths,
)
from gpunorm.matrix.sparse import SparseSource


def subset_in_memory(X: Matrix, *masks: np.ndarray, device: Device | None = None) -> Matrix:
    home = device_holding(X, device or CpuDevice())
    is_sparse = home.sparse.issparse(X)
    if len(masks) == 1 and (is_sparse or X.ndim == 2):
        masks = masks[0], np.ones(X.shape[1], bool)
    if lies_by_gene(X, home):
        return transposed(subset_in_memory(transposed(X, home), *masks[::-1], device=home), home)
    if not is_sparse:
        for axis, mask in enumerate(masks):
            if not mask.all():
                X = X.take(home.asarray(np.flatnonzero(mask)), axis=axis)
        return X
    if X.format != "csr":
        return subset_in_memory(X.tocsr(), *masks, device=home).asformat(X.format)
    if 0 in X.shape or X.dtype.kind not in "biuf" or X.dtype.itemsize > 8:
        cells, genes = (home.asarray(np.flatnonzero(mask)) for mask in masks)
        return X[cells][:, genes]
    return _of_csr(X, home, *masks)


def _of_csr(X: Matrix, home: Device, cells: np.ndarray, genes: np.ndarray) -> Matrix:
    """Counts first, so that each chunk is copied straight to its place."""
    xp, kind = home.xp, sparse_type(X, home, "csr")
    source = SparseSource(_as_movable(X, home), home, home)
    columns, parts = columns_of_mask(home, genes), source.cut(0)

    def kept(part: slice) -> Rows:
        return source.read(part)[home.asarray(np.flatnonzero(cells[part]))]

    lengths = [selected_lengths(kept(part), columns) for part in parts]
    offsets, shape = device_offsets(home, xp.concatenate(lengths)), (cells.sum(), genes.sum())
    n_entries = int(offsets[-1])  # synchronizes
    values, indices = xp.empty(n_entries, _moved_as(X.dtype)), xp.empty(n_entries, np.int32)
    out, filled = Rows(home, int(shape[1]), values, indices, offsets[:-1], offsets[1:]), 0
    for part, own in zip(parts, lengths, strict=True):
        copy_selected(kept(part), columns, out[filled : filled + len(own)])
        filled += len(own)
    values = values.view(X.dtype) if X.dtype.itemsize >= 4 else values.astype(X.dtype)
    offsets = offsets.astype(np.int32) if n_entries < 2**31 else offsets
    return kind((values, indices, offsets), shape=(int(shape[0]), int(shape[1])))


def _moved_as(dtype: np.dtype) -> np.dtype:
    """Values are only moved, so any of the kernels' types that has their size will do."""
    is_alike = dtype.itemsize >= 4 and dtype != value_dtype(dtype)
    return np.dtype(f"f{dtype.itemsize}") if is_alike else value_dtype(dtype)


def _as_movable(X: Matrix, home: Device) -> Matrix:
    if X.dtype.itemsize < 4 or X.dtype == value_dtype(X.dtype):
        return X
    values: Array = X.data.view(_moved_as(X.dtype))
    return sparse_type(X, home, "csr")((values, X.indices, X.indptr), shape=X.shape)
