"""Totals, detections and top counts of cells and genes, in Numba.

A row stays in the cache for all the loops that it needs.
"""

from dataclasses import dataclass, field

import numpy as np

from gpunorm.device import Array, slices_of, sum_over
from gpunorm.device.jit import inlined, inner_kernel, kernel, reordering_kernel
from gpunorm.matrix._cpu import _index_flags
from gpunorm.matrix.rows import RowArrays, Rows

ENTRIES_PER_TASK = 1 << 22
#: Rows of counts up to LARGEST are held in 16 bits, and padded with zeros to a multiple of PADDING
#: so that no loop has a slow remainder.
LARGEST, PADDING = 2**15 - 1, 128


@dataclass(frozen=True)
class Request:
    """What is to be added up. Whatever is left out saves time."""

    cell_totals: bool = False
    cell_detections: bool = False
    gene_totals: bool = False
    gene_detections: bool = False
    #: Whether any value but zero counts as detected, or only one above zero.
    any_sign: bool = False
    #: For each of these, a cell's sum of so many largest values. They descend, within 1 to n_genes.
    ranks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    #: A mask of sets x genes. Each cell gets its total over each set.
    sets: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), bool))

    @classmethod
    def everything(cls, ranks: np.ndarray, sets: np.ndarray) -> "Request":
        return cls(True, True, True, True, any_sign=True, ranks=ranks, sets=sets)

    @property
    def cells(self) -> bool:
        """Whether cells are tallied at all, which sets and ranks need."""
        return self.cell_totals or self.cell_detections

    @property
    def needs_genes(self) -> bool:
        """Whether the entries' genes matter. For a cell's total they do not, even if repeated."""
        return bool(self.cell_detections or self.gene_columns or self.cell_columns > 2)

    @property
    def cell_columns(self) -> int:
        """A cell's number of results: its total, its detections, the sets, and then the ranks."""
        return (2 + len(self.sets) + len(self.ranks)) * self.cells

    @property
    def gene_columns(self) -> int:
        """A gene's number of results, of which the total comes first."""
        return self.gene_totals + self.gene_detections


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
    """Adds up to four dense rows at once, since the totals take more of the cache than a row."""
    values, starts = rows.values, rows.starts[first : first + 4]
    if len(starts) < 4:
        for start in starts:
            for gene in range(np.uint64(len(totals))):
                totals[gene] += values[start + gene]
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


@inner_kernel
def sum_largest(
    values: Array, n_positive: int, n_absent: int, ranks: Array, scratch: Array, out: Array
) -> None:
    """The sums of a row's largest values, for descending ranks and no NaN, by a quickselect.

    Each step counts the values above and at a pivot, which vectorizes, and copies only the side
    that is needed. Ties end the search, so counts take one or two steps. Each of the three rows of
    `scratch` outsizes the values.
    """
    # The largest values are those listed, and after them copies of the least one.
    listed, least, spare = values[:], 0.0, 0
    for index in range(len(ranks)):
        # The zeros that are not stored rank between the positive entries and the others.
        rank = max(min(ranks[index], n_positive), ranks[index] - n_absent)
        if rank == 0:
            out[index] = 0.0
            continue
        if rank < len(listed):
            n_listed, least = _select(listed, rank, scratch[spare], scratch[2])
            listed, spare = scratch[spare, :n_listed], 1 - spare
        out[index] = _total(listed) + ((rank - len(listed)) * least if rank > len(listed) else 0.0)


@inner_kernel
def _select(values: Array, rank: int, top: Array, scratch: Array) -> tuple[int, float]:
    """Lists in `top` what is above the rank-th largest value. Returns how many, and that value."""
    open_values, n_top, state = values[:], 0, np.uint32(len(values))
    while True:
        # Scattered places, so that no ordinary order of the values makes this quadratic.
        state = np.uint32(state * np.uint32(1664525) + np.uint32(1013904223))
        n_open = len(open_values)
        place = (np.int64(state) * n_open) >> 32
        a, b, c = open_values[place], open_values[place // 2], open_values[(place + n_open) // 2]
        pivot = max(min(a, b), min(max(a, b), c))
        n_above, n_tied = _compared(open_values, pivot)
        if n_top + n_above >= rank:
            open_values = scratch[: _copy_beyond(open_values, pivot, True, scratch)]
            continue
        n_top += _copy_beyond(open_values, pivot, True, top[n_top:])
        if n_top + n_tied >= rank:
            return n_top, np.float64(pivot)
        top[n_top : n_top + n_tied] = pivot
        n_top += n_tied
        open_values = scratch[: _copy_beyond(open_values, pivot, False, scratch)]


@inner_kernel
def _compared(values: Array, pivot: float) -> tuple[np.int32, np.int32]:
    n_above, n_tied = np.int32(0), np.int32(0)
    for entry in range(len(values)):
        n_above = np.int32(n_above + (values[entry] > pivot))
        n_tied = np.int32(n_tied + (values[entry] == pivot))
    return n_above, n_tied


@inner_kernel
def _copy_beyond(values: Array, pivot: float, above: bool, out: Array) -> np.int64:
    filled = np.uint64(0)
    for entry in range(len(values)):
        out[filled] = value = values[entry]
        filled += np.uint64(value > pivot if above else value < pivot)
    return np.int64(filled)


@reordering_kernel
def _total(values: Array) -> float:
    total = 0.0
    for entry in range(len(values)):
        total += np.float64(values[entry])
    return total


@inner_kernel
def sum_largest_counts(values: Array, ranks: Array, scratch: Array, out: Array) -> bool:
    """As `sum_largest`, if all values are small whole numbers. Returns whether they are.

    In 16 bits, counting those above a level is so quick that bisection beats any rearranging.
    """
    if len(values) >= 2**16 or not _narrowed(values, scratch):
        return False
    counts = scratch[: -(-len(values) // PADDING) * PADDING]
    counts[len(values) :] = 0
    # The least level that no more than `rank` counts exceed. It rises as the rank falls.
    low = 0
    for index in range(len(ranks)):
        rank, high, step = ranks[index], low, 1
        while _n_above(counts, high) > rank:
            low, high, step = high + 1, min(high + step, LARGEST), 2 * step
        while low < high:
            middle = (low + high) // 2
            if _n_above(counts, middle) > rank:
                low = middle + 1
            else:
                high = middle
        out[index] = _excess(counts, low) + rank * low
    return True


@inner_kernel
def _narrowed(values: Array, counts: Array) -> bool:
    n_unlike, zero, top = np.int32(0), np.float32(0), np.float32(LARGEST)
    for entry in range(len(values)):
        value = np.float32(values[entry])
        bounded = value if value > zero else zero
        count = np.int32(bounded if bounded < top else top)
        counts[entry] = count
        n_unlike = np.int32(n_unlike + (np.float32(count) != values[entry]))
    return bool(n_unlike == 0)


@inner_kernel
def _n_above(counts: Array, level: int) -> np.int64:
    n_above, narrow = np.uint16(0), np.int16(level)
    for entry in range(len(counts)):
        n_above = np.uint16(n_above + np.uint16(counts[entry] > narrow))
    return np.int64(n_above)


@inner_kernel
def _excess(counts: Array, level: int) -> np.int64:
    total, narrow = np.int32(0), np.int16(level)
    for entry in range(len(counts)):
        total = np.int32(total + np.int16(max(counts[entry], narrow) - narrow))
    return np.int64(total)
