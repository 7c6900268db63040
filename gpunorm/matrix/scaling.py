"""Multiplies each cell by a number, and takes logarithms.

First come the transforms of counts. From `as_values` on, the functions serve the drop-ins for
scanpy, which take any values and change them in place where that is possible. Last is the view
of a matrix whose types of feature each have a transform of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import call
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import as_cell_values, require_positive
from gpunorm.device import (
    Array,
    Device,
    DeviceLike,
    device_holding,
    on_gpu_of_data,
    resolve_device,
    slices_of,
)
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks.structure import check_sparse
from gpunorm.matrix.memory import InPlaceSource, SparseSource, as_csr
from gpunorm.matrix.opening import as_counts, as_matrix, may_have_duplicates
from gpunorm.matrix.row_ops import copy_selected, empty_rows, selected, selected_lengths
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.source import NEW_ENTRIES, CellArrays, Matrix, RowFunction, RowMatrix
from gpunorm.matrix.view import SparseTransform, Transform, View


@on_gpu_of_data
def log_normalize(X: Matrix, size_factors: Any, *, device: DeviceLike = "auto") -> Matrix:
    """Make cells comparable: log(1 + count / size factor), with the natural logarithm.

    Parameters
    ----------
    size_factors
        One positive factor a cell. A cell without counts may have 0.

    Returns
    -------
    A new matrix in the format and the memory of X: float64 if X is, and otherwise float32.

    Examples
    --------
    >>> values = gn.log_normalize(counts, gn.size_factors(counts))
    """
    counts = as_counts(X, device)
    factors = as_cell_values(size_factors, counts.n_cells, "size_factors")
    require_positive(factors, counts.totals > 0, "size_factors")
    return divided(counts, factors, log=True).compute()


def divided(matrix: RowMatrix, factors: np.ndarray, *, log: bool) -> View:
    """The view of each cell divided by its factor. A cell with a factor of 0 becomes 0."""
    multipliers = np.divide(1, factors, out=np.zeros(len(factors)), where=factors > 0)
    return View.sparse(matrix, Scaled, bool(log), per_cell=(multipliers,))


def stored(matrix: RowMatrix) -> View:
    """The view of the values as they are."""
    return View.sparse(matrix, Stored)


@dataclass(frozen=True)
class Scaled(SparseTransform):
    """Each cell's values times its multiplier; with `log`, the log of 1 plus that."""

    log: bool
    is_local = True

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        rows.device.kernels(_cpu, _cuda).scale_rows(rows, per_cell[0], self.log, out)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        rows.device.kernels(_cpu, _cuda).spread_rows(rows, per_cell[0], self.log, self.columns, out)


@dataclass(frozen=True)
class Stored(SparseTransform):
    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        out[...] = rows.values

    def rewritten(self, rows: Rows, per_cell: CellArrays, dtype: Any) -> Rows:
        return rows

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        fill_as_stored(rows, self.columns, out)


def fill_as_stored(rows: Rows, columns: Array, out: Array) -> None:
    ones = rows.device.xp.ones(len(rows))
    rows.device.kernels(_cpu, _cuda).spread_rows(rows, ones, False, columns, out)


