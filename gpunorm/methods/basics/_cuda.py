"""Launches kernels/basics.cu."""

from types import SimpleNamespace

from gpunorm.device import Array, Device
from gpunorm.matrix._cuda import WARPS_PER_BLOCK

FILE = "basics.cu"
THREADS = 32 * WARPS_PER_BLOCK
# Enough to fill the largest GPUs.
BLOCKS_WANTED = 2048
FEWEST_GENES_PER_SEGMENT = 16


def gene_log_sums(device: Device, counts: Array, cell_scales: Array, gene_scales: Array) -> Array:
    sums = device.xp.empty((2, len(counts)))
    genes, blocks = _genes(counts, gene_scales), -(-len(counts) // WARPS_PER_BLOCK)
    device.launch(FILE, "gene_log_sums", genes, cell_scales, sums, blocks=blocks, threads=THREADS)
    return sums


def cell_log_changes(
    device: Device, counts: Array, before: Array, after: Array, gene_scales: Array, shapes: Array
) -> Array:
    n_genes, n_cells = counts.shape
    n_columns = -(-n_cells // THREADS)
    n_segments = max(min(BLOCKS_WANTED // n_columns, n_genes // FEWEST_GENES_PER_SEGMENT), 1)
    changes = device.xp.empty((n_segments, n_cells))
    grid = n_columns, n_segments
    arguments = _genes(counts, gene_scales), before, after, shapes, changes
    device.launch(FILE, "cell_log_changes", *arguments, blocks=grid, threads=THREADS)
    return changes.sum(axis=0)


def _genes(counts: Array, scales: Array) -> SimpleNamespace:
    n_genes, n_cells = counts.shape
    return SimpleNamespace(counts=counts, scales=scales, n_genes=n_genes, n_cells=n_cells)
