"""Each gene's sums over groups of cells, such as batches, and the moments that follow from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.errors import NotFiniteError
from gpunorm.base.options import Labels, as_labels
from gpunorm.base.progress import step
from gpunorm.device import Array, Device, slices_of, sum_over
from gpunorm.matrix import Chunk, RowMatrix, Rows, SparseTransform, View
from gpunorm.matrix.disk.budget import Budget, require_for_groups
from gpunorm.matrix.row_ops import add_by_group, sums_by_group, weighted_gene_sums
from gpunorm.matrix.rows import tiles_of
from gpunorm.stats import _cpu, _cuda

# A table of groups x genes exists in about this many bytes an entry, with its copies.
BYTES_PER_ENTRY = 64
TILES_PER_TASK = 16
# A variance below this share of the mean square is what rounding leaves of a constant.
ROUNDING = 1e-11
NOT_FINITE = "The matrix has NaN or infinite values. Correct them, or drop their cells or genes."
#: `(rows, weights, offsets)` gives sums for the groups of rows from each offset to the next.
OfRows = Callable[[Rows, Array, np.ndarray], Array]
#: `(tile, weights)` gives the same for one group of dense rows.
OfTile = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Moments:
    """Each gene's mean and variance in each group of cells, as groups x genes."""

    #: A column with each group's number of cells.
    n_cells: np.ndarray
    means: np.ndarray
    #: These have the number of cells as their divisor.
    variances: np.ndarray

    @property
    def sample_variances(self) -> np.ndarray:
        return self.variances * self.n_cells / np.maximum(self.n_cells - 1, 1)


def group_sums(view: View, groups: Labels | None = None, weights: Any = None) -> np.ndarray:
    """Each gene's sum over each group of cells, as groups x genes. Cells may have weights."""
    return _sums(view, groups, weights, weighted_gene_sums, lambda tile, weights: weights @ tile)


def group_detections(view: View, groups: Labels | None = None) -> np.ndarray:
    """Groups x genes: the number of cells with a value above 0."""
    return _sums(view, groups, None, detections_of_rows, lambda tile, ones: ones @ (tile > 0))


