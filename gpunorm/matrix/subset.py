"""Some cells and genes of a matrix, wherever it lies.

`Subset` is that part of a user's matrix, for filters and writers. `restricted` is that part of a
matrix that is already open, for a method's samples of cells and its chosen genes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from gpunorm.base.progress import current_step, progress
from gpunorm.device import Array, CpuDevice, Device, ahead, device_holding, slices_within
from gpunorm.matrix import row_ops
from gpunorm.matrix.counts import offsets_of_reads
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.files import BlockMatrix, dense_blocks, is_on_disk
from gpunorm.matrix.disk.source import DiskSource, as_stored, joined_if_small, stored_rows
from gpunorm.matrix.disk.writing import joined, to_scratch
from gpunorm.matrix.memory import SparseSource, lies_by_gene, sparse_type, transposed
from gpunorm.matrix.rows import Rows, value_dtype
from gpunorm.matrix.source import CellArrays, Matrix, RowMatrix, Source
from gpunorm.matrix.view import View

Opened = TypeVar("Opened", bound=RowMatrix)


class Subset(BlockMatrix):
    """Some rows and columns of an array or a view, of which nothing is read until it is used.

    There is a mask for the rows, and there may be one for the columns. In its place, column numbers
    choose and order the columns, and -1 among them gives a column of zeros.
    """

    def __init__(self, whole: Any, *choices: np.ndarray) -> None:
        self.whole, self.choices = whole, choices
        lengths = (int(each.sum()) if each.dtype == bool else len(each) for each in choices)
        self.shape = (*lengths, *whole.shape[len(choices) :])
        self.dtype, self.ndim = np.dtype(whole.dtype), len(self.shape)
        self.format = getattr(whole, "format", None)

    def taken(self, device: Device, room: int) -> Matrix:
        """The subset as an ordinary matrix, which lies where the whole does.

        One from disk is loaded if it takes at most `room` bytes, or else is packed or written out.
        """
        if hasattr(self.whole, "dask"):
            return _of_dask_array(self.whole, *self.choices)
        if not is_on_disk(self.whole):
            return subset_in_memory(self.whole, *self.choices, device=device)
        shape, dtype = self.shape, self.dtype
        if 0 in shape:
            return (scipy.sparse.csr_matrix if self.format else np.empty)(shape, dtype=dtype)
        if self.format:
            return joined_if_small(ahead(self.blocks()), shape, dtype, room)
        if math.prod(shape) * dtype.itemsize <= room or dtype.kind not in "biufc":
            return joined(self.blocks(), shape, dtype, None)
        return to_scratch(self.blocks(), shape)

    def blocks(self) -> Iterator[Any]:
        return _kept_of(_row_blocks(self.whole), *self.choices)

    def stored_blocks(self) -> Iterator[Any]:
        """As `blocks`, but a CSC matrix in a file comes as CSC blocks of columns, to stay one."""
        cells, genes = (*self.choices, np.ones(self.whole.shape[-1], bool))[:2]
        is_in_file = is_on_disk(self.whole) and not isinstance(self.whole, BlockMatrix)
        if self.format != "csc" or not is_in_file or genes.dtype != bool:
            return self.blocks()
        return (block.T for block in _kept_of(_sparse_blocks(self.whole, True), genes, cells))


def _kept_of(blocks: Iterator[Any], rows: np.ndarray, *others: np.ndarray) -> Iterator[Any]:
    start = 0
    with progress(current_step(), len(rows), "rows") as advance:
        for block in blocks:
            if (own := rows[start : start + block.shape[0]]).any():
                yield subset_in_memory(block, own, *others)
            start += len(own)
            advance(len(own))


def _row_blocks(X: Any) -> Iterator[Any]:
    if isinstance(X, BlockMatrix | View):
        return X.blocks()
    if not is_on_disk(X):
        return iter([X.tocsr() if scipy.sparse.issparse(X) else X])
    if hasattr(X, "format"):
        return _sparse_blocks(X, X.format == "csr")
    return dense_blocks(X, Budget.current().block // 2)


def _sparse_blocks(X: Any, as_it_lies: bool) -> Iterator[Any]:
    """CSR blocks of a sparse matrix on disk. Read as it lies, a CSC matrix gives its transpose."""
    budget, dtype = Budget.current(), X.dtype.newbyteorder("=")
    stored = as_stored(X, dtype) if as_it_lies else stored_rows(X, budget, keep_zeros=True)
    return stored.csr_blocks(budget, dtype)


def _of_dask_array(X: Any, *choices: np.ndarray) -> Any:
    """The result is lazy too, and no entries move between blocks."""
    import dask.array as da

    if choices[-1].dtype != bool:
        X = _of_dask_array(X, choices[0]).rechunk({1: -1})
        chunks = X.chunks[0], (len(choices[1]),)
        return X.map_blocks(_in_order, choices[1], chunks=chunks, meta=X._meta)
    axes, arguments, lengths = tuple(range(X.ndim)), [], {}
    for axis, mask in enumerate(choices):
        pieces = np.split(mask, np.cumsum(X.chunks[axis])[:-1])
        # Empty blocks trip other libraries, and would be read in vain.
        used = [index for index, piece in enumerate(pieces) if piece.any()] or [0]
        if len(used) < len(pieces):
            X = X.blocks[(*[slice(None)] * axis, used)]
        mask = np.concatenate([pieces[index] for index in used])
        arguments += [da.from_array(mask, chunks=(X.chunks[axis],)), (axis,)]
        lengths[axis] = tuple(int(pieces[index].sum()) for index in used)
    return da.blockwise(
        subset_in_memory, axes, X, axes, *arguments, adjust_chunks=lengths, meta=X._meta
    )


def subset_in_memory(X: Matrix, *choices: np.ndarray, device: Device | None = None) -> Matrix:
    """A copy of the `Subset` of a matrix in host or GPU memory, in its own format and type."""
    home = device_holding(X, device or CpuDevice())
    is_sparse = home.sparse.issparse(X)
    if choices[-1].dtype != bool:
        X = X if choices[0].all() else subset_in_memory(X, choices[0], device=home)
        return _in_order(X, choices[1], home)
    if len(choices) == 1 and (is_sparse or X.ndim == 2):
        choices = choices[0], np.ones(X.shape[1], bool)
    if lies_by_gene(X, home):
        return transposed(subset_in_memory(transposed(X, home), *choices[::-1], device=home), home)
    if not is_sparse:
        for axis, mask in enumerate(choices):
            if not mask.all():
                X = X.take(home.asarray(np.flatnonzero(mask)), axis=axis)
        return X
    if X.format != "csr":
        return subset_in_memory(X.tocsr(), *choices, device=home).asformat(X.format)
    if 0 in X.shape or X.dtype.kind not in "biuf" or X.dtype.itemsize > 8:
        cells, genes = (home.asarray(np.flatnonzero(mask)) for mask in choices)
        return X[cells][:, genes]
    return _of_csr(X, home, *choices)


def _in_order(X: Matrix, numbers: np.ndarray, device: Device | None = None) -> Matrix:
    """The columns with these numbers, and a column of zeros for each -1."""
    home = device_holding(X, device or CpuDevice())
    is_absent = home.asarray(numbers < 0)
    if not home.sparse.issparse(X):
        return home.xp.where(is_absent, 0, X.take(home.asarray(numbers), axis=1)).astype(X.dtype)
    taken = X.tocsr()[:, home.asarray(np.maximum(numbers, 0))]
    if (numbers < 0).any():
        taken.data[is_absent[taken.indices]] = 0
        taken.eliminate_zeros()
    taken.sort_indices()
    return taken.asformat(X.format)


def _of_csr(X: Matrix, home: Device, cells: np.ndarray, genes: np.ndarray) -> Matrix:
    """The kept entries are counted first, so that each chunk is copied straight to its place."""
    xp, kind = home.xp, sparse_type(X, home, "csr")
    source = SparseSource(_as_movable(X, home), home, home)
    shape = int(cells.sum()), int(genes.sum())
    columns, parts = row_ops.columns_of_mask(home, genes), source.cut(0)

    def kept(part: slice) -> Rows:
        return source.read(part)[home.asarray(np.flatnonzero(cells[part]))]

    lengths = [row_ops.selected_lengths(kept(part), columns) for part in parts]
    offsets = row_ops.device_offsets(home, xp.concatenate(lengths))
    n_entries = int(offsets[-1])  # synchronizes
    values, indices = xp.empty(n_entries, _moved_as(X.dtype)), xp.empty(n_entries, np.int32)
    out, filled = Rows.of(home, shape[1], values, indices, offsets), 0
    for part, own in zip(parts, lengths, strict=True):
        row_ops.copy_selected(kept(part), columns, out[filled : filled + len(own)])
        filled += len(own)
    values = values.view(X.dtype) if X.dtype.itemsize >= 4 else values.astype(X.dtype)
    offsets = offsets.astype(np.int32) if n_entries < 2**31 else offsets
    return kind((values, indices, offsets), shape=shape)


def _moved_as(dtype: np.dtype) -> np.dtype:
    """Values are only moved, so any of the kernels' types that has their size will do."""
    is_alike = dtype.itemsize >= 4 and dtype != value_dtype(dtype)
    return np.dtype(f"f{dtype.itemsize}") if is_alike else value_dtype(dtype)


