"""Some cells and genes of a matrix."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from gpunorm.base.progress import progress
from gpunorm.base.slices import offsets_of, slices_of, slices_within
from gpunorm.device import Array, CpuDevice, Device, device_holding
from gpunorm.matrix.counts import CELLS_PER_READ
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.files import is_sparse_on_disk, reading
from gpunorm.matrix.disk.packed import PackedRows
from gpunorm.matrix.disk.source import DiskSource
from gpunorm.matrix.disk.writing import joined, joined_if_small, to_scratch
from gpunorm.matrix.memory import SparseSource
from gpunorm.matrix.opening import lies_by_gene, sparse_type, transposed
from gpunorm.matrix.row_ops import (
    columns_of_mask,
    copy_selected,
    device_offsets,
    selected,
    selected_lengths,
)
from gpunorm.matrix.rows import Rows, value_dtype
from gpunorm.matrix.source import CellArrays, Matrix, RowMatrix, Source
from gpunorm.matrix.view import View

Opened = TypeVar("Opened", bound=RowMatrix)


# For a matrix too large for the GPU: sends only the genes that a method's passes read.


def reading_only(matrix: Opened, genes: np.ndarray) -> Opened:
    """The matrix, for passes that read only these of its columns. The others may be missing."""
    on_host = None if matrix.resample else matrix.source.on_host()
    if on_host is None or len(genes) == matrix.n_genes:
        return matrix
    return replace(matrix, source=_ChosenGenes(matrix.source, on_host, genes))


def view_reading_only(view: View, genes: np.ndarray) -> View:
    return replace(view, matrix=reading_only(view.matrix, genes))


class _ChosenGenes(Source):
    """The host drops the other genes, and renumbers none. The chunks that fit stay on the GPU."""

    def __init__(self, whole: Source, on_host: Source, genes: np.ndarray) -> None:
        like = SimpleNamespace(shape=whole.shape, dtype=whole.float_dtype)
        super().__init__(like, whole.home, whole.device)
        self._on_host, self._columns = on_host, np.full(whole.shape[1], -1, np.int32)
        self._columns[genes] = genes
        # A device that is streamed to holds the chunk in use, and those before and after it.
        most = min(self.home.chunk_bytes(), self.device.chunk_bytes() // 3)
        self._slices = slices_within(self.row_bytes(), most, whole.most_cells)
        self._kept: list[Rows] = []
        self._room = self.device.free_bytes() // 2

    def on_host(self) -> Source:
        return self._on_host

    def row_bytes(self) -> np.ndarray:
        return self._on_host.row_bytes()

    def read(self, cells: slice | np.ndarray) -> Rows:
        return self._rows(*map(self.device.asarray, self._chosen(cells)))

    def chunks(
        self, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        sent = self.device.stream(map(self._chosen, self._slices[len(self._kept) :]))
        chunks = chain(list(self._kept), map(self._kept_if_room, sent))
        for cells, rows in zip(self.watched(self._slices), chunks, strict=True):
            yield cells, rows, self.values_of(per_cell, cells)

    def _chosen(self, cells: slice | np.ndarray) -> tuple[np.ndarray, ...]:
        rows = selected(self._on_host.read(cells), self._columns, self.shape[1])
        return rows.values, rows.genes, np.append(rows.starts, len(rows.values))

    def _kept_if_room(self, arrays: tuple[Array, ...]) -> Rows:
        rows = self._rows(*arrays)
        self._room -= sum(array.nbytes for array in arrays)
        if self._room >= 0:
            self._kept.append(rows)
        return rows

    def _rows(self, values: Array, genes: Array, offsets: Array) -> Rows:
        return Rows(self.device, self.shape[1], values, genes, offsets[:-1], offsets[1:])


# Some cells of a matrix, for methods that pass over a few of their genes many times.


# Float32 values and their genes; and a row's bounds.
BYTES_PER_ENTRY, BYTES_PER_ROW = 8, 16


def part_of(matrix: RowMatrix, cells: np.ndarray, genes: np.ndarray) -> RowMatrix:
    """The ascending `cells`, for passes that read only these columns, and as float32.

    Rows that are at hand stay where they are. Others are fetched once, into a packed copy.
    """
    on_host = matrix.source.on_host()
    nearest = RowMatrix(on_host or matrix.source, resample=matrix.resample)
    if nearest.source.is_at_hand and matrix.resample is None:
        source: Source = _SomeCells(nearest.source, cells, matrix.device)
    else:
        source = _Copy(_fetched(nearest, cells, genes), (len(cells), matrix.n_genes), matrix.device)
    return reading_only(RowMatrix(source), genes)


class _Part(Source):
    """Its rows lie on the device that is its home."""

    def __init__(self, row_bytes: np.ndarray, n_genes: int, home: Device, device: Device) -> None:
        like = SimpleNamespace(shape=(len(row_bytes), n_genes), dtype=np.dtype(np.float32))
        super().__init__(like, home, device)
        self._row_bytes = row_bytes

    def row_bytes(self) -> np.ndarray:
        return self._row_bytes

    def on_host(self) -> Source | None:
        if not self.sends_to_gpu:
            return None
        source = copy.copy(self)
        source.device = self.home
        return source

    def _delivered(self, rows: Rows) -> Rows:
        if not self.sends_to_gpu:
            return rows
        arrays = selected(rows, None, rows.n_genes).arrays
        return Rows(self.device, rows.n_genes, *map(self.device.asarray, arrays))


class _SomeCells(_Part):
    def __init__(self, whole: Source, cells: np.ndarray, device: Device) -> None:
        super().__init__(whole.row_bytes()[cells], whole.shape[1], whole.device, device)
        self._whole, self._cells = whole, cells

    def read(self, cells: slice | np.ndarray) -> Rows:
        return self._delivered(self._whole.read(self._cells[cells]))


class _Copy(_Part):
    def __init__(
        self, pieces: Iterator[tuple[np.ndarray, ...]], shape: tuple[int, int], device: Device
    ) -> None:
        self._budget, lengths = Budget.current(), []
        self._packed = PackedRows(np.dtype(np.float32), shape[0], self._budget.block)
        for values, genes, starts, ends in pieces:
            self._packed.append(values, genes, starts, ends)
            lengths.append(ends - starts)
        self._lengths = np.concatenate(lengths)
        row_bytes = self._lengths * BYTES_PER_ENTRY + BYTES_PER_ROW
        super().__init__(row_bytes, shape[1], CpuDevice(), device)

    @property
    def is_at_hand(self) -> bool:
        return False

    def cut(self, bytes_per_row: int) -> list[slice]:
        most = min(self._budget.chunk, self.device.chunk_bytes())
        return slices_within(self._row_bytes + bytes_per_row, most)

    def read(self, cells: slice | np.ndarray) -> Rows:
        if isinstance(cells, slice):
            return self._delivered(self._unpacked(cells))
        # A stretch at a time, since the rows between the wanted ones are unpacked too.
        stretches = self.cut(0)
        cuts = np.searchsorted(cells, [each.stop for each in stretches[:-1]])
        parts = [
            selected(self._unpacked(each)[own - each.start], None, self.shape[1])
            for each, own in zip(stretches, np.split(cells, cuts), strict=True)
            if len(own)
        ]
        values, genes = (np.concatenate([part.arrays[k] for part in parts]) for k in range(2))
        return self._delivered(self._rows(values, genes, offsets_of(self._lengths[cells])))

    def _unpacked(self, cells: slice) -> Rows:
        offsets = offsets_of(self._lengths[cells])
        values, genes = np.empty(offsets[-1], np.float32), np.empty(offsets[-1], np.int32)
        self._packed.unpack(cells, offsets[:-1], offsets[1:], values, genes)
        return self._rows(values, genes, offsets)

    def _rows(self, values: Array, genes: Array, offsets: Array) -> Rows:
        return Rows(self.home, self.shape[1], values, genes, offsets[:-1], offsets[1:])


def _fetched(
    matrix: RowMatrix, cells: np.ndarray, genes: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    columns = np.full(matrix.n_genes, -1, np.int32)
    columns[genes] = genes

    def chosen(rows: Rows, _: slice) -> tuple[np.ndarray, ...]:
        kept = selected(rows, rows.device.asarray(columns), rows.n_genes)
        return tuple(map(rows.device.to_host, kept.arrays))

    offsets = np.append(np.arange(0, len(cells), CELLS_PER_READ), len(cells))
    return matrix.map_groups(chosen, cells, offsets)


# Some rows and columns of an array in memory, in its own format and type, where it lies.
# Masks are on the host. Of an array with more axes than masks, the others are kept whole.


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


# Some rows and columns of an array on disk, which is read once and never changed.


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
    for part, rows, _ in source.chunks(()):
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
