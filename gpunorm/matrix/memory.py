"""Sparse and dense matrices in host or GPU memory, as rows a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.base import offsets_of, slices_by_spending, slices_of
from gpunorm.matrix.checks.structure import check_sparse
from gpunorm.matrix.row_ops import device_offsets, joined
from gpunorm.matrix.rows import Rows, rows_from_dense, value_dtype
from gpunorm.matrix.source import CellArrays, Matrix, RowFunction, Source

BYTES_PER_ROW = 16
# A dense block without zeros needs its copy, the positions and their remainders, values and genes.
BYTES_PER_ENTRY = 40
# One that keeps its zeros needs no positions, but room for a result.
BYTES_PER_FULL_ENTRY = 20
# These are few enough to be added up in float32.
COLUMNS_PER_TILE = 256


def as_csr(matrix: Any, home: Device) -> Any:
    """The matrix as CSR. Adding up the duplicates of COO must not overflow a small integer type."""
    if matrix.format == "coo" and matrix.dtype != value_dtype(matrix.dtype):
        values = home.asarray(matrix.data, value_dtype(matrix.dtype))
        matrix = type(matrix)((values, (matrix.row, matrix.col)), shape=matrix.shape)
    return matrix.tocsr()


def lies_by_gene(X: Matrix, home: Device) -> bool:
    """Whether a matrix is in memory, and its transpose has rows that need no copying."""
    if home.sparse.issparse(X):
        return bool(X.format == "csc")
    is_dense = isinstance(X, home.xp.ndarray) and X.ndim == 2
    return is_dense and X.flags.f_contiguous and not X.flags.c_contiguous


def transposed(X: Matrix, home: Device) -> Matrix:
    """The transpose of a CSR, CSC or dense matrix, without a copy."""
    if not home.sparse.issparse(X):
        return X.T
    kind = sparse_type(X, home, "csr" if X.format == "csc" else "csc")
    return kind((X.data, X.indices, X.indptr), shape=X.shape[::-1])


def sparse_type(like: Matrix, home: Device, layout: str) -> Any:
    flavour = "array" if isinstance(like, home.sparse.sparray) else "matrix"
    return getattr(home.sparse, f"{layout}_{flavour}")


class SparseSource(Source):
    """A sparse matrix in host or GPU memory.

    Chunks are views where the device holds the whole matrix, and converted copies otherwise.
    """

    def __init__(self, matrix: Any, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        offsets = check_sparse(matrix, home, column_indices=False)  # the survey checks those
        self._format = matrix.format
        self._csr_type = sparse_type(matrix, home, "csr")
        self._use(as_csr(matrix, home), offsets)

    def _use(self, csr: Any, offsets: np.ndarray | None = None) -> None:
        self._csr = csr
        self._dtype = value_dtype(csr.dtype)
        self._entry_bytes = self._dtype.itemsize + 4
        self._offsets = self.home.to_host(csr.indptr) if offsets is None else offsets
        self._n_entries = int(self._offsets[-1])
        self.__dict__.pop("_whole", None)

    def row_bytes(self) -> np.ndarray:
        return np.diff(self._offsets).astype(np.int64) * self._entry_bytes + BYTES_PER_ROW

    def cut(self, bytes_per_row: int) -> list[slice]:
        # Adding up a million rows' costs would take longer than a GPU's pass over them.
        def spent(n_rows: int) -> int:
            return self._bytes_of_first(n_rows) + n_rows * bytes_per_row

        most = self.device.chunk_bytes()
        if self._is_resent:  # the GPU holds the chunk in use, and those before and after it
            most = min(most // 2, self.home.chunk_bytes())
        return slices_by_spending(spent, self.shape[0], most, self.most_cells)

    def on_host(self) -> Source | None:
        return SparseSource(self._csr, self.home, self.home) if self._is_resent else None

    def chunks(
        self, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        if not self._is_resent:
            yield from super().chunks(per_cell, bytes_per_row)
            return
        slices = self.cut(bytes_per_row)
        sent = self.device.stream(map(self._arrays_of, slices))
        for cells, arrays in zip(self.watched(slices), sent, strict=True):
            yield cells, self._rows(*arrays), self.values_of(per_cell, cells)

    def read(self, cells: slice | np.ndarray) -> Rows:
        whole = self._whole
        if isinstance(cells, slice):
            if whole is None:
                return self._rows(*self._arrays_of(cells))
            entries = self._entries(cells)
            starts, ends = (each[cells] - entries.start for each in (whole.starts, whole.ends))
            values, genes = whole.values[entries], whole.genes[entries]
            return replace(whole, values=values, genes=genes, starts=starts, ends=ends)
        if whole is None:
            return self._rows(*self._gathered(cells))
        return whole[self.device.asarray(cells)]

    def transformed(self, function: RowFunction, per_cell: CellArrays) -> Any:
        in_place = self.overwrites and self._csr.dtype == self.float_dtype
        result = self._csr
        if not in_place:  # before the chunks are planned, which get the memory that is left
            result = self._with_values(self.home.xp.empty(self._n_entries, self.float_dtype))
        for cells, rows, arrays in self.chunks(per_cell):
            self.fill(result.data[self._entries(cells)], function, rows, arrays)
        return result.asformat(self._format)

    def rebuilt(self, function: RowFunction, per_cell: CellArrays) -> Any:
        rows = joined(self.home, self.map(function, per_cell), self._n_entries)
        offsets = device_offsets(self.home, rows.ends - rows.starts)
        offsets = offsets.astype(np.int32) if len(rows.values) < 2**31 else offsets
        result = self._csr_type((rows.values, rows.genes, offsets), shape=self.shape)
        result.sum_duplicates()  # which sorts each row
        return result.asformat(self._format)

    def add_up_duplicates(self) -> None:
        csr = self._with_values(self._csr.data.astype(self._dtype))
        csr.sum_duplicates()
        self._use(csr)

    @property
    def _is_resent(self) -> bool:
        return self.sends_to_gpu and self._whole is None

    @cached_property
    def _whole(self) -> Rows | None:
        """All rows on the device, unless each chunk is to be converted or sent when it is read."""
        values, genes = self._csr.data, self._csr.indices
        if self.home.kind == self.device.kind:
            as_is = values.dtype == self._dtype and genes.dtype == np.int32
            return self._rows(values, genes, self._csr.indptr) if as_is else None
        if self.sends_to_gpu:
            if not self.has_room_to_upload(self._bytes_of_first(self.shape[0])):
                return None
            upload = self.device.upload
            return self._rows(upload(values, self._dtype), upload(genes, np.int32), self._offsets)
        values, genes = self._downloaded(values, self._dtype), self._downloaded(genes, np.int32)
        return self._rows(values, genes, self._offsets)

    def _downloaded(self, array: Array, dtype: Any) -> np.ndarray:
        copy = np.empty(self._n_entries, dtype)
        for part in slices_of(self._n_entries, self.home.chunk_bytes() // 8):
            self.home.download(self.home.asarray(array[part], dtype), copy[part])
        return copy

    def _arrays_of(self, cells: slice) -> tuple[Array, ...]:
        entries = self._entries(cells)
        values = self.home.asarray(self._csr.data[entries], self._dtype)
        genes = self.home.asarray(self._csr.indices[entries], np.int32)
        return values, genes, self._offsets[cells.start : cells.stop + 1] - np.int64(entries.start)

    def _gathered(self, cells: np.ndarray) -> tuple[Array, ...]:
        if self.home.kind == "cpu":
            picked = self._csr[cells]
            return picked.data, picked.indices, picked.indptr
        xp, starts = self.home.xp, self._offsets[cells]
        offsets = offsets_of(self._offsets[cells + 1] - starts)
        shifts, ends = map(self.home.asarray, (starts - offsets[:-1], offsets[1:]))
        entries = xp.arange(int(offsets[-1]), dtype=np.int64)
        entries += shifts[xp.searchsorted(ends, entries, side="right")]
        genes = self.home.asarray(self._csr.indices[entries], np.int32)
        return self._csr.data[entries], genes, offsets

    def _rows(self, values: Array, genes: Array, offsets: Array) -> Rows:
        device = self.device
        offsets = device.asarray(offsets, np.int64)
        values, genes = device.asarray(values, self._dtype), device.asarray(genes, np.int32)
        return Rows.of(device, self.shape[1], values, genes, offsets)

    def _bytes_of_first(self, n_rows: int) -> int:
        return int(self._offsets[n_rows]) * self._entry_bytes + n_rows * BYTES_PER_ROW

    def _entries(self, cells: slice) -> slice:
        return slice(int(self._offsets[cells.start]), int(self._offsets[cells.stop]))

    def _with_values(self, values: Array) -> Any:
        # Shared index arrays would let an in-place operation on the result scramble the counts.
        home, own = self.home, self._csr.indices
        genes, parts = home.xp.empty_like(own), slices_of(len(own), home.tile_bytes())
        home.map(lambda part: home.write(genes[part], own[part]), parts)
        return self._csr_type((values, genes, self._csr.indptr.copy()), shape=self.shape)


class DenseSource(Source):
    """A dense matrix in host or GPU memory, whose rows are delivered as their non-zeros."""

    def __init__(self, matrix: Array, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        self._matrix = matrix
        self._on_device: Array | None = None

    def prepare_for_passes(self) -> None:
        dtype = value_dtype(self._matrix.dtype)
        if self.sends_to_gpu and self.has_room_to_upload(self._matrix.size * dtype.itemsize):
            self._on_device = self.device.upload(self._matrix, dtype)

    def on_host(self) -> Source | None:
        is_resent = self.sends_to_gpu and self._on_device is None
        return type(self)(self._matrix, self.home, self.home) if is_resent else None

    def row_bytes(self) -> np.ndarray:
        return np.full(self.shape[0], BYTES_PER_ENTRY * self.shape[1])

    def read(self, cells: slice | np.ndarray) -> Rows:
        return rows_from_dense(self.device, self._block(cells))[0]

    def transformed(self, function: RowFunction, per_cell: CellArrays) -> Any:
        xp = self.device.xp
        result = self.home.xp.empty(self.shape, self.float_dtype)
        for cells in self.watched(self.cut(0)):
            rows, positions = rows_from_dense(self.device, self._block(cells))
            values = xp.empty(len(positions), self.float_dtype)
            function(rows, *self.values_of(per_cell, cells), values)
            block = xp.zeros((len(rows), self.shape[1]), self.float_dtype)
            block.ravel()[positions] = values
            result[cells] = self.home.fetch(block, self.device)
        return result

    def _block(self, cells: slice | np.ndarray) -> Array:
        if self._on_device is not None:
            index = cells if isinstance(cells, slice) else self.device.asarray(cells)
            return self._on_device[index]
        block = self._matrix[cells if isinstance(cells, slice) else self.home.asarray(cells)]
        return self.device.fetch(self.home.asarray(block, value_dtype(block.dtype)), self.home)


class FullSource(DenseSource):
    """A dense matrix whose rows hold every entry, and so are views of a matrix in C's order."""

    def __init__(self, matrix: Array, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        self._genes = device.xp.empty(0, np.int32)

    def row_bytes(self) -> np.ndarray:
        return np.full(self.shape[0], BYTES_PER_FULL_ENTRY * self.shape[1])

    def read(self, cells: slice | np.ndarray) -> Rows:
        xp, block, n_genes = self.device.xp, self._block(cells), self.shape[1]
        if len(self._genes) < block.size:
            self._genes = xp.empty(block.size, np.int32)
            self._genes.reshape(block.shape)[...] = xp.arange(n_genes, dtype=np.int32)
        offsets, genes = xp.arange(len(block) + 1, dtype=np.int64) * n_genes, self._genes
        return Rows.of(self.device, n_genes, block.ravel(), genes[: block.size], offsets)

    def computed(self, function: RowFunction, width: int | None, per_cell: CellArrays) -> Any:
        def fill(rows: Rows, *arrays: Array) -> None:
            function(rows, *arrays[:-1], arrays[-1] if width else arrays[-1].ravel())

        shape = self.shape[0], width or self.shape[1]
        is_alike = self._matrix.shape == shape and self._matrix.dtype == self.float_dtype
        if not (self.overwrites and is_alike):
            return super().computed(fill, shape[1], per_cell)
        block = self.home.xp.empty((0, shape[1]), self.float_dtype)
        for cells, rows, arrays in self.chunks(per_cell):
            if len(block) < len(rows):
                block = self.home.xp.empty((len(rows), shape[1]), self.float_dtype)
            self.fill(block[: len(rows)], fill, rows, arrays)
            self._matrix[cells] = block[: len(rows)]
        return self._matrix


class InPlaceSource(Source):
    """Floats in host or GPU memory, whose values are overwritten where they lie.

    Its rows have no genes. Without `by_row`, they are whatever runs the layout has.
    """

    def __init__(self, matrix: Any, home: Device, device: Device, by_row: bool) -> None:
        super().__init__(matrix, home, device)
        self.matrix = matrix
        #: The parts of a column-major array, as pandas leaves one, whose rows are slow to copy.
        self.column_tiles: list[Array] = []
        if home.sparse.issparse(matrix):
            self._array = matrix.data[:, None]
            self._offsets = home.to_host(matrix.indptr).astype(np.int64)
        else:
            array = matrix.view(np.ndarray) if home.kind == "cpu" else matrix  # not np.matrix
            by_column = array.flags.f_contiguous and not array.flags.c_contiguous
            if by_column and by_row and home.kind == device.kind:
                self.column_tiles = [
                    array[:, p] for p in slices_of(array.shape[1], COLUMNS_PER_TILE)
                ]
            self._array = array.T if by_column and not by_row else array
            self._array = self._array if array.ndim > 1 else self._array[..., None][..., None]
            self._offsets = np.arange(len(self._array) + 1)
        self.shape = len(self._offsets) - 1, math.prod(self._array.shape[1:])

    def row_bytes(self) -> np.ndarray:
        return np.diff(self._offsets) * self.shape[1] * self._array.dtype.itemsize

    def read(self, cells: Any) -> Rows:
        """The rows are a view where the layout allows, and otherwise a copy."""
        values = self.device.fetch(self.home.asarray(self._part(cells)), self.home).ravel()
        bounds = self._offsets[cells.start : cells.stop + 1] - self._offsets[cells.start]
        bounds = self.device.asarray(bounds * self.shape[1], np.int64)
        return Rows.of(self.device, 0, values, self.device.xp.empty(0, np.int32), bounds)

    def transformed(self, function: RowFunction, per_cell: CellArrays) -> Any:
        for cells, rows, arrays in self.chunks(per_cell):
            function(rows, *arrays, rows.values)
            part = self._part(cells)
            if not (part.flags.c_contiguous and self.home.kind == self.device.kind):
                part[...] = self.home.fetch(rows.values.reshape(part.shape), self.device)
        return self.matrix

    def _part(self, cells: slice) -> Array:
        return self._array[int(self._offsets[cells.start]) : int(self._offsets[cells.stop])]
