"""Any matrix's values, counts or not, to be rescaled in place where that is possible."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from operator import call
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.slices import slices_of, slices_within
from gpunorm.device import Array, Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix import Matrix, Rows
from gpunorm.matrix.disk import is_on_disk
from gpunorm.matrix.opening import as_source, may_have_duplicates
from gpunorm.matrix.scaling import _cpu, _cuda
from gpunorm.matrix.sparse import SparseSource, as_csr
from gpunorm.matrix.structure import check_sparse

#: `change(device, values, starts, ends, *per_cell)` overwrites values, whose rows are given runs.
Change = Callable[..., None]
# Few enough to be added up in float32.
COLUMNS_PER_TILE = 256


class Values(ABC):
    #: In memory: as floats, and the very one that will be changed.
    matrix: Matrix
    _most_rows: int | None = None

    @abstractmethod
    def totals(self) -> np.ndarray:
        """Of each row."""

    @abstractmethod
    def _changed(self, change: Change, *per_cell: np.ndarray, description: str) -> Matrix: ...

    def scaled(self, multipliers: np.ndarray) -> Matrix:
        def scale(device: Device, *arrays: Array) -> None:
            device.kernels(_cpu, _cuda).scale_runs(device, *arrays)

        return self._changed(scale, multipliers, description="Normalizing")

    def logged(self, multiplier: float, most_rows: int | None = None) -> Matrix:
        """multiplier * log(1 + value), at most `most_rows` of the layout's rows at a time."""
        self._most_rows = most_rows

        def take_log(device: Device, values: Array, *_: Array) -> None:
            device.kernels(_cpu, _cuda).log_values(device, values, multiplier)

        return self._changed(take_log, description="Taking logarithms")


def as_values(
    X: Matrix, device: DeviceLike, *, copy: bool, integers_as: Any, by_row: bool = True
) -> Values:
    """Without `copy`, a writable float32 or float64 matrix in memory is itself changed.

    Without `by_row`, the layout is kept as it is, and only `logged` may be used.
    """
    chosen = resolve_device(device)
    home = device_holding(X, chosen)
    if not is_in_memory(X, home):
        return _Streamed(X, chosen, integers_as)
    # Moving the values would take longer than changing them.
    working_on = home if isinstance(device, str) and device == "auto" else chosen
    X = _as_floats(X, home, copy, integers_as, by_row)
    by_column = not home.sparse.issparse(X) and X.flags.f_contiguous and not X.flags.c_contiguous
    if by_row and by_column and home.kind == working_on.kind:
        return _ColumnMajor(X, home, working_on, by_row)
    return _InMemory(X, home, working_on, by_row)


def is_in_memory(X: Matrix, home: Device) -> bool:
    return isinstance(X, home.xp.ndarray) or home.sparse.issparse(X)


def _as_floats(X: Matrix, home: Device, copy: bool, integers_as: Any, by_row: bool) -> Matrix:
    if X.dtype.kind not in "biuf" or (by_row and X.ndim != 2):
        raise InputError(f"The data must be a matrix of numbers, not of {X.dtype}, {X.shape}.")
    dtype = integers_as
    if X.dtype.kind == "f":
        dtype = np.float64 if X.dtype.itemsize >= 8 else np.float32
    if not home.sparse.issparse(X):
        as_is = X.dtype == dtype and not copy and _is_writable(X)
        return X if as_is else X.astype(dtype, order="K")
    check_sparse(X, home, column_indices=by_row)
    if X.format != "csr" and (by_row or X.format != "csc"):
        X, copy = as_csr(X, home), False
    # Scaling is linear, but the log of a sum is not the sum of the logs.
    if not by_row and _repeats_entries(X, home):
        summed = type(X)((X.data.astype(dtype), X.indices.copy(), X.indptr.copy()), shape=X.shape)
        summed.sum_duplicates()
        if copy or X.dtype != dtype:
            return summed
        X.__dict__ = summed.__dict__
    if copy or X.dtype != dtype or not _is_writable(X.data):
        # Shared index arrays would let an in-place operation on the result scramble the input.
        copies = home.map(call, [lambda: X.data.astype(dtype), X.indices.copy, X.indptr.copy])
        return type(X)(tuple(copies), shape=X.shape)
    return X


def _repeats_entries(X: Matrix, home: Device) -> bool:
    shape = X.shape if X.format == "csr" else X.shape[::-1]
    runs = home.sparse.csr_array((X.data, X.indices, X.indptr), shape=shape)
    return 0 not in shape and may_have_duplicates(SparseSource(runs, home, home))