def _as_movable(X: Matrix, home: Device) -> Matrix:
    if X.dtype.itemsize < 4 or X.dtype == value_dtype(X.dtype):
        return X
    values: Array = X.data.view(_moved_as(X.dtype))
    return sparse_type(X, home, "csr")((values, X.indices, X.indptr), shape=X.shape)


def restricted(matrix: Opened, genes: np.ndarray) -> Opened:
    """The matrix, for passes that read only these columns. The others may be missing.

    Of a matrix that is too large for the GPU, only those columns are sent there.
    """
    on_host = None if matrix.resample else matrix.source.on_host()
    if on_host is None or len(genes) == matrix.n_genes:
        return matrix
    columns = _own_numbers(genes, matrix.n_genes)
    return replace(matrix, source=_Restricted(on_host, matrix.device, columns, None))


def restricted_sample(matrix: RowMatrix, genes: np.ndarray, cells: np.ndarray) -> RowMatrix:
    """The ascending `cells`, as `restricted`. If they are not at hand, they are packed once."""
    nearest, columns = matrix.source.on_host() or matrix.source, _own_numbers(genes, matrix.n_genes)
    if nearest.is_at_hand and matrix.resample is None:
        return RowMatrix(_Restricted(nearest, matrix.device, columns, cells))
    sample = _Sample(replace(matrix, source=nearest), cells, columns)
    packed = DiskSource(sample, CpuDevice(), CpuDevice(), once=True)
    return RowMatrix(_Restricted(packed, matrix.device, columns, None))


