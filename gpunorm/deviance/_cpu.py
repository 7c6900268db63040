"""The sums over non-zeros from which each gene's deviance follows, in Numba."""

import numpy as np

from gpunorm.counts import Rows
from gpunorm.counts._cpu import for_segments
from gpunorm.device import Array
from gpunorm.device.elementary import log, log1p
from gpunorm.device.jit import inlined, kernel

# Nearly all molecule counts are below this, and get their term from a table made for the cell.
TABLE_LENGTH = 32


def saturated_sums(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    for_segments(_saturated_sums, rows, totals, offsets, binomial, sums)


@kernel
def _saturated_sums(
    values: Array,
    genes: Array,
    starts: Array,
    ends: Array,
    totals: Array,
    binomial: bool,
    sums: Array,
) -> None:
    small_counts, table = np.arange(TABLE_LENGTH).astype(np.float64), np.empty(TABLE_LENGTH)
    flat = sums.reshape(-1)
    for row in range(len(starts)):
        total = totals[row]
        if total == 0:
            continue
        for small in range(len(table)):
            table[small] = _term(small_counts[small], total, binomial)
        for entry in range(starts[row], ends[row]):
            count, at = np.float64(values[entry]), np.uint64(2) * genes[entry]
            slot = np.uint64(np.int64(values[entry]) & (TABLE_LENGTH - 1))
            term = table[slot] if small_counts[slot] == count else _term(count, total, binomial)
            gene_total, gene_terms = flat[at], flat[at + np.uint64(1)]
            flat[at], flat[at + np.uint64(1)] = gene_total + count, gene_terms + term


@inlined
def _term(count: float, total: float, binomial: bool) -> float:
    share = count / total
    seen = count * log(share) if share > 0 else 0.0
    unseen = (total - count) * log1p(-share) if share < 1 else 0.0
    return seen + unseen if binomial else seen
