"""Launches kernels/pooling.cu."""

from types import SimpleNamespace

import numpy as np

from gpunorm.base.slices import offsets_of, slices_of, slices_within
from gpunorm.device import Array, Device
from gpunorm.device.cuda import MOST_GRID_ROWS
from gpunorm.factors.pooling._cpu import Weights
from gpunorm.factors.pooling.arcs import N_CELLS, N_STARTS, WIDTH
from gpunorm.matrix import Rows

FILE = "pooling.cu"
THREADS = 128
# Longer runs save first guesses; shorter ones keep the prefix sums in use within the L2 cache.
POOLS_PER_BLOCK = 16
GENES_PER_WARP = 1024
# 44 KiB of the 48 KiB of shared memory that every GPU grants; further genes are read again.
MOST_CACHED_GENES = 11 * 1024


def pool_medians(
    rows: Rows,
    cell_weights: Array,
    gene_weights: Array,
    columns: Array,
    arcs: np.ndarray,
    pool_sizes: np.ndarray,
) -> Array:
    device = rows.device
    medians = device.xp.zeros((len(pool_sizes), len(rows)))
    sizes = device.asarray(pool_sizes)
    prefix_lengths = (arcs[:, N_CELLS] + 1) * arcs[:, WIDTH]
    budget = device.tile_bytes() // 8
    for block in slices_within(np.maximum(prefix_lengths, budget // MOST_GRID_ROWS + 1), budget):
        longest, n_arcs = arcs[block].max(axis=0), block.stop - block.start
        offsets = offsets_of(prefix_lengths[block])
        layout = SimpleNamespace(arcs=device.asarray(arcs[block]), offsets=device.asarray(offsets))
        prefix = device.xp.zeros(int(offsets[-1]))
        device.launch(
            FILE,
            "scatter_ratios",
            *(rows, Weights(cell_weights, gene_weights, columns), layout, prefix),
            blocks=(longest[N_CELLS], n_arcs),
            threads=min(32 * -(-rows.n_genes // 256), THREADS),
        )
        grid = -(-longest[WIDTH] // THREADS), n_arcs
        device.launch(FILE, "accumulate_ratios", layout, prefix, blocks=grid, threads=THREADS)
        threads = 32 * min(-(-longest[WIDTH] // GENES_PER_WARP), 8)
        quads = threads * -(-min(longest[WIDTH], MOST_CACHED_GENES) // (4 * threads))
        device.launch(
            FILE,
            "pool_medians",
            *(prefix, layout, sizes, len(sizes), POOLS_PER_BLOCK, quads, len(rows), medians),
            blocks=(len(sizes) * -(-longest[N_STARTS] // POOLS_PER_BLOCK), n_arcs),
            threads=threads,
            shared_bytes=16 * quads,
        )
        del prefix  # so that the next block can take its memory
    return medians


def pool_excess(device: Device, medians: Array, arcs: np.ndarray, pool_sizes: np.ndarray) -> Array:
    n_sizes, n_rows = medians.shape
    excess, sizes = device.xp.zeros(n_rows), device.asarray(pool_sizes)
    for block in slices_of(len(arcs), MOST_GRID_ROWS):
        device.launch(
            FILE,
            "pool_excess",
            *(medians, device.asarray(arcs[block]), sizes, n_sizes, n_rows, excess),
            blocks=(-(-arcs[block, N_STARTS].max() // THREADS), block.stop - block.start),
            threads=THREADS,
        )
    return excess
