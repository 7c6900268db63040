"""Each gene's moments and deviance, and transforms with parameters for each gene, in Numba."""

from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device, inlined, inner_kernel, kernel, slices_of
from gpunorm.device.simd import add_pair, log, log1p
from gpunorm.matrix._cpu import MOST_SEGMENTS, ROWS_PER_SEGMENT, for_rows, for_segments
from gpunorm.matrix.rows import RowArrays, Rows

# Nearly all molecule counts are below this, and get their term from a table made for the cell.
TABLE_LENGTH = 32


class AffineTerms(NamedTuple):
    coefficients: Array
    scales: Array
    limits: Array
    n_whole: int


def power_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(_power_sums, rows, weights, offsets, sums)


def capped_entries(rows: Rows, groups: Array, scales: Array, limits: Array, out: Array) -> None:
    for_rows(_capped_entries, rows, (groups,), scales, limits, out)


def affine_rows(
    device: Device, terms: Array, groups: Array, model: AffineTerms, tile: Array
) -> None:
    _affine_rows(terms, groups, model, tile)


@kernel
def _power_sums(rows: RowArrays, weights: Array, sums: Array) -> None:
    for row in range(len(rows.starts)):
        weight = weights[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            value = np.float64(rows.values[entry])
            add_pair(sums, rows.genes[entry], weight * value, weight * value * value)


@kernel
def _capped_entries(
    rows: RowArrays, groups: Array, scales: Array, limits: Array, out: Array
) -> None:
    for row in range(len(rows.starts)):
        own_scales, own_limits = scales[groups[row]], limits[groups[row]]
        for entry in range(rows.starts[row], rows.ends[row]):
            gene = rows.genes[entry]
            scaled, limit = rows.values[entry] * own_scales[gene], own_limits[gene]
            out[entry] = limit if scaled > limit else scaled


@kernel
def _affine_rows(terms: Array, groups: Array, model: AffineTerms, tile: Array) -> None:
    coefficients, scales, limits, n_whole = model
    shifts = np.empty(tile.shape[1], tile.dtype)
    for row in range(len(tile)):
        group = groups[row]
        shifts[:] = 0
        for term in range(terms.shape[1]):
            _add_multiple(shifts, terms[row, term], coefficients[group, term])
        _shift_and_clip(tile[row], shifts, scales[group], limits[group], n_whole)


@inner_kernel
def _add_multiple(line: Array, multiplier: float, other: Array) -> None:
    for column in range(len(line)):
        line[column] += multiplier * other[column]


@inner_kernel
def _shift_and_clip(line: Array, shifts: Array, scales: Array, limit: float, n_whole: int) -> None:
    for column in range(len(line)):
        value, shift, scale = line[column], shifts[column], scales[column]
        whole = (value + shift) * scale
        clipped = limit if whole > limit else -limit if whole < -limit else whole
        sparse = value * scale if clipped == whole else clipped - shift * scale
        line[column] = clipped if column < n_whole else sparse


def saturated_sums(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    for_segments(_saturated_sums, rows, totals, offsets, binomial, sums)


def add_batches(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    """Adds to the rows of `batch_sums`, for the batches of rows from each offset to the next."""

    def add_up(part: slice) -> Array:
        """A task adds the batches that end in it, so that no two write to one row."""
        first, stop = offsets[0] + part.start, offsets[0] + part.stop
        pairs = np.zeros((rows.n_genes, 2))
        _add_batches(rows.numba_arrays, totals, binomial, offsets, first, stop, pairs, sums)
        return pairs

    n_rows = int(offsets[-1] - offsets[0])
    parts = slices_of(n_rows, max(ROWS_PER_SEGMENT, n_rows // MOST_SEGMENTS))
    for part, pairs in zip(parts, rows.device.map(add_up, parts), strict=True):
        unfinished = np.searchsorted(offsets, offsets[0] + part.stop) - 1
        sums[unfinished] += pairs[:, 0]
        sums[-1] += pairs[:, 1]


@kernel
def _add_batches(
    rows: RowArrays,
    totals: Array,
    binomial: bool,
    offsets: Array,
    first: int,
    stop: int,
    pairs: Array,
    sums: Array,
) -> None:
    for batch in range(len(offsets) - 1):
        own = slice(max(offsets[batch], first), min(offsets[batch + 1], stop))
        if own.start < own.stop:
            in_batch = RowArrays(rows.values, rows.genes, rows.starts[own], rows.ends[own])
            _saturated_sums(in_batch, totals[own], binomial, pairs)
            if own.stop == offsets[batch + 1]:
                batch_totals = sums[batch]
                for gene in range(len(pairs)):
                    batch_totals[gene] += pairs[gene, 0]
                    pairs[gene, 0] = 0


@kernel
def _saturated_sums(rows: RowArrays, totals: Array, binomial: bool, sums: Array) -> None:
    small_counts, table = np.arange(TABLE_LENGTH).astype(np.float64), np.empty(TABLE_LENGTH)
    others = np.empty(len(sums) + 1, np.uint64)
    found, terms = np.empty(len(sums)), np.empty(len(sums))
    for row in range(len(rows.starts)):
        total, n_others = totals[row], np.uint64(0)
        if total == 0:
            continue
        likelihood_terms(small_counts, total, binomial, table)
        for entry in range(rows.starts[row], rows.ends[row]):
            count = np.float64(rows.values[entry])
            slot = np.uint64(np.int64(rows.values[entry]) & (TABLE_LENGTH - 1))
            if small_counts[slot] == count:
                add_pair(sums, rows.genes[entry], count, table[slot])
            else:  # left for later, when their logarithms can vectorize
                others[n_others], found[n_others] = rows.genes[entry], count
                n_others += np.uint64(1)
        likelihood_terms(found[:n_others], total, binomial, terms)
        for index in range(n_others):
            add_pair(sums, others[index], found[index], terms[index])


@inner_kernel
def likelihood_terms(counts: Array, total: float, binomial: bool, terms: Array) -> None:
    for index in range(len(counts)):
        terms[index] = _term(counts[index], total, binomial)


@inlined
def _term(count: float, total: float, binomial: bool) -> float:
    share = count / total
    seen = count * log(share) if share > 0 else 0.0
    unseen = (total - count) * log1p(-share) if share < 1 else 0.0
    return seen + unseen if binomial else seen