def as_values(
    X: Matrix, device: DeviceLike, *, copy: bool, integers_as: Any, by_row: bool = True
) -> RowMatrix:
    """Opens any matrix. Without `copy`, writable float32 or float64 values in memory are changed.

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
    """The matrix with each row times its multiplier."""
    if tiles := _column_tiles(values):
        column = values.device.asarray(multipliers[:, None], tiles[0].dtype)
        values.device.map(lambda tile: values.device.xp.multiply(tile, column, out=tile), tiles)
        return values.source.matrix  # type: ignore[attr-defined]

    def scale(rows: Rows, out: Array, multipliers: Array) -> None:
        scale_runs = rows.device.kernels(_cpu, _cuda).scale_runs
        scale_runs(rows.device, out, rows.starts, rows.ends, multipliers)

    return View.sparse(values, _Changed, scale, per_cell=(multipliers,)).compute()


def logged(values: RowMatrix, multiplier: float) -> Matrix:
    """The matrix of multiplier * log(1 + value)."""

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


def totals_without_dominant_genes(
    X: Matrix, values: RowMatrix, max_fraction: float, device: DeviceLike
) -> np.ndarray:
    """Each cell's total, less the genes that exceed `max_fraction` of some cell's.

    Weinreb, Wolock and Klein (2018). `values` is X, as `as_values` opened it.
    """
    X = values.source.matrix if isinstance(values.source, InPlaceSource) else X
    home = device_holding(X, resolve_device(device))
    if isinstance(X, home.xp.ndarray):
        return _dense_totals_within(X, row_sums(values) * max_fraction, home)
    counts = as_counts(X, device, check=lambda counts, survey: None)
    mark_large = counts.device.kernels(_cpu, _cuda).mark_large
    marks = counts.sum(mark_large, counts.totals * max_fraction)
    ordinary = counts.device.to_host(marks) == 0
    return counts.restricted_to(ordinary).totals if ordinary.any() else np.zeros(counts.n_cells)


def _dense_totals_within(X: Array, limits: np.ndarray, home: Device) -> np.ndarray:
    """The same totals for a dense array, which would take longer to make sparse."""
    X, column = home.xp.asarray(X), home.asarray(limits[:, None], X.dtype)
    tiles = slices_of(X.shape[0], max(home.tile_bytes() // X.shape[1], 1024))
    marks = home.map(lambda cells: (X[cells] > column[cells]).any(axis=0), tiles)
    weights = (~home.xp.stack(marks).any(axis=0)).astype(X.dtype)
    totals = home.xp.concatenate(home.map(lambda cells: X[cells] @ weights, tiles))
    return home.to_host(totals).astype(np.float64)


def overlaid(view: View, others: list[tuple[np.ndarray, View]]) -> View:
    """The view in which each mask's features have the values of another view of the same counts.

    It is sparse if the first is, even where another turns its few features' zeros into values.
    """
    stays_sparse = isinstance(view.transform, SparseTransform)
    numbers = np.arange(view.matrix.n_genes, dtype=np.int32)
    sparse_first = sorted(others, key=lambda o: not isinstance(o[1].transform, SparseTransform))
    for mask, other in sparse_first:
        below, above, n_below = view.transform, other.transform, len(view.per_cell)
        both: Transform
        if isinstance(below, SparseTransform) and isinstance(above, SparseTransform):
            both = _Sparse(numbers, numbers, below, above, n_below, np.where(mask, numbers, -1))
            view = View(other.matrix, both, view.per_cell + other.per_cell)
            continue
        covered = numbers[mask]
        both = _Dense(below, above.taking(covered), n_below, covered, np.where(mask, -1, numbers))
        kind = _WithNewEntries if stays_sparse else View
        view = kind(other.matrix, both, view.per_cell + other.per_cell)
    return view


@dataclass(frozen=True)
class _Sparse(SparseTransform):
    below: SparseTransform
    above: SparseTransform
    #: So many of the cells' arrays are those of `below`.
    n_below: int
    #: Each feature's number if `above` has it, and otherwise -1.
    covered: Array

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        numbered = replace(rows, values=rows.device.xp.arange(len(rows.values), dtype=np.int32))
        places = (own := selected(numbered, self.covered, rows.n_genes)).values
        own = replace(own, values=rows.values[places])
        if isinstance(self.above, Stored):  # its values may be negative, and so have no logarithm
            rows = replace(rows, values=rows.values.copy())
            rows.values[places] = 0
        self.below.rewrite(rows, per_cell[: self.n_below], out)
        out[places] = self.above.rewritten(own, per_cell[self.n_below :], out.dtype).values

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        fill_as_stored(self.rewritten(rows, per_cell, out.dtype), self.columns, out)


@dataclass(frozen=True)
class _Dense(Transform):
    below: Any
    above: Transform
    n_below: int
    #: The features that are the columns of `above`; and each other feature's number, or else -1.
    covered: Array
    uncovered: Array

    @property
    def width(self) -> int:
        return self.below.width

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        self.below.fill(rows, per_cell[: self.n_below], out)
        out[:, self.covered] = self.above.tile(rows, per_cell[self.n_below :], out.dtype)

    def rewritten(self, rows: Rows, per_cell: CellArrays, dtype: Any) -> Rows:
        """The entries of `below`, and after them in each row one for every covered feature."""
        below, width = self.below.rewritten(rows, per_cell[: self.n_below], dtype), self.above.width
        whole = empty_rows(below, selected_lengths(below, self.uncovered) + width, rows.n_genes)
        copy_selected(below, self.uncovered, first := replace(whole, ends=whole.ends - width))
        added = first.ends[:, None] + rows.device.xp.arange(width)
        whole.values[added] = self.above.tile(rows, per_cell[self.n_below :], dtype)
        whole.genes[added] = self.covered
        return whole


@dataclass(frozen=True)
class _WithNewEntries(View):
    def _writing(self) -> tuple[RowFunction, int | None, CellArrays]:
        transform: Any = self._on_device
        dtype = self.dtype
        return lambda rows, *own: transform.rewritten(rows, own, dtype), NEW_ENTRIES, self.per_cell
