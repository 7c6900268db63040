"""Sums over rows and genes, and the validating pass, in Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.device.jit import kernel, reordering_kernel
from gpunorm.matrix.flags import FRACTIONAL, GENE_OUT_OF_RANGE, HAS_ONE, MAYBE_DUPLICATE, NEGATIVE
from gpunorm.matrix.rows import RowArrays, Rows

ROWS_PER_TASK = 1024
# See segments.py.
ROWS_PER_SEGMENT, MOST_SEGMENTS = 1024, 64


def for_rows(
    compiled: Callable[..., None], rows: Rows, per_row: tuple[Array, ...], *shared: Any
) -> None:
    """Run `compiled(rows, *per_row, *shared)` on slices of the rows, on all threads."""
    rows.device.map(
        lambda part: compiled(rows[part].numba_arrays, *(a[part] for a in per_row), *shared),
        slices_of(len(rows), ROWS_PER_TASK),
    )


def for_segments(
    compiled: Callable[..., None], rows: Rows, per_row: Array, offsets: np.ndarray, *last: Any
) -> None:
    """Run `compiled(rows, per_row, *last)` on each segment; the very last, on its sums."""
    *shared, sums = last

    def add_up(segment: int) -> None:
        members = slice(offsets[segment], offsets[segment + 1])
        compiled(rows[members].numba_arrays, per_row[members], *shared, sums[segment])

    rows.device.map(add_up, np.argsort(-np.diff(offsets)))


def add_segments(device: Device, sums: Array, groups: np.ndarray, totals: Array) -> None:
    for group, of_segment in zip(groups, sums, strict=True):
        totals[group] += of_segment


def survey_rows(rows: Rows) -> tuple[Array, Array]:
    results = np.empty(len(rows)), np.empty(len(rows), np.int32)
    for_rows(_survey_rows, rows, results, rows.n_genes)
    return results


def index_flags(rows: Rows) -> Array:
    """Those of the survey that need no look at the values."""
    for_rows(_all_index_flags, rows, (flags := np.empty(len(rows), np.int32),), rows.n_genes)
    return flags


def row_totals(rows: Rows, gene_weights: Array) -> Array:
    totals = np.empty(len(rows))
    for_rows(_row_totals, rows, (totals,), gene_weights.astype(np.float64))
    return totals


@reordering_kernel
def _survey_rows(rows: RowArrays, totals: Array, flags: Array, n_genes: int) -> None:
    last_seen_in = np.full(n_genes, -1, np.int32)
    for row in range(len(rows.starts)):
        row_genes = rows.genes[rows.starts[row] : rows.ends[row]]
        total, has_one, negative, fractional = 0.0, False, False, False
        for entry in range(rows.starts[row], rows.ends[row]):
            value = rows.values[entry]
            total += np.float64(value)
            negative |= value < 0
            fractional |= value != np.floor(value)
            has_one |= value == 1
        totals[row] = total
        flags[row] = NEGATIVE * negative + FRACTIONAL * fractional + HAS_ONE * has_one
        flags[row] |= _index_flags(row_genes, row, last_seen_in)


@kernel
def _all_index_flags(rows: RowArrays, flags: Array, n_genes: int) -> None:
    last_seen_in = np.full(n_genes, -1, np.int32)
    for row in range(len(rows.starts)):
        flags[row] = _index_flags(rows.genes[rows.starts[row] : rows.ends[row]], row, last_seen_in)


@kernel
def _index_flags(genes: Array, row: int, last_seen_in: Array) -> int:
    if len(genes) == 0:
        return 0
    top, ascending = genes[0], True
    for entry in range(len(genes) - 1):
        top = max(top, genes[entry + 1])
        ascending &= genes[entry] < genes[entry + 1]
    if top >= len(last_seen_in):
        return GENE_OUT_OF_RANGE
    if not ascending:
        for gene in genes:
            if last_seen_in[gene] == row:
                return MAYBE_DUPLICATE
            last_seen_in[gene] = row
    return 0


@reordering_kernel
def _row_totals(rows: RowArrays, totals: Array, gene_weights: Array) -> None:
    for row in range(len(rows.starts)):
        total = 0.0
        for entry in range(rows.starts[row], rows.ends[row]):
            total += rows.values[entry] * gene_weights[rows.genes[entry]]
        totals[row] = total


def weighted_gene_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(_add_weighted_rows, rows, weights, offsets, sums)


@kernel
def _add_weighted_rows(rows: RowArrays, weights: Array, sums: Array) -> None:
    for row in range(len(rows.starts)):
        weight = weights[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            sums[rows.genes[entry]] += rows.values[entry] * weight
