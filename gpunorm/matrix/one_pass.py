"""Opens a matrix for work that reads it once, and that checks the indices as it goes."""

from typing import Any

import numpy as np

from gpunorm.device import Device, device_holding
from gpunorm.matrix.dense import FullSource
from gpunorm.matrix.disk import DiskSource, is_on_disk
from gpunorm.matrix.opening import as_source
from gpunorm.matrix.row_matrix import Matrix
from gpunorm.matrix.rows import Rows, value_dtype
from gpunorm.matrix.source import Source
from gpunorm.matrix.sparse import SparseSource


class _WholeRows(FullSource):
    """Its rows have no `genes`, since listing them takes longer than adding up the values."""

    def row_bytes(self) -> np.ndarray:
        return np.full(self.shape[0], value_dtype(self._matrix.dtype).itemsize * self.shape[1])

    def read(self, cells: slice | np.ndarray) -> Rows:
        as_is = _is_read_as_it_is(self._matrix.dtype, self)
        block = self.device.asarray(self._matrix[cells]) if as_is else self._block(cells)
        n_genes = self.shape[1]
        offsets = self.device.xp.arange(len(block) + 1, dtype=np.int64) * n_genes
        return Rows(self.device, n_genes, block.ravel(), self._genes, offsets[:-1], offsets[1:])


class _SparseRows(SparseSource):
    def _use(self, csr: Any, offsets: np.ndarray | None = None) -> None:
        super()._use(csr, offsets)
        if _is_read_as_it_is(csr.dtype, self):
            self._dtype = csr.dtype

    def add_up_duplicates(self) -> None:
        self._dtype = value_dtype(self._dtype)  # or the sums could overflow
        super().add_up_duplicates()


def _is_read_as_it_is(dtype: np.dtype, source: Source) -> bool:
    """Numba compiles for any integer, and converting one takes longer than the pass."""
    return dtype.kind in "iu" and dtype.isnative and source.home.kind == source.device.kind == "cpu"


def for_one_pass(X: Matrix, device: Device) -> Source:
    """Rows may hold a gene twice, or one out of range. Those without `genes` hold all, in order.

    On the CPU, their values may be integers of any type.
    """
    home, on_disk = device_holding(X, device), is_on_disk(X)
    # What is not usable is refused further down.
    has_form = on_disk or home.sparse.issparse(X)
    if has_form and len(X.shape) == 2 and 0 not in X.shape and X.dtype.kind in "biuf":
        if on_disk:
            return DiskSource(X, home, device, keep_zeros=True, once=True)
        return _SparseRows(X, home, device)
    source = as_source(X, device, keep_zeros=True)
    if isinstance(source, FullSource):
        return _WholeRows(source._matrix, source.home, device)
    return source


def lies_by_gene(X: Matrix, home: Device) -> bool:
    """Whether a matrix is in memory, and its transpose has rows that need no copying."""
    if home.sparse.issparse(X):
        return bool(X.format == "csc")
    is_dense = isinstance(X, home.xp.ndarray) and X.ndim == 2
    return is_dense and X.flags.f_contiguous and not X.flags.c_contiguous


def transposed(X: Matrix, home: Device) -> Matrix:
    """Of a CSR, CSC or dense matrix, without a copy."""
    if not home.sparse.issparse(X):
        return X.T
    kind = sparse_type(X, home, "csr" if X.format == "csc" else "csc")
    return kind((X.data, X.indices, X.indptr), shape=X.shape[::-1])


def sparse_type(like: Matrix, home: Device, layout: str) -> Any:
    flavour = "array" if isinstance(like, home.sparse.sparray) else "matrix"
    return getattr(home.sparse, f"{layout}_{flavour}")