def _own_numbers(genes: np.ndarray, n_genes: int) -> np.ndarray:
    """For each gene, its own number if it is among these, and otherwise -1."""
    columns = np.full(n_genes, -1, np.int32)
    columns[genes] = genes
    return columns


def restricted_view(view: View, genes: np.ndarray) -> View:
    return replace(view, matrix=restricted(view.matrix, genes))


class _Sample(BlockMatrix):
    """Some cells of an open matrix, as float32, with the genes whose `columns` are not -1."""

    format, dtype = "csr", np.dtype(np.float32)

    def __init__(self, matrix: RowMatrix, cells: np.ndarray, columns: np.ndarray) -> None:
        self._matrix, self._cells, self._columns = matrix, cells, columns
        self.shape = len(cells), matrix.n_genes

    def blocks(self) -> Iterator[Any]:
        columns = self._columns

        def chosen(rows: Rows, _: slice) -> scipy.sparse.csr_matrix:
            arrays = _chosen_on_host(rows, rows.device.asarray(columns))
            return scipy.sparse.csr_matrix(arrays, (len(rows), rows.n_genes))

        return self._matrix.map_groups(chosen, self._cells, offsets_of_reads(len(self._cells)))


class _Restricted(Source):
    """Some cells of a source, or all of them, delivered on `device`.

    On the way to a GPU, the host drops the genes whose `columns` are -1, and renumbers none. The
    chunks that fit then stay on the GPU.
    """

    def __init__(
        self, whole: Source, device: Device, columns: np.ndarray, cells: np.ndarray | None
    ) -> None:
        shape = whole.shape if cells is None else (len(cells), whole.shape[1])
        matrix = SimpleNamespace(shape=shape, dtype=whole.float_dtype)
        super().__init__(matrix, whole.device, device)
        self._whole, self._columns, self._cells = whole, columns, cells
        self._row_bytes = whole.row_bytes() if cells is None else whole.row_bytes()[cells]
        if self.sends_to_gpu:
            # A device that is streamed to holds the chunk in use, and those before and after it.
            most = min(self.home.chunk_bytes(), device.chunk_bytes() // 3)
            self._slices = slices_within(self._row_bytes, most, whole.most_cells)
            self._kept: list[Rows] = []
            self._room = device.free_bytes() // 2

    @property
    def is_at_hand(self) -> bool:
        return self._whole.is_at_hand

    def on_host(self) -> Source | None:
        if not self.sends_to_gpu:
            return None
        return _Restricted(self._whole, self.home, self._columns, self._cells)

    def row_bytes(self) -> np.ndarray:
        return self._row_bytes

    def cut(self, bytes_per_row: int) -> list[slice]:
        return self._whole.cut(bytes_per_row) if self._cells is None else super().cut(bytes_per_row)

    def read(self, cells: slice | np.ndarray) -> Rows:
        if not self.sends_to_gpu:
            return self._at_home(cells)
        return self._rows(*map(self.device.asarray, self._chosen(cells)))

    def chunks(
        self, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        if not self.sends_to_gpu:
            yield from super().chunks(per_cell, bytes_per_row)
            return
        sent = self.device.stream(map(self._chosen, self._slices[len(self._kept) :]))
        chunks = chain(list(self._kept), map(self._kept_if_room, sent))
        for cells, rows in zip(self.watched(self._slices), chunks, strict=True):
            yield cells, rows, self.values_of(per_cell, cells)

    def _at_home(self, cells: slice | np.ndarray) -> Rows:
        return self._whole.read(cells if self._cells is None else self._cells[cells])

    def _chosen(self, cells: slice | np.ndarray) -> tuple[np.ndarray, ...]:
        return _chosen_on_host(self._at_home(cells), self._columns)

    def _kept_if_room(self, arrays: tuple[Array, ...]) -> Rows:
        rows = self._rows(*arrays)
        self._room -= sum(array.nbytes for array in arrays)
        if self._room >= 0:
            self._kept.append(rows)
        return rows

    def _rows(self, values: Array, genes: Array, offsets: Array) -> Rows:
        return Rows.of(self.device, self.shape[1], values, genes, offsets)


def _chosen_on_host(rows: Rows, columns: Array) -> tuple[np.ndarray, ...]:
    """The values, genes and offsets of the entries whose genes' `columns` are not -1."""
    return row_ops.selected(rows, columns, rows.n_genes).csr_arrays()
