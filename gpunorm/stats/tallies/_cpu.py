"""The tallies of a chunk, in Numba. A row stays in the cache for all the loops that it needs."""

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.device.jit import inlined, inner_kernel, kernel, reordering_kernel
from gpunorm.device.summing import sum_over
from gpunorm.matrix._cpu import _index_flags
from gpunorm.matrix.rows import RowArrays, Rows
from gpunorm.stats.tallies._cpu_top import sum_largest
from gpunorm.stats.tallies._cpu_top_counts import PADDING, sum_largest_counts
from gpunorm.stats.tallies.request import Request

ENTRIES_PER_TASK = 1 << 22


def tally_rows(rows: Rows, request: Request, check: bool) -> tuple[Array, Array, int]:
    cells, flags = np.zeros((len(rows), request.cell_columns)), np.zeros(len(rows), np.int32)
    sets, ranks = request.sets.astype(np.int32), request.ranks.astype(np.int64)

    def of_part(part: slice) -> Array:
        totals = np.zeros(rows.n_genes * request.gene_totals)
        detections = np.zeros(rows.n_genes * request.gene_detections, np.int32)
        options = rows.n_genes, request.any_sign, sets, ranks
        _tally(rows[part].numba_arrays, *options, cells[part], totals, detections, flags[part])
        return np.concatenate([totals, detections]).reshape(-1, rows.n_genes)

    parts = slices_of(len(rows), ENTRIES_PER_TASK * len(rows) // max(len(rows.values), 1))
    return cells, sum_over(rows.device, of_part, parts), int(np.bitwise_or.reduce(flags))


@kernel
def _tally(
    rows: RowArrays,
    n_genes: int,
    any_sign: bool,
    sets: Array,
    ranks: Array,
    cells: Array,
    totals: Array,
    detections: Array,
    flags: Array,
) -> None:
    last_seen_in = np.full(n_genes, -1, np.int32)
    scratch = np.empty((3, n_genes + 1 if len(ranks) else 0), rows.values.dtype)
    counts = np.empty(n_genes + PADDING, np.int16)
    is_whole = len(rows.genes) == 0
    for row in range(len(rows.starts)):
        entries = slice(rows.starts[row], rows.ends[row])
        values, genes = rows.values[entries], rows.genes[entries]
        flags[row] = _index_flags(genes, row, last_seen_in)
        if flags[row]:
            continue
        if is_whole:
            if row % 4 == 0 and len(values):
                _add_whole_rows(rows, row, totals)
            for gene in range(min(len(values), len(detections))):
                detections[gene] += _is_detected(values[gene], any_sign)
        else:
            _add_row(values, genes, any_sign, totals, detections)
        if cells.shape[1] == 0:
            continue
        total, n_positive, n_nonzero = _row_tallies(values)
        cells[row, 0], cells[row, 1] = total, n_nonzero if any_sign else n_positive
        for index in range(len(sets)):
            cells[row, 2 + index] = _set_total(values, genes, sets[index])
        tops = cells[row, 2 + len(sets) :]
        if np.isnan(total):
            tops[:] = total
        elif len(ranks) and not sum_largest_counts(values, ranks, counts, tops):
            sum_largest(values, n_positive, n_genes - len(values), ranks, scratch, tops)


@inlined
def _is_detected(value: float, any_sign: bool) -> bool:
    return value != 0 if any_sign else value > 0


@inner_kernel
def _add_whole_rows(rows: RowArrays, first: int, totals: Array) -> None:
    """Up to four at a time, since the totals take more room in the cache than a row."""
    values, starts = rows.values, rows.starts[first : first + 4]
    if len(starts) < 4:
        for start in starts:
            row = values[start:]
            for gene in range(len(totals)):
                totals[gene] += row[gene]
        return
    a, b, c, d = values[starts[0] :], values[starts[1] :], values[starts[2] :], values[starts[3] :]
    for gene in range(len(totals)):
        totals[gene] += (np.float64(a[gene]) + b[gene]) + (np.float64(c[gene]) + d[gene])


@inner_kernel
def _add_row(values: Array, genes: Array, any_sign: bool, totals: Array, detections: Array) -> None:
    if len(totals) and len(detections):
        for entry in range(len(genes)):
            gene, value = genes[entry], values[entry]
            totals[gene] += value
            detections[gene] += _is_detected(value, any_sign)
    elif len(totals):
        for entry in range(len(genes)):
            totals[genes[entry]] += values[entry]
    elif len(detections):
        for entry in range(len(genes)):
            detections[genes[entry]] += _is_detected(values[entry], any_sign)


@reordering_kernel
def _row_tallies(values: Array) -> tuple[float, np.int32, np.int32]:
    total, n_positive, n_nonzero = 0.0, np.int32(0), np.int32(0)
    for entry in range(len(values)):
        total += np.float64(values[entry])
        n_positive = np.int32(n_positive + (values[entry] > 0))
        n_nonzero = np.int32(n_nonzero + (values[entry] != 0))
    return total, n_positive, n_nonzero


@reordering_kernel
def _set_total(values: Array, genes: Array, members: Array) -> float:
    total = 0.0
    if len(genes) == 0:
        for gene in range(len(values)):
            value = np.float64(values[gene])
            total += value if members[gene] else 0.0
    for entry in range(len(genes)):
        value = np.float64(values[entry])
        total += value if members[genes[entry]] else 0.0
    return total
