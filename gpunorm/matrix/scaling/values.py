"""Any matrix's values, counts or not, to be rescaled in place where that is possible."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import call
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array, Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix import Matrix, RowMatrix, Rows, View
from gpunorm.matrix.any_values import as_matrix
from gpunorm.matrix.in_place import InPlaceSource
from gpunorm.matrix.opening import may_have_duplicates
from gpunorm.matrix.scaling import _cpu, _cuda
from gpunorm.matrix.scaling.normalize import Stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.sparse import SparseSource, as_csr
from gpunorm.matrix.structure import check_sparse


def as_values(
    X: Matrix, device: DeviceLike, *, copy: bool, integers_as: Any, by_row: bool = True
) -> RowMatrix:
    """Without `copy`, a writable float32 or float64 matrix in memory is itself changed.

    Without `by_row`, the layout is kept as it is, and only `logged` may be used.
    """
    chosen = resolve_device(device)
    home = device_holding(X, chosen)
    if is_in_memory(X, home):
        # Moving the values would take longer than changing them.
        working_on = home if isinstance(device, str) and device == "auto" else chosen
        X = _as_floats(X, home, copy, integers_as, by_row)
        return RowMatrix(InPlaceSource(X, home, working_on, by_row))
    return as_matrix(X, chosen, integers_as)


def row_sums(values: RowMatrix) -> np.ndarray:
    if tiles := _column_tiles(values):
        sums = values.device.map(lambda tile: tile.sum(axis=1).astype(np.float64), tiles)
        return values.device.to_host(sum(sums))
    sum_runs = values.device.kernels(_cpu, _cuda).sum_runs
    if values.n_cells == 0:
        return np.zeros(0)
    return values.stack(lambda rows: sum_runs(rows.device, rows.values, rows.starts, rows.ends))


def rescaled(values: RowMatrix, multipliers: np.ndarray) -> Matrix:
    """Each row times its multiplier."""
    if tiles := _column_tiles(values):
        column = values.device.asarray(multipliers[:, None], tiles[0].dtype)
        values.device.map(lambda tile: values.device.xp.multiply(tile, column, out=tile), tiles)
        return values.source.matrix  # type: ignore[attr-defined]

    def scale(rows: Rows, out: Array, multipliers: Array) -> None:
        scale_runs = rows.device.kernels(_cpu, _cuda).scale_runs
        scale_runs(rows.device, out, rows.starts, rows.ends, multipliers)

    return View.sparse(values, _Changed, scale, per_cell=(multipliers,)).compute()


def logged(values: RowMatrix, multiplier: float) -> Matrix:
    """multiplier * log(1 + value)."""

    def take_log(rows: Rows, out: Array) -> None:
        rows.device.kernels(_cpu, _cuda).log_values(rows.device, out, multiplier)

    return View.sparse(values, _Changed, take_log).compute()


@dataclass(frozen=True)
class _Changed(Stored):
    #: `change(rows, values, *per_cell)` overwrites values that are laid out like the rows'.
    change: Callable[..., None]

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        if out is not rows.values:
            out[...] = rows.values
        self.change(rows, out, *per_cell)


def _column_tiles(values: RowMatrix) -> list[Array]:
    return values.source.column_tiles if isinstance(values.source, InPlaceSource) else []


def is_in_memory(X: Matrix, home: Device) -> bool:
    return isinstance(X, home.xp.ndarray) or home.sparse.issparse(X)


def _as_floats(X: Matrix, home: Device, copy: bool, integers_as: Any, by_row: bool) -> Matrix:
    if X.dtype.kind not in "biuf" or (by_row and X.ndim != 2):
        raise InputError(f"The data must be a matrix of numbers, not of {X.dtype}, {X.shape}.")
    dtype = integers_as
    if X.dtype.kind == "f":
        dtype = np.float64 if X.dtype.itemsize >= 8 else np.float32
    if not home.sparse.issparse(X):
        as_is = X.dtype == dtype and not copy and is_writable(X)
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
    if copy or X.dtype != dtype or not is_writable(X.data):
        # Shared index arrays would let an in-place operation on the result scramble the input.
        copies = home.map(call, [lambda: X.data.astype(dtype), X.indices.copy, X.indptr.copy])
        return type(X)(tuple(copies), shape=X.shape)
    return X


def _repeats_entries(X: Matrix, home: Device) -> bool:
    shape = X.shape if X.format == "csr" else X.shape[::-1]
    runs = home.sparse.csr_array((X.data, X.indices, X.indptr), shape=shape)
    return 0 not in shape and may_have_duplicates(SparseSource(runs, home, home))


def is_writable(array: Array) -> bool:
    return getattr(array.flags, "writeable", True)  # CuPy's always are
