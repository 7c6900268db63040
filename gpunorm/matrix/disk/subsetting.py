"""Some rows and columns of an array on disk, which is read once and never changed."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.progress import progress
from gpunorm.base.slices import slices_of
from gpunorm.device import CpuDevice
from gpunorm.matrix.disk.blocks import joined, joined_if_small, to_scratch
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.elements import is_sparse_on_disk, reading
from gpunorm.matrix.disk.source import DiskSource
from gpunorm.matrix.selection import columns_of_mask, selected
from gpunorm.matrix.subsetting import subset_in_memory


def subset_on_disk(X: Any, *masks: np.ndarray, room: int) -> Any:
    """In memory if it takes at most `room` bytes, and otherwise in a scratch file."""
    shape = (*(int(mask.sum()) for mask in masks), *X.shape[len(masks) :])
    is_sparse, dtype = is_sparse_on_disk(X), np.dtype(X.dtype)
    if 0 in shape:
        return (scipy.sparse.csr_matrix if is_sparse else np.empty)(shape, dtype=dtype)
    blocks = subset_blocks(X, *masks)
    if is_sparse:
        return joined_if_small(blocks, shape, dtype, room)
    fits = math.prod(shape) * dtype.itemsize <= room or dtype.kind not in "biufc"
    return joined(blocks, shape, dtype, None) if fits else to_scratch(blocks, shape)


def subset_blocks(X: Any, *masks: np.ndarray) -> Iterator[Any]:
    """Consecutive rows, in the type of the input. Sparse ones are CSR."""
    if not is_sparse_on_disk(X):
        return _dense_blocks(X, *masks)
    return _sparse_blocks(X, masks[0], masks[1] if masks[1:] else np.ones(X.shape[1], bool))


def _sparse_blocks(X: Any, cells: np.ndarray, genes: np.ndarray) -> Iterator[Any]:
    host = CpuDevice()
    source = DiskSource(X, host, host, keep_zeros=True, once=True)
    columns, width = columns_of_mask(host, genes), int(genes.sum())
    for part, rows, _ in source.chunks(selected, ()):
        if len(rows := selected(rows[cells[part]], columns, width)):
            arrays = rows.values.astype(X.dtype, copy=False), rows.genes, np.append(0, rows.ends)
            yield scipy.sparse.csr_matrix(arrays, (len(rows), width))


def _dense_blocks(X: Any, cells: np.ndarray, *others: np.ndarray) -> Iterator[np.ndarray]:
    row_bytes = math.prod(X.shape[1:]) * X.dtype.itemsize
    with progress("Subsetting", len(cells)) as advance:
        for part in slices_of(len(cells), Budget.current().block // 2 // row_bytes):
            if cells[part].any():
                with reading():
                    block = X[part]
                yield subset_in_memory(block, cells[part], *others)
            advance(part.stop - part.start)
