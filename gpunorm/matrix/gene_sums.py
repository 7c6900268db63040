"""Each gene's sum over some rows."""

from functools import partial

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.segments import sums_by_group


def weighted_gene_sums(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    """Groups x genes, where group g is the rows from `offsets[g]` up to `offsets[g + 1]`."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).weighted_gene_sums, rows, weights)
    return sums_by_group(rows.device, offsets, (rows.n_genes,), add_up)


def gene_totals(rows: Rows) -> Array:
    return weighted_gene_sums(rows, rows.device.xp.ones(len(rows)), np.array([0, len(rows)]))[0]
