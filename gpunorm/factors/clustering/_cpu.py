"""The clusterings' kernels in Numba: products with sparse log counts, and ranks within rows."""

from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpunorm.device import Array, Device, inner_kernel, kernel, slices_of, sum_over
from gpunorm.device.simd import ENTRIES_PER_LINE, Emitter, aligned, log1p, prefetch, written_by
from gpunorm.matrix._cpu import ROWS_PER_TASK, for_rows, gather_chosen
from gpunorm.matrix.rows import RowArrays, Rows

#: A basis is padded to this many columns, which fill whole vectors. It must have fewer.
LANES = 24
PIECE, N_CHAINS = 8, 2
# Far more than float32 can move a cell's scores.
MOST_ROUNDING = 1e-3
# In ranking, whole numbers below this are tallied, and only the few others are sorted.
N_TALLIED = 128


def scores(features: Rows, basis: Array) -> Array:
    result = np.empty((len(features), LANES))
    for_rows(_scores, features, (result,), _padded(basis))
    return result[:, : basis.shape[1]]


def moments(features: Rows, basis: Array) -> Array:
    """features' @ features @ basis, and the sums of the features as one more column."""
    table = _padded(basis)

    def of_part(part: slice) -> Array:
        sums = _padded(basis[:, :0])
        _moments(features[part].numba_arrays, table, basis.shape[1], sums)
        return sums[:, : basis.shape[1] + 1]

    return sum_over(features.device, of_part, slices_of(len(features), ROWS_PER_TASK))


def closest(
    rows: Rows, multipliers: Array, columns: Array, basis: Array, directions: Array, offsets: Array
) -> Array:
    """For each cell, the place of the largest of `X @ basis @ directions + offsets`, where X is
    log(1 + count * multiplier) of the genes that have a column.

    float32 decides all but the close calls.
    """
    columns = columns.astype(np.int16)

    def decide(rows: Rows, multipliers: Array, dtype: Any) -> tuple[Array, Array]:
        points, table = np.empty((len(rows), LANES), dtype), _padded(basis, dtype)
        for_rows(_log_scores, rows, (multipliers.astype(dtype), points), columns, table)
        return _largest(points[:, : len(directions)].astype(np.float64) @ directions, offsets)

    places, leads = decide(rows, multipliers, np.float32)
    close = np.flatnonzero(leads <= 2 * MOST_ROUNDING * np.linalg.norm(directions, axis=0).max())
    places[close] = decide(rows[close], multipliers[close], np.float64)[0]
    return places


def best_columns(device: Device, closeness: Array, offsets: Array) -> Array:
    """For each row, the place of the largest of `closeness + offsets`."""
    return _largest(closeness, offsets)[0]


def sums_by_label(device: Device, points: Array, labels: Array, n_labels: int) -> Array:
    entries = np.ones(len(labels)), labels, np.arange(len(labels) + 1)
    return scipy.sparse.csc_array(entries, shape=(n_labels, len(labels))) @ points


def _padded(basis: Array, dtype: Any = np.float64) -> Array:
    table = aligned(len(basis) * LANES, dtype).reshape(-1, LANES)
    table[:, : basis.shape[1]], table[:, basis.shape[1] :] = basis, 0
    return table


@kernel
def _largest(closeness: Array, offsets: Array) -> tuple[Array, Array]:
    """Each row's first largest entry, and its lead over the next."""
    places, leads = np.empty(len(closeness), np.int64), np.empty(len(closeness))
    for row in range(len(closeness)):
        best, first, second = 0, -np.inf, -np.inf
        for place in range(len(offsets)):
            value = closeness[row, place] + offsets[place]
            best = place if value > first else best
            first, second = max(first, value), max(second, min(first, value))
        places[row], leads[row] = best, first - second
    return places, leads


@inner_kernel
def _scores(features: RowArrays, out: Array, table: Array) -> None:
    for row in range(len(features.starts)):
        entries = slice(features.starts[row], features.ends[row])
        values = features.values[entries]
        _combine(table, features.genes[entries], values, len(values), out, row)


@kernel
def _moments(features: RowArrays, table: Array, width: int, sums: Array) -> None:
    score = np.empty(LANES)
    for row in range(len(features.starts)):
        entries = slice(features.starts[row], features.ends[row])
        genes, values = features.genes[entries], features.values[entries]
        _combine(table, genes, values, len(values), score, 0)
        score[width] = 1
        for index in range(len(values)):
            _add_multiple(sums, genes[index], values[index], score)


