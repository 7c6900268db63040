"""The likelihood's sums of log(1 + cell scale * gene scale) in Numba. Counts are genes x cells."""

import numpy as np

from gpunorm.device import Array, Device, reordering_kernel, slices_of
from gpunorm.device.simd import log

ENTRIES_PER_TASK = 1 << 19


def gene_log_sums(device: Device, counts: Array, cell_scales: Array, gene_scales: Array) -> Array:
    """Two rows: each gene's sum of the logarithms, and the same weighted by its counts."""
    sums = np.empty((2, len(counts)))

    def add_up(genes: slice) -> None:
        _gene_log_sums(counts[genes], cell_scales, gene_scales[genes], *sums[:, genes])

    device.map(add_up, _tasks(counts))
    return sums


def cell_log_changes(
    device: Device, counts: Array, before: Array, after: Array, gene_scales: Array, shapes: Array
) -> Array:
    """How each cell's sum of the logarithms, weighted by count + shape, changes with its scale."""

    def add_up(genes: slice) -> Array:
        return _cell_log_changes(counts[genes], before, after, gene_scales[genes], shapes[genes])

    return sum(device.map(add_up, _tasks(counts)))


def _tasks(counts: Array) -> list[slice]:
    return slices_of(len(counts), ENTRIES_PER_TASK // counts.shape[1])


@reordering_kernel
def _gene_log_sums(
    counts: Array, cell_scales: Array, gene_scales: Array, plain: Array, weighted: Array
) -> None:
    for gene in range(len(counts)):
        gene_scale, plain_sum, weighted_sum = gene_scales[gene], 0.0, 0.0
        for cell in range(len(cell_scales)):
            term = log(1 + cell_scales[cell] * gene_scale)
            plain_sum += term
            weighted_sum += counts[gene, cell] * term
        plain[gene], weighted[gene] = plain_sum, weighted_sum


@reordering_kernel
def _cell_log_changes(
    counts: Array, before: Array, after: Array, gene_scales: Array, shapes: Array
) -> Array:
    changes = np.zeros(len(before))
    for gene in range(len(counts)):
        gene_scale, shape = gene_scales[gene], shapes[gene]
        for cell in range(len(before)):
            ratio = (1 + after[cell] * gene_scale) / (1 + before[cell] * gene_scale)
            changes[cell] += (counts[gene, cell] + shape) * log(ratio)
    return changes
