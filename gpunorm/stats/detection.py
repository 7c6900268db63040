"""How many genes each cell has counts of, and how many cells each gene."""

from dataclasses import replace

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.gene_sums import weighted_gene_sums
from gpunorm.matrix.rows import Rows


def genes_per_cell(counts: Counts) -> np.ndarray:
    """Of the genes that count."""
    row_totals = counts.device.kernels(_cpu, _cuda).row_totals
    genes = counts.device.asarray(counts.genes)
    return counts.stack(lambda rows: row_totals(_detected(rows), genes))


def cells_per_gene(counts: Counts, cells: np.ndarray) -> np.ndarray:
    """Among the masked cells."""

    def add_up(rows: Rows, weights: Array) -> Array:
        return weighted_gene_sums(_detected(rows), weights, np.array([0, len(rows)]))[0]

    return counts.device.to_host(counts.sum(add_up, cells.astype(float)))


def _detected(rows: Rows) -> Rows:
    return replace(rows, values=(rows.values > 0).astype(rows.values.dtype))
