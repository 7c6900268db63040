"""Launches kernels/pooling.cu."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from gpunorm.device import Array, Device, offsets_of, slices_of, slices_within
from gpunorm.device.cuda import MOST_GRID_ROWS
from gpunorm.factors.pooling.design import N_CELLS, N_STARTS, RING_LENGTH, WIDTH, Measured, Recipe
from gpunorm.matrix import Rows, weighted_gene_sums
from gpunorm.matrix._cuda import for_rows
from gpunorm.matrix.rows import rows_from_dense

FILE = "pooling.cu"
THREADS = 128
# Longer runs save first guesses; shorter ones keep the prefix sums in use within the L2 cache.
POOLS_PER_BLOCK = 16
GENES_PER_WARP = 1024
# 44 KiB of the 48 KiB of shared memory that every GPU grants; further genes are read again.
MOST_CACHED_GENES = 11 * 1024


def measure_profiles(
    rows: Rows, cell_weights: Array, offsets: np.ndarray, mean_scales: np.ndarray, recipe: Recipe
) -> Measured:
    device = rows.device
    means = weighted_gene_sums(rows, cell_weights, offsets)
    means *= recipe.genes
    means /= device.asarray(np.diff(offsets))[:, None]
    means *= device.asarray(mean_scales)[:, None]
    profiles = rows_from_dense(device, means)[0]
    profiles = replace(profiles, values=profiles.values.astype(recipe.dtype, copy=False))
    means *= means >= recipe.min_mean
    return Measured([profiles], rows_from_dense(device, means)[0], None)


def pool_medians(
    rows: Rows, cell_weights: Array, kept: Rows, arcs: np.ndarray, pool_sizes: np.ndarray
) -> Array:
    device, xp, launch = rows.device, rows.device.xp, partial(rows.device.launch, FILE)
    medians, sizes = xp.zeros((len(pool_sizes), len(rows))), device.asarray(pool_sizes)
    columns = xp.full((len(kept), rows.n_genes), -1, np.int32)
    for_rows(FILE, "number_genes", kept, columns)
    weights = SimpleNamespace(
        of_cells=cell_weights, of_genes=1 / kept.values, firsts=kept.starts, columns=columns
    )
    # A gene's ratios add up to the ring's length, and an arc goes round less than twice.
    ticks = 2.0 ** (61 - np.frexp(arcs[:, RING_LENGTH])[1])
    # A quad is four genes, each of whose sums takes two words.
    prefix_lengths = (arcs[:, N_CELLS] + 1) * 8 * -(-arcs[:, WIDTH] // 4)
    budget = device.tile_bytes() // 4
    for block in slices_within(np.maximum(prefix_lengths, budget // MOST_GRID_ROWS + 1), budget):
        longest, n_arcs = arcs[block].max(axis=0), block.stop - block.start
        offsets = offsets_of(prefix_lengths[block])
        table, starts, units = map(device.asarray, (arcs[block], offsets, ticks[block]))
        layout = SimpleNamespace(arcs=table, offsets=starts, ticks=units)
        prefix = xp.zeros(int(offsets[-1]), np.int32)
        grid, threads = (longest[N_CELLS], n_arcs), min(32 * -(-rows.n_genes // 256), THREADS)
        launch("scatter_ratios", rows, weights, layout, prefix, blocks=grid, threads=threads)
        grid = -(-longest[WIDTH] // THREADS), n_arcs
        launch("accumulate_ratios", layout, prefix, blocks=grid, threads=THREADS)
        threads = 32 * min(-(-longest[WIDTH] // GENES_PER_WARP), 8)
        quads = -(-min(longest[WIDTH], MOST_CACHED_GENES) // 4)
        grid = len(sizes) * -(-longest[N_STARTS] // POOLS_PER_BLOCK), n_arcs
        arguments = prefix, layout, sizes, len(sizes), POOLS_PER_BLOCK, quads, len(rows), medians
        launch("pool_medians", *arguments, blocks=grid, threads=threads, shared_bytes=16 * quads)
        del prefix, arguments  # so that the next block can take the memory
    return medians


def pool_excess(device: Device, medians: Array, arcs: np.ndarray, pool_sizes: np.ndarray) -> Array:
    n_sizes, n_rows = medians.shape
    excess, sizes = device.xp.zeros(n_rows), device.asarray(pool_sizes)
    for block in slices_of(len(arcs), MOST_GRID_ROWS):
        grid = -(-arcs[block, N_STARTS].max() // THREADS), block.stop - block.start
        arguments = medians, device.asarray(arcs[block]), sizes, n_sizes, n_rows, excess
        device.launch(FILE, "pool_excess", *arguments, blocks=grid, threads=THREADS)
    return excess
