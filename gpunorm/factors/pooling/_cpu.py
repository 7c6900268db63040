"""The groups' profiles, the sums along their rings, and the pools' medians, in Numba."""

from typing import Any, NamedTuple

import numpy as np

from gpunorm.device import Array, Device, slices_within
from gpunorm.device.jit import inlined_kernel, inner_kernel, kernel, reordering_kernel
from gpunorm.device.simd import CACHE_LINE, ENTRIES_PER_LINE, aligned, prefetch
from gpunorm.factors.pooling import _cpu_median as median
from gpunorm.factors.pooling._cpu_median import KEY_BLOCK, LARGEST_KEY, Search, as_pivot
from gpunorm.factors.pooling.design import (
    FIRST_ROW,
    GROUP,
    N_STARTS,
    RING_LENGTH,
    WIDTH,
    Measured,
    Recipe,
)
from gpunorm.matrix.row_ops import joined
from gpunorm.matrix.rows import RowArrays, Rows

ENTRIES_PER_TASK = 1 << 20

# Genes that are not kept are added to this many spare sums, so that they do not wait on one.
N_SPARE = 128
SUMS_PER_LINE = CACHE_LINE // 8


def measure_profiles(
    rows: Rows, cell_weights: Array, offsets: np.ndarray, mean_scales: np.ndarray, recipe: Recipe
) -> Measured:
    """Each group's mean of its weighted counts, times its mean scale; and the genes it keeps."""
    n_entries = np.add.reduceat(rows.ends - rows.starts, offsets[:-1])
    arrays, n_genes = rows.numba_arrays, rows.n_genes

    def empty_rows(groups: slice, dtype: Any) -> RowArrays:
        most = np.minimum(n_entries[groups], n_genes).sum() + 1
        ends = np.zeros(groups.stop - groups.start + 1, np.int64)
        return RowArrays(np.empty(most, dtype), np.empty(most, np.int32), ends[:-1], ends[1:])

    def filled(out: RowArrays) -> Rows:
        values, genes = out.values[: out.ends[-1]], out.genes[: out.ends[-1]]
        return Rows(rows.device, n_genes, values, genes, out.starts, out.ends)

    def measure(groups: slice) -> tuple[Rows, Rows, np.ndarray]:
        profiles, kept = empty_rows(groups, recipe.dtype), empty_rows(groups, np.float64)
        pairs = np.zeros(n_genes * recipe.with_pairs)
        of_groups = offsets[groups.start : groups.stop + 1], mean_scales[groups]
        of_genes = recipe.genes, recipe.min_mean
        _measure(arrays, cell_weights, *of_groups, *of_genes, profiles, kept, pairs)
        return filled(profiles), filled(kept), pairs

    tasks = slices_within(n_entries + n_genes, ENTRIES_PER_TASK)
    profiles, kept, pairs = zip(*rows.device.map(measure, tasks), strict=True)
    total = np.sum(pairs, axis=0) if recipe.with_pairs else None
    n_kept = sum(len(part.values) for part in kept)
    return Measured(profiles, joined(rows.device, kept, n_kept), total)


@kernel
def _measure(
    rows: RowArrays,
    cell_weights: Array,
    offsets: Array,
    mean_scales: Array,
    allowed: Array,
    min_mean: float,
    profiles: RowArrays,
    kept: RowArrays,
    pairs: Array,
) -> None:
    sums, seen = np.zeros(len(allowed)), np.empty(len(allowed) + 1, np.uint32)
    n_stored = n_kept = np.uint64(0)
    for group, mean_scale in enumerate(mean_scales):
        first, end = offsets[group], offsets[group + 1]
        for row in range(first, end):
            _add_row(rows, row, cell_weights[row], sums, pairs)
        n_seen = np.uint64(0)
        for gene in range(len(sums)):
            sums[gene] = sums[gene] / (end - first) * mean_scale if allowed[gene] else 0.0
        for gene in range(len(sums)):  # a branch here would be a coin toss
            seen[n_seen] = gene
            n_seen += np.uint64(sums[gene] != 0)
        for index in range(n_seen):
            gene = seen[index]
            profiles.values[n_stored + index] = kept.values[n_kept] = mean = sums[gene]
            profiles.genes[n_stored + index] = kept.genes[n_kept] = gene
            n_kept += np.uint64(mean >= min_mean)
        n_stored += n_seen
        profiles.ends[group], kept.ends[group], sums[:] = n_stored, n_kept, 0


