"""One view of a matrix whose types of feature each have a transform of their own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix.row_ops import copy_selected, empty_rows, selected, selected_lengths
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.scaling import Stored, fill_as_stored
from gpunorm.matrix.source import NEW_ENTRIES, CellArrays, RowFunction
from gpunorm.matrix.view import SparseTransform, Transform, View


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
