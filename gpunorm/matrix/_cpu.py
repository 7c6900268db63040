"""Passes over rows in Numba: sums, validation, selection, splitting and scaling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpunorm.device import Array, Device, slices_of, slices_within
from gpunorm.device.jit import inner_kernel, kernel, reordering_kernel
from gpunorm.device.simd import log1p
from gpunorm.matrix.rows import (
    FRACTIONAL,
    GENE_OUT_OF_RANGE,
    HAS_ONE,
    MAYBE_DUPLICATE,
    NEGATIVE,
    RowArrays,
    Rows,
)

ROWS_PER_TASK, VALUES_PER_TASK = 1024, 1 << 20
# How `sums_by_group` in row_ops.py cuts a group of rows.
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
    """Run `compiled(rows, per_row, *last)` on each segment. The last array has a row for each."""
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
    """The survey's flags for faults in each row's genes, without a look at the values."""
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


@inner_kernel
def gather_chosen(
    rows: RowArrays, row: int, columns: Array, found: Array, places: Array
) -> np.uint64:
    """List the values and columns of the genes whose column is not -1, and return their number.

    Both lists need room for one more than that.
    """
    n_found = np.uint64(0)
    for entry in range(rows.starts[row], rows.ends[row]):  # a branch here would be a coin toss
        column = columns[rows.genes[entry]]
        found[n_found], places[n_found] = rows.values[entry], column
        n_found += np.uint64(column >= 0)
    return n_found


@inner_kernel
def list_chosen(rows: RowArrays, columns: Array, values: Array, genes: Array, ends: Array) -> None:
    filled = np.uint64(0)
    for row in range(len(rows.starts)):
        filled += gather_chosen(rows, row, columns, values[filled:], genes[filled:])
        ends[row] = filled


def count_chosen(rows: Rows, columns: Array) -> Array:
    lengths = np.empty(len(rows), np.int64)
    for_rows(_count_chosen, rows, (lengths,), columns)
    return lengths


def copy_chosen(rows: Rows, columns: Array, out: Rows) -> None:
    bounds = out.starts.view(np.uint64), out.ends.view(np.uint64)
    for_rows(_copy_chosen, rows, bounds, columns, out.values, out.genes)


@inner_kernel
def _count_chosen(rows: RowArrays, lengths: Array, columns: Array) -> None:
    last = np.uint32(len(columns) - 1)
    for row in range(len(rows.starts)):
        genes = rows.genes[rows.starts[row] : rows.ends[row]]
        top, dropped = np.uint32(0), np.int32(0)
        for entry in range(len(genes)):
            top = max(top, genes[entry])
            dropped = np.int32(dropped + (columns[min(genes[entry], last)] < 0))
        lengths[row] = len(genes) - dropped if top <= last else -1


@inner_kernel
def _copy_chosen(
    rows: RowArrays, starts: Array, ends: Array, columns: Array, values: Array, genes: Array
) -> None:
    for row in range(len(rows.starts)):
        old, new = slice(rows.starts[row], rows.ends[row]), slice(starts[row], ends[row])
        _copy_row(rows.values[old], rows.genes[old], columns, values[new], genes[new])


@inner_kernel
def _copy_row(
    values: Array, genes: Array, columns: Array, new_values: Array, new_genes: Array
) -> None:
    if len(new_values) == len(values):
        for index in range(len(values)):
            new_values[index] = values[index]
        if len(columns):
            for index in range(len(genes)):
                new_genes[index] = columns[genes[index]]
        else:
            for index in range(len(genes)):
                new_genes[index] = genes[index]
        return
    # A branch would be a coin toss, so every entry is written and the unwanted ones overwritten.
    entry, filled = np.uint64(0), np.uint64(0)
    while filled < np.uint64(len(new_values)):
        column = columns[genes[entry]]
        new_values[filled], new_genes[filled] = values[entry], column
        filled += np.uint64(column >= 0)
        entry += np.uint64(1)


# The random split of counts makes the same draws as kernels/resampling.cu. A count is split by a
# toss for each molecule or, if it is larger than this, by the normal approximation.
MOST_TOSSES = 64
STEP = np.uint64(0x9E3779B97F4A7C15)


class Split(NamedTuple):
    seed: int
    tilts: Array
    second: bool


def split_rows(rows: Rows, cells: Array, seed: int, tilts: Array, second: bool, half: Rows) -> None:
    for_rows(_split_rows, rows, (cells, half.starts), Split(seed, tilts, second), half.arrays)


@kernel
def _split_rows(
    rows: RowArrays, cells: Array, half_starts: Array, split: Split, half: RowArrays
) -> None:
    seed, tilts, second = np.uint64(split.seed), split.tilts, split.second
    for row in range(len(rows.starts)):
        cell_key, place = mixed(seed + np.uint64(cells[row]) * STEP), half_starts[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            gene, count = rows.genes[entry], np.float64(rows.values[entry])
            first = _first_half(count, tilts[gene], mixed(cell_key + np.uint64(gene) * STEP))
            half.values[place] = count - first if second else first
            half.genes[place] = gene
            place += 1


@kernel
def _first_half(count: float, tilt: float, key: np.uint64) -> float:
    whole = np.floor(count)
    chance = 0.5 + tilt * (2.0 * np.int64(key & np.uint64(1)) - 1.0)
    fraction = (count - whole) * np.int64(key >> np.uint64(1) & np.uint64(1))
    if whole <= MOST_TOSSES:
        heads = 0
        for toss in range(int(whole)):
            heads += _uniform(key, toss) < chance
        return heads + fraction
    normal = -6.0
    for term in range(12):
        normal += _uniform(key, term)
    drawn = whole * chance + normal * np.sqrt(whole * chance * (1 - chance))
    return min(max(np.floor(drawn + 0.5), 0.0), whole) + fraction


@kernel
def _uniform(key: np.uint64, number: int) -> float:
    return np.int64(mixed(key + np.uint64(number) * STEP) >> np.uint64(32)) * 2.0**-32


@kernel
def mixed(bits: np.uint64) -> np.uint64:
    """Scrambles the bits by a step of SplitMix64."""
    bits += STEP
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def scale_rows(rows: Rows, multipliers: Array, take_log: bool, out: Array) -> None:
    for_rows(_scale_rows, rows, (multipliers,), take_log, out)


def spread_rows(rows: Rows, multipliers: Array, take_log: bool, columns: Array, out: Array) -> None:
    for_rows(_spread_rows, rows, (multipliers, out), take_log, columns)


def sum_runs(device: Device, values: Array, starts: Array, ends: Array) -> Array:
    totals = np.empty(len(starts))
    _for_runs(device, _sum_runs, values, starts, ends, totals)
    return totals


def scale_runs(
    device: Device, values: Array, starts: Array, ends: Array, multipliers: Array
) -> None:
    _for_runs(device, _scale_runs, values, starts, ends, multipliers)


def log_values(device: Device, values: Array, multiplier: float) -> None:
    parts = slices_of(len(values), VALUES_PER_TASK)
    device.map(lambda part: _log_values(values[part], multiplier), parts)


def mark_large(rows: Rows, limits: Array) -> Array:
    marks = np.zeros(rows.n_genes, np.int32)
    for_rows(_mark_large, rows, (limits,), marks)  # threads only ever write ones
    return marks


def _for_runs(device: Device, compiled: Callable[..., None], values: Array, *per_run: Any) -> None:
    parts = slices_within(per_run[1] - per_run[0], VALUES_PER_TASK)
    device.map(lambda part: compiled(values, *(array[part] for array in per_run)), parts)


@kernel
def _scale_rows(rows: RowArrays, multipliers: Array, take_log: bool, out: Array) -> None:
    for row in range(len(rows.starts)):
        multiplier = multipliers[row]
        if take_log:  # in the result's precision, as on a GPU
            for entry in range(rows.starts[row], rows.ends[row]):
                out[entry] = log1p(out.dtype.type(rows.values[entry] * multiplier))
        else:
            for entry in range(rows.starts[row], rows.ends[row]):
                out[entry] = rows.values[entry] * multiplier


@kernel
def _spread_rows(
    rows: RowArrays, multipliers: Array, out: Array, take_log: bool, columns: Array
) -> None:
    found, places = np.empty(out.shape[1] + 1), np.empty(out.shape[1] + 1, np.uint32)
    for row in range(len(rows.starts)):
        n_found = gather_chosen(rows, row, columns, found, places)
        multiplier, line = multipliers[row], out[row]
        if take_log:
            for index in range(n_found):
                found[index] = log1p(out.dtype.type(found[index] * multiplier))
        line[:] = 0
        for index in range(n_found):
            line[places[index]] = found[index] if take_log else found[index] * multiplier


@reordering_kernel
def _sum_runs(values: Array, starts: Array, ends: Array, totals: Array) -> None:
    for row in range(len(starts)):
        run, total = values[starts[row] : ends[row]], 0.0
        for entry in range(len(run)):
            total += run[entry]
        totals[row] = total


@kernel
def _scale_runs(values: Array, starts: Array, ends: Array, multipliers: Array) -> None:
    for row in range(len(starts)):
        run, multiplier = values[starts[row] : ends[row]], multipliers[row]
        for entry in range(len(run)):
            run[entry] *= multiplier


@kernel
def _log_values(values: Array, multiplier: float) -> None:
    factor = values.dtype.type(multiplier)
    for first in range(0, len(values), 256):
        run, ordinary, nonzero = values[first : first + 256], True, False
        for entry in range(len(run)):
            ordinary &= (run[entry] > -1) & (run[entry] < np.inf)
            nonzero |= run[entry] != 0
        if not ordinary:
            for entry in range(len(run)):
                run[entry] = np.log1p(np.float64(run[entry])) * multiplier
        elif nonzero:
            for entry in range(len(run)):
                run[entry] = log1p(run[entry]) * factor


@kernel
def _mark_large(rows: RowArrays, limits: Array, marks: Array) -> None:
    for row in range(len(rows.starts)):
        limit = limits[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            if rows.values[entry] > limit:
                marks[rows.genes[entry]] = 1