@inlined_kernel
def _add_row(rows: RowArrays, row: int, weight: float, sums: Array, pairs: Array) -> None:
    """Adds a cell to the sums, and meanwhile fetches the next, which lies anywhere in memory."""
    line, end = np.uint64(ENTRIES_PER_LINE), rows.ends[row]
    entry, ahead = rows.starts[row], rows.starts[min(row + 1, len(rows.starts) - 1)]
    while entry + line <= end:
        prefetch(rows.values, ahead)
        prefetch(rows.genes, ahead)
        for step in range(line):
            _add_entry(rows, entry + step, weight, sums, pairs)
        entry, ahead = entry + line, ahead + line
    for rest in range(entry, end):
        _add_entry(rows, rest, weight, sums, pairs)


@inlined_kernel
def _add_entry(rows: RowArrays, entry: int, weight: float, sums: Array, pairs: Array) -> None:
    gene, count = rows.genes[entry], np.float64(rows.values[entry])
    sums[gene] += count * weight
    if len(pairs):
        pairs[gene] += count * (count - 1)


def pool_excess(device: Device, medians: Array, arcs: np.ndarray, pool_sizes: np.ndarray) -> Array:
    """For each cell, the sum of (median - size) over the pools that hold it."""
    excess = np.zeros(medians.shape[1])
    device.map(lambda arc: _pool_excess(medians, arc, pool_sizes, excess[arc[FIRST_ROW] :]), arcs)
    return excess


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


def pool_medians(
    rows: Rows, cell_weights: Array, kept: Rows, arcs: np.ndarray, pool_sizes: np.ndarray
) -> Array:
    """Each pool's median ratio, as pool sizes x the cells at which the pools start.

    A ratio is a count times its cell's weight, over the group's `kept` mean of those products.
    """
    arrays, medians = rows.numba_arrays, np.zeros((len(pool_sizes), len(rows)))

    def walk(arc: np.ndarray) -> None:
        entries = slice(kept.starts[arc[GROUP]], kept.ends[arc[GROUP]])
        profile = kept.genes[entries], kept.values[entries], rows.n_genes
        sizes = pool_sizes[pool_sizes <= arc[RING_LENGTH]]
        _walk_arc(arrays, cell_weights, *profile, arc, sizes, medians)

    # The longest tasks first, so that the threads finish together.
    rows.device.map(walk, arcs[np.argsort(-arcs[:, N_STARTS] * arcs[:, WIDTH])])
    return medians


class _Rings(NamedTuple):
    """The last few rows of each table. The row for `end` cells is `end` modulo their number."""

    prefix: Array
    coarse: Array
    #: For each distinct gap between sizes, the rows from `offsets[i]` up to `offsets[i + 1]`.
    steps: Array
    gaps: Array
    offsets: Array
    #: For each size, its gap's number; and for each gap, its newest row.
    which: Array
    newest: Array


