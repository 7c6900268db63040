"""The sums over non-zeros from which each gene's deviance follows, in Numba."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.elementary import log, log1p
from gpunorm.device.jit import inlined, inner_kernel, kernel
from gpunorm.matrix._cpu import for_segments
from gpunorm.matrix.rows import RowArrays, Rows

# Nearly all molecule counts are below this, and get their term from a table made for the cell.
TABLE_LENGTH = 32


def saturated_sums(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    for_segments(_saturated_sums, rows, totals, offsets, binomial, sums)


@kernel
def _saturated_sums(rows: RowArrays, totals: Array, binomial: bool, sums: Array) -> None:
    small_counts, table = np.arange(TABLE_LENGTH).astype(np.float64), np.empty(TABLE_LENGTH)
    others, found, terms = (
        np.empty(len(sums) + 1, np.uint64),
        np.empty(len(sums)),
        np.empty(len(sums)),
    )
    flat = sums.reshape(-1)
    for row in range(len(rows.starts)):
        total, n_others = totals[row], np.uint64(0)
        if total == 0:
            continue
        _terms(small_counts, total, binomial, table)
        for entry in range(rows.starts[row], rows.ends[row]):
            count = np.float64(rows.values[entry])
            slot = np.uint64(np.int64(rows.values[entry]) & (TABLE_LENGTH - 1))
            if small_counts[slot] == count:
                _add(flat, rows.genes[entry], count, table[slot])
            else:  # left for later, when their logarithms can vectorize
                others[n_others], found[n_others] = rows.genes[entry], count
                n_others += np.uint64(1)
        _terms(found[:n_others], total, binomial, terms)
        for index in range(n_others):
            _add(flat, others[index], found[index], terms[index])


@inlined
def _add(flat: Array, gene: int, count: float, term: float) -> None:
    at = np.uint64(2) * gene
    flat[at], flat[at + np.uint64(1)] = flat[at] + count, flat[at + np.uint64(1)] + term


@inner_kernel
def _terms(counts: Array, total: float, binomial: bool, terms: Array) -> None:
    for index in range(len(counts)):
        terms[index] = _term(counts[index], total, binomial)


@inlined
def _term(count: float, total: float, binomial: bool) -> float:
    share = count / total
    seen = count * log(share) if share > 0 else 0.0
    unseen = (total - count) * log1p(-share) if share < 1 else 0.0
    return seen + unseen if binomial else seen