@kernel
def _log_scores(
    rows: RowArrays, multipliers: Array, out: Array, columns: Array, table: Array
) -> None:
    logs, places = np.empty(len(table) + 1, table.dtype), np.empty(len(table) + 1, np.uint32)
    for row in range(len(rows.starts)):
        n_found, multiplier = gather_chosen(rows, row, columns, logs, places), multipliers[row]
        # The next row arrives while the logarithms and products are computed.
        following = min(row + 1, len(rows.starts) - 1)
        for entry in range(rows.starts[following], rows.ends[following], ENTRIES_PER_LINE):
            prefetch(rows.genes, entry)
            prefetch(rows.values, entry)
        for index in range(n_found):
            logs[index] = log1p(logs[index] * multiplier)
        _combine(table, places, logs, n_found, out, row)


@intrinsic
def _combine(_: Any, table: Any, places: Any, weights: Any, count: Any, out: Any, row: Any) -> Any:
    """out[row] = the sum of weights[i] * table[places[i]] for i below count, kept in registers."""

    def write(emit: Emitter, builder: Any, *arguments: Any) -> None:
        def add(entry: Any, totals: list[Any]) -> None:
            place = builder.zext(emit.load(1, entry, ir.IntType(32)), ir.IntType(64))
            weight = emit.load(2, entry, piece.element)
            for total, first in zip(totals, _pieces_of(builder, place), strict=True):
                emit.add_product(total, weight, emit.load(0, first, piece))

        # Several chains of sums, so that each addition does not wait for the last.
        piece, count = ir.VectorType(emit.context.get_value_type(table.dtype), PIECE), arguments[3]
        chains = [
            [cgutils.alloca_once_value(builder, piece(None)) for _ in range(LANES // PIECE)]
            for _ in range(N_CHAINS)
        ]
        n_chains = count.type(N_CHAINS)
        n_even = builder.sub(count, builder.srem(count, n_chains))
        with cgutils.for_range_slice(builder, count.type(0), n_even, n_chains) as (entry, _):
            for number, totals in enumerate(chains):
                add(builder.add(entry, count.type(number)), totals)
        with cgutils.for_range(builder, count, start=n_even) as loop:
            add(loop.index, chains[0])
        for first, *totals in zip(_pieces_of(builder, arguments[5]), *chains, strict=True):
            emit.store(reduce(builder.fadd, map(builder.load, totals)), 4, first)

    return types.void(table, places, weights, types.int64, out, types.int64), written_by(write)


@intrinsic
def _add_multiple(_: Any, sums: Any, row: Any, weight: Any, terms: Any) -> Any:
    """sums[row] += weight * terms."""

    def write(emit: Emitter, builder: Any, _: Any, row: Any, weight: Any, __: Any) -> None:
        piece = ir.VectorType(weight.type, PIECE)
        for own, first in zip(*(_pieces_of(builder, r) for r in (row.type(0), row)), strict=True):
            emit.add_product(emit.pointer(0, first, piece), weight, emit.load(3, own, piece))

    return types.void(sums, types.int64, types.float64, terms), written_by(write)


def _pieces_of(builder: Any, row: Any) -> list[Any]:
    """Where the row's vectors start. LLVM would shuffle one vector of a whole row about."""
    first = builder.mul(row, row.type(LANES))
    return [builder.add(first, row.type(lane)) for lane in range(0, LANES, PIECE)]


def rank_rows(device: Device, counts: Array, out: Array) -> None:
    """Writes twice each value's rank within its row, centred, with ties sharing their mean."""
    _rank_rows(counts, out)


@kernel
def _rank_rows(counts: Array, out: Array) -> None:
    width = counts.shape[1]
    tally, ranks, others = np.empty(N_TALLIED, np.int64), np.empty(N_TALLIED), np.empty(width)
    for row in range(len(counts)):
        values, n_others = counts[row], 0
        tally[:] = 0
        for value in values:
            if _is_tallied(value):
                tally[int(value)] += 1
            else:
                others[n_others] = value
                n_others += 1
        ordered, up_to = np.sort(others[:n_others]), np.cumsum(tally)
        for level in range(N_TALLIED):
            n_below = up_to[level] - tally[level] + np.searchsorted(ordered, level)
            ranks[level] = 2 * n_below + tally[level] - width
        for column, value in enumerate(values):
            if _is_tallied(value):
                out[row, column] = ranks[int(value)]
            else:
                first = np.searchsorted(ordered, value)
                stop = np.searchsorted(ordered, value, side="right")
                out[row, column] = 2 * up_to[int(min(value, N_TALLIED - 1))] + first + stop - width


@kernel
def _is_tallied(value: float) -> bool:
    return value < N_TALLIED and value == int(value)