def detections_of_rows(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    detected = replace(rows, values=(rows.values > 0).astype(rows.values.dtype))
    return weighted_gene_sums(detected, weights, offsets)


@step("Summing each gene")
def power_sums(
    view: View, groups: Labels | None = None, weights: Any = None, most_in_tile: float = np.inf
) -> np.ndarray:
    """Groups x columns x 2: the weighted sums of the values, and of their squares."""
    return _sums(view, groups, weights, powers_of_rows, _powers_of_tile, most_in_tile)


def gene_moments(view: View, groups: Labels | None = None, most_in_tile: float = np.inf) -> Moments:
    """The genes' moments. A dense tile holds one cell's values, or more up to `most_in_tile`."""
    groups = groups or as_batches(None, view.shape[0])
    n_cells = np.bincount(groups.codes, minlength=len(groups.names))[:, None]
    sums = power_sums(view, groups, None, most_in_tile)
    means, squares = np.moveaxis(sums, 2, 0) / np.maximum(n_cells, 1)
    if not np.isfinite(squares).all():
        raise NotFiniteError(NOT_FINITE)
    variances = squares - means**2
    return Moments(n_cells, means, np.where(variances > ROUNDING * squares, variances, 0))


def powers_of_rows(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    """Groups x genes x 2, where group g is the rows from `offsets[g]` up to `offsets[g + 1]`."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).power_sums, rows, weights)
    return sums_by_group(rows.device, offsets, (rows.n_genes, 2), add_up)


def _powers_of_tile(tile: Array, weights: Array) -> Array:
    wide = tile.astype(np.float64)
    sums = (weights @ wide)[:, None].repeat(2, axis=1)
    wide *= wide
    sums[:, 1] = weights @ wide
    return sums


def _sums(
    view: View,
    groups: Labels | None,
    weights: np.ndarray | None,
    of_rows: OfRows,
    of_tile: OfTile,
    most_in_tile: float = np.inf,
) -> np.ndarray:
    groups = groups or as_batches(None, view.shape[0])
    n_groups, weights = len(groups.names), np.ones(view.shape[0]) if weights is None else weights
    require_for_groups(n_groups, BYTES_PER_ENTRY * n_groups * view.shape[1])
    if isinstance(view.transform, SparseTransform):
        parts = sums_in_passes(view, groups, of_rows, weights)
        return np.concatenate([part[:, view.transform.genes] for part in parts])

    def add_up(chunk: Chunk, weights: Array, codes: Array) -> Array:
        device = chunk.rows.device
        per_tile = max(int(min(device.tile_bytes() // 8, most_in_tile)) // chunk.transform.width, 1)

        def of_cells(cells: Array) -> Array:
            parts = (cells[each] for each in slices_of(len(cells), per_tile))
            return sum(of_tile(chunk[part].tile(), weights[part]) for part in parts)

        (order, runs), sums = by_batch(device, codes), None
        for group, run in runs:
            tasks = slices_of(run.stop - run.start, per_tile * TILES_PER_TASK)
            found: Array = sum(device.map(of_cells, [order[run][task] for task in tasks]))
            sums = device.xp.zeros((n_groups, *found.shape)) if sums is None else sums
            sums[group] = found
        return sums

    return view.device.to_host(view.sum(add_up, weights, groups.codes))


def sums_in_passes(
    view: View, groups: Labels, of_rows: OfRows, weights: np.ndarray
) -> Iterator[np.ndarray]:
    """The sums of `of_rows` over a sparse transform's values, for some groups in each pass."""
    n_groups, device, dtype = len(groups.names), view.device, view.dtype
    drops_genes = n_groups == 1 and view.transform.is_local and view.shape[1] < view.matrix.n_genes

    def add_up(wanted: slice, chunk: Chunk, weights: Array, codes: Array) -> Array:
        def of_part(part: slice) -> Array:
            own = chunk[part].entries(dtype)
            return of_rows(own, weights[part], np.array([0, len(own)]))

        if drops_genes:
            return sum_over(chunk.rows.device, of_part, tiles_of(chunk.rows), TILES_PER_TASK)
        assert isinstance(chunk.transform, SparseTransform)
        rows = chunk.transform.rewritten(chunk.rows, chunk.per_cell, dtype)
        order, offsets = in_batch_order(rows.device, codes, n_groups)
        return of_rows(rows[order], weights[order], offsets[wanted.start : wanted.stop + 1])

    for wanted in groups_by_pass(view.matrix, n_groups):
        yield device.to_host(view.sum(partial(add_up, wanted), weights, groups.codes))


def sums_by_batch(
    matrix: RowMatrix,
    batches: Labels,
    add_up: Callable[[Rows, Array, np.ndarray, Array], None],
    per_cell: np.ndarray,
    shape: tuple[int, ...] = (),
) -> Iterator[tuple[slice, np.ndarray]]:
    """For some batches at a time: their slice, and a table of batches x genes x `shape`.

    `add_up(rows, per_cell, offsets, sums)` is a kernel that adds to the sums of each segment. All
    chunks add to one table, so the work for a chunk does not grow with the number of batches.
    """
    n_batches = len(batches.names)

    def add_chunk(wanted: slice, rows: Rows, values: Array, codes: Array, table: Array) -> None:
        order, offsets = in_batch_order(rows.device, codes, n_batches)
        add_segments = partial(add_up, rows[order], values[order])
        add_by_group(rows.device, offsets[wanted.start : wanted.stop + 1], add_segments, table)

    for wanted in groups_by_pass(matrix, n_batches):
        work, height = partial(add_chunk, wanted), wanted.stop - wanted.start
        table = matrix.accumulate(work, (height, matrix.n_genes, *shape), per_cell, batches.codes)
        yield wanted, matrix.device.to_host(table)


def groups_by_pass(matrix: RowMatrix, n_groups: int) -> list[slice]:
    """The groups of each pass over the cells: as many as the budget has room for."""
    room = min(Budget.current().kept, matrix.device.free_bytes() // 2) if n_groups > 1 else 0
    return slices_of(n_groups, room // (BYTES_PER_ENTRY * matrix.n_genes))


def as_batches(batch: Any, n_cells: int, option: str = "batch") -> Labels:
    """Labels with int32 codes and no unused name. Without `batch`, all cells are in one."""
    if batch is None:
        return Labels(np.zeros(n_cells, np.int32), np.zeros(1, int))
    labels = as_labels(batch, n_cells, option)
    used = np.bincount(labels.codes, minlength=len(labels.names)) > 0
    return Labels((np.cumsum(used, dtype=np.int32) - 1)[labels.codes], labels.names[used])


def in_batch_order(device: Device, codes: Array, n_batches: int) -> tuple[Any, np.ndarray]:
    """An index that brings each batch's rows together, and the batches' offsets in it."""
    if n_batches == 1:
        return slice(None), np.array([0, len(codes)])
    xp = device.xp
    order = xp.argsort(codes, kind="stable")
    offsets = xp.searchsorted(codes[order], xp.arange(n_batches + 1, dtype=codes.dtype))
    return order, device.to_host(offsets)


def by_batch(device: Device, codes: Array) -> tuple[Array, list[tuple[int, slice]]]:
    """An order of the rows that brings each batch together, and each batch's slice of it."""
    n_batches = int(codes.max()) + 1  # synchronizes
    if n_batches == 1:
        return device.xp.arange(len(codes)), [(0, slice(0, len(codes)))]
    order, offsets = in_batch_order(device, codes, n_batches)
    present, ends = np.flatnonzero(np.diff(offsets)).tolist(), offsets.tolist()
    return order, [(batch, slice(ends[batch], ends[batch + 1])) for batch in present]
