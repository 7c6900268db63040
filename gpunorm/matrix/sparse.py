"""Sparse counts in host or GPU memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpunorm.base.slices import offsets_of, slices_by_spending, slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows, value_dtype
from gpunorm.matrix.source import CellArrays, RowFunction, Source
from gpunorm.matrix.structure import check_sparse

BYTES_PER_ROW = 16


def as_csr(matrix: Any, home: Device) -> Any:
    """Converting COO adds up duplicates, which must not overflow a small integer type."""
    if matrix.format == "coo" and matrix.dtype != value_dtype(matrix.dtype):
        values = home.asarray(matrix.data, value_dtype(matrix.dtype))
        matrix = type(matrix)((values, (matrix.row, matrix.col)), shape=matrix.shape)
    return matrix.tocsr()


class SparseSource(Source):
    """Chunks are views where the device holds the whole matrix, and converted copies otherwise."""

    def __init__(self, matrix: Any, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        offsets = check_sparse(matrix, home, column_indices=False)  # the survey checks those
        self._format = matrix.format
        is_array = isinstance(matrix, home.sparse.sparray)
        self._csr_type = home.sparse.csr_array if is_array else home.sparse.csr_matrix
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
        self, function: RowFunction, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        if not self._is_resent:
            yield from super().chunks(function, per_cell, bytes_per_row)
            return
        slices = self.cut(bytes_per_row)
        sent = self.device.stream(map(self._arrays_of, slices))
        for cells, arrays in zip(self.watched(function, slices), sent, strict=True):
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
        for cells, rows, arrays in self.chunks(function, per_cell):
            self.fill(result.data[self._entries(cells)], function, rows, arrays)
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
        return self._rows(
            self._downloaded(values, self._dtype), self._downloaded(genes, np.int32), self._offsets
        )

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
        return Rows(device, self.shape[1], values, genes, offsets[:-1], offsets[1:])

    def _bytes_of_first(self, n_rows: int) -> int:
        return int(self._offsets[n_rows]) * self._entry_bytes + n_rows * BYTES_PER_ROW

    def _entries(self, cells: slice) -> slice:
        return slice(int(self._offsets[cells.start]), int(self._offsets[cells.stop]))

    def _with_values(self, values: Array) -> Any:
        # Shared index arrays would let an in-place operation on the result scramble the counts.
        genes, offsets = self._csr.indices.copy(), self._csr.indptr.copy()
        return self._csr_type((values, genes, offsets), shape=self.shape)
