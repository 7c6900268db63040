"""Sums along the ring and pool medians, in Numba."""

from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.jit import inner_kernel, kernel, reordering_kernel
from gpunorm.factors.pooling._cpu_median import median_scratch, pool_median
from gpunorm.factors.pooling.arcs import FIRST_ROW, GROUP, N_STARTS, RING_LENGTH, WIDTH
from gpunorm.matrix.rows import RowArrays, Rows


class Weights(NamedTuple):
    """A ratio is a count times both weights, and goes to its gene's column."""

    of_cells: Array
    of_genes: Array
    columns: Array


def pool_medians(
    rows: Rows,
    cell_weights: Array,
    gene_weights: Array,
    columns: Array,
    arcs: np.ndarray,
    pool_sizes: np.ndarray,
) -> Array:
    medians = np.zeros((len(pool_sizes), len(rows)))

    def walk(arc: np.ndarray) -> None:
        group_columns = columns[arc[GROUP]]
        kept = group_columns >= 0
        slots = np.where(kept, group_columns, arc[WIDTH]).astype(np.uint32)
        weights = Weights(cell_weights, gene_weights[arc[GROUP]][kept], slots)
        sizes = pool_sizes[pool_sizes <= arc[RING_LENGTH]]
        _walk_arc(rows.numba_arrays, weights, arc, sizes, medians)

    # The longest tasks first, so that the threads finish together.
    rows.device.map(walk, arcs[np.argsort(-arcs[:, N_STARTS] * arcs[:, WIDTH])])
    return medians


def pool_excess(device: Device, medians: Array, arcs: np.ndarray, pool_sizes: np.ndarray) -> Array:
    excess = np.zeros(medians.shape[1])
    device.map(lambda arc: _pool_excess(medians, arc, pool_sizes, excess[arc[FIRST_ROW] :]), arcs)
    return excess


@kernel
def _walk_arc(rows: RowArrays, weights: Weights, arc: Array, sizes: Array, medians: Array) -> None:
    """Adds one cell after another to the prefix sums, and takes the pools that end on it."""
    _, first_row, ring_length, first_place, n_starts, n_cells, width = arc
    cell_weights, gene_weights, columns = weights  # once, not a reference count for each cell
    n_live = sizes[-1] + 1
    prefix = np.empty((n_live, width))
    prefix[0] = 0
    keys, blocks, candidates = median_scratch(width)
    coarse = np.zeros((n_live, len(keys)), np.int32)
    # A gene's ratios add up to the ring's length, and an arc goes round less than twice.
    ticks = 2.0**30 / (ring_length + 1)
    cell = np.zeros(width + 1)  # genes that are not kept land in the last slot
    guesses = sizes.astype(np.float64)

    for end in range(1, n_cells + 1):
        row = first_row + (first_place + end - 1) % ring_length
        weight = cell_weights[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            cell[columns[rows.genes[entry]]] = rows.values[entry] * weight
        after, previous = end % n_live, (end - 1) % n_live
        _add_cell(cell, gene_weights, prefix[previous], prefix[after], coarse[after], ticks)

        for index in range(len(sizes)):
            start = end - sizes[index]
            if 0 <= start < n_starts:
                before = after - sizes[index] + (n_live if after < sizes[index] else 0)
                guesses[index] = pool_median(
                    prefix, coarse, before, after, ticks, guesses[index], keys, blocks, candidates
                )
                medians[index, first_row + first_place + start] = guesses[index]


@inner_kernel
def _add_cell(
    cell: Array, gene_weights: Array, previous: Array, sums: Array, coarse: Array, ticks: float
) -> None:
    for gene in range(len(sums)):
        total = previous[gene] + cell[gene] * gene_weights[gene]
        sums[gene] = total
        coarse[gene] = np.int32(total * ticks)
        cell[gene] = 0


@reordering_kernel
def _pool_excess(medians: Array, arc: Array, sizes: Array, excess: Array) -> None:
    _, first_row, ring_length, first_place, n_starts, _, _ = arc
    for index in range(len(sizes)):
        size = sizes[index]
        if size > ring_length:
            break
        unrolled = np.empty(n_starts + size - 1)
        place = (first_place - size + 1) % ring_length
        for step in range(len(unrolled)):
            unrolled[step] = medians[index, first_row + place] - size
            place = place + 1 if place + 1 < ring_length else 0
        # A running sum would be shorter, but the solver can amplify its rounding a millionfold.
        for start in range(n_starts):
            total = 0.0
            for step in range(np.uint64(start), np.uint64(start + size)):
                total += unrolled[step]
            excess[first_place + start] += total