def _is_writable(array: Array) -> bool:
    return getattr(array.flags, "writeable", True)  # CuPy's always are


class _InMemory(Values):
    def __init__(self, matrix: Matrix, home: Device, device: Device, by_row: bool) -> None:
        self.matrix, self._home, self._device = matrix, home, device
        if home.sparse.issparse(matrix):
            self._array = matrix.data[:, None]
            self._offsets = home.to_host(matrix.indptr).astype(np.int64)
            return
        array = matrix.view(np.ndarray) if home.kind == "cpu" else matrix  # not np.matrix
        self._array = array.T if array.flags.f_contiguous and not by_row else array
        self._array = self._array if array.ndim > 1 else self._array[..., None][..., None]
        self._offsets = np.arange(len(self._array) + 1)

    def totals(self) -> np.ndarray:
        device = self._device
        sum_runs = device.kernels(_cpu, _cuda).sum_runs
        parts = [device.to_host(sum_runs(device, *runs)) for _, runs in self._chunks(False)]
        return np.concatenate([np.zeros(0), *parts])

    def _changed(self, change: Change, *per_cell: np.ndarray, description: str) -> Matrix:
        for cells, runs in self._chunks(True):
            change(self._device, *runs, *(self._device.asarray(each[cells]) for each in per_cell))
        return self.matrix

    def _chunks(self, keep_changes: bool) -> Iterator[tuple[slice, tuple[Array, Array, Array]]]:
        """Rows as runs on the device: views where the layout allows, and otherwise copies."""
        home, device, offsets = self._home, self._device, self._offsets
        width = int(np.prod(self._array.shape[1:]))
        row_bytes = np.diff(offsets) * width * self._array.dtype.itemsize
        for cells in slices_within(row_bytes, device.chunk_bytes(), self._most_rows):
            part = self._array[int(offsets[cells.start]) : int(offsets[cells.stop])]
            values = device.fetch(home.asarray(part), home)
            bounds = (offsets[cells.start : cells.stop + 1] - offsets[cells.start]) * width
            bounds = device.asarray(bounds, np.int64)
            yield cells, (values.ravel(), bounds[:-1], bounds[1:])
            if keep_changes and not (part.flags.c_contiguous and home.kind == device.kind):
                part[...] = home.fetch(values, device)


class _ColumnMajor(_InMemory):
    """As pandas and a transpose leave an array. Copying out its rows takes 25 times as long."""

    def totals(self) -> np.ndarray:
        sums = self._home.map(lambda tile: tile.sum(axis=1).astype(np.float64), self._tiles())
        return self._home.to_host(sum(sums))

    def scaled(self, multipliers: np.ndarray) -> Matrix:
        column = self._home.asarray(multipliers[:, None], self._array.dtype)
        self._home.map(lambda tile: self._home.xp.multiply(tile, column, out=tile), self._tiles())
        return self.matrix

    def _tiles(self) -> list[Array]:
        return [self._array[:, part] for part in slices_of(self._array.shape[1], COLUMNS_PER_TILE)]


class _Streamed(Values):
    """On disk or in Dask. The input is never changed."""

    def __init__(self, matrix: Matrix, device: Device, integers_as: Any) -> None:
        self.matrix, self._source = matrix, as_source(matrix, device)
        # Each block of a Dask array is looked at when it is computed.
        if not is_on_disk(matrix) or may_have_duplicates(self._source):
            self._source.add_up_duplicates()
        if getattr(matrix, "dtype", np.dtype(float)).kind != "f":
            self._source.float_dtype = np.dtype(integers_as)

    def totals(self) -> np.ndarray:
        def add_up(rows: Rows) -> np.ndarray:
            sum_runs = rows.device.kernels(_cpu, _cuda).sum_runs
            return rows.device.to_host(sum_runs(rows.device, rows.values, rows.starts, rows.ends))

        return np.concatenate(list(self._source.map(add_up, (), "Totals")))

    def _changed(self, change: Change, *per_cell: np.ndarray, description: str) -> Matrix:
        def fill(rows: Rows, *arrays: Array) -> None:
            *of_cells, out = arrays
            out[...] = rows.values
            change(rows.device, out, rows.starts, rows.ends, *of_cells)

        self._source.most_cells = self._most_rows
        return self._source.transformed(fill, per_cell, description)