@kernel
def _walk_arc(
    rows: RowArrays,
    cell_weights: Array,
    genes: Array,
    means: Array,
    n_genes: int,
    arc: Array,
    sizes: Array,
    medians: Array,
) -> None:
    """Walks along an arc, adding one cell after another, and takes the pools that end on each.

    The ratios are differences of float64 prefix sums, which are too large for the cache and seldom
    read. Their keys come from integer copies. A pool's keys are those of the next smaller pool plus
    the `steps` of the cells that it has more, and evenly spaced sizes share one table of steps.
    """
    ring_length, width = arc[2], arc[6]
    padded = -(-width // KEY_BLOCK) * KEY_BLOCK
    slots, weights = np.empty(n_genes, np.uint32), np.empty(width)
    for gene in range(n_genes):
        slots[gene] = width + (gene & (N_SPARE - 1))
    for column in range(width):
        slots[genes[column]], weights[column] = column, 1 / means[column]
    # Keys reach twice the largest size. A gene's ratios add up to the ring's length, and an arc
    # goes round less than twice.
    ticks = min(LARGEST_KEY / (2 * sizes[-1]), 2.0**29 / ring_length)
    sums, to_ticks = aligned(width + N_SPARE, np.float64), aligned(width, np.float64)
    sums[:] = 0
    for gene in range(width):
        to_ticks[gene] = weights[gene] * ticks
    rings, search = _rings(sizes, padded), median.new_search(sizes, width, padded, ticks)
    of_genes = slots, weights, to_ticks, sums
    _walk(rows, cell_weights, of_genes, arc, sizes, ticks, rings, search, medians)


@kernel
def _rings(sizes: Array, padded: int) -> _Rings:
    gaps, which = np.empty(len(sizes), np.int64), np.empty(len(sizes), np.int64)
    lengths, n_gaps, widest = np.empty(len(sizes), np.int64), 0, 0
    for index, size in enumerate(sizes):
        smaller, number = sizes[index - 1] if index else 0, 0
        while number < n_gaps and gaps[number] != size - smaller:
            number += 1
        gaps[number], lengths[number], which[index] = size - smaller, smaller + 1, number
        n_gaps, widest = max(n_gaps, number + 1), max(widest, size - smaller)
    offsets = np.zeros(n_gaps + 1, np.int64)
    for number in range(n_gaps):
        offsets[number + 1] = offsets[number] + lengths[number]
    prefix = aligned((sizes[-1] + 1) * padded, np.float64).reshape(-1, padded)
    coarse = aligned((widest + 1) * padded, np.int32).reshape(-1, padded)
    prefix[0] = coarse[0] = 0
    coarse[:, -KEY_BLOCK:] = 0
    steps = aligned(offsets[-1] * padded, np.int16)
    return _Rings(prefix, coarse, steps, gaps[:n_gaps], offsets, which, np.empty(n_gaps, np.int64))


@inner_kernel
def _walk(
    rows: RowArrays,
    cell_weights: Array,
    of_genes: tuple[Array, Array, Array, Array],
    arc: Array,
    sizes: Array,
    ticks: float,
    rings: _Rings,
    search: Search,
    medians: Array,
) -> None:
    first_row, ring_length, first_place, n_starts, n_cells = arc[1], arc[2], arc[3], arc[4], arc[5]
    slots, weights, to_ticks, sums = of_genes
    prefix, keys, padded = rings.prefix, search.keys, len(search.keys)
    sum_lines = -(-padded // (SUMS_PER_LINE * len(sizes)))
    for end in range(1, n_cells + 1):
        row = first_row + (first_place + end - 1) % ring_length
        weight = cell_weights[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            sums[slots[rows.genes[entry]]] += rows.values[entry] * weight
        _record(sums, to_ticks, end, rings)

        # The next cell and the place for its sums are fetched bit by bit, between other work.
        row = first_row + (first_place + end) % ring_length
        ahead, stop = np.int64(rows.starts[row]), np.int64(rows.ends[row])
        n_lines = (stop - ahead) // (ENTRIES_PER_LINE * len(sizes)) + 1

        next_sums, fetched = prefix[(end + 1) % len(prefix)], 0
        keys[:] = 0
        keys[len(weights) :] = LARGEST_KEY  # the padding counts as larger than every gene
        after, smaller, column = end % len(prefix), 0, first_row + first_place + end
        for index in range(len(sizes)):
            for _ in range(n_lines):
                prefetch(rows.values, ahead)
                prefetch(rows.genes, ahead)
                ahead += ENTRIES_PER_LINE
            size, gap = sizes[index], rings.which[index]
            if size > end:
                continue
            step = rings.newest[gap] - smaller
            if step < rings.offsets[gap]:
                step += rings.offsets[gap + 1] - rings.offsets[gap]
            smaller, pivot = size, as_pivot(search.guesses[index])
            count = median.add_steps(keys, padded, rings.steps, step * padded, pivot)
            for _ in range(sum_lines):
                prefetch(next_sums, fetched)
                fetched += SUMS_PER_LINE
            if end - size >= n_starts:
                continue
            before = prefix[after - size]
            if not median.narrow(search, index, before, len(weights), pivot, count):
                guess = as_pivot(search.guesses[index]), search.spacings[index]
                pool = before, prefix[after], weights
                found = median.searched_median(keys, *guess, *pool, search.queue, search.values)
                medians[index, column - size], search.guesses[index] = found, found * ticks
        median.decide(search, prefix, after, weights, sizes, medians, column)


@inlined_kernel
def _record(sums: Array, to_ticks: Array, end: int, rings: _Rings) -> None:
    coarse, padded = rings.coarse, rings.coarse.shape[1]
    after = end % len(coarse)
    exact, rounded = rings.prefix[end % len(rings.prefix)], coarse[after]
    for gene in range(len(to_ticks)):
        exact[gene], rounded[gene] = sums[gene], np.int32(sums[gene] * to_ticks[gene])
    for number in range(len(rings.gaps)):
        gap, low, high = rings.gaps[number], rings.offsets[number], rings.offsets[number + 1]
        if gap <= end:
            before = (end - gap) % len(coarse) * padded
            rings.newest[number] = step = low + end % (high - low)
            for first in range(0, padded, KEY_BLOCK):
                target = step * padded + first
                median.pack_steps(
                    coarse, before + first, after * padded + first, rings.steps, target
                )
