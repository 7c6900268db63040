"""The sums over non-zeros from which each gene's deviance follows."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpunorm.counts import Counts, Rows
from gpunorm.counts.gene_sums import weighted_gene_sums
from gpunorm.counts.segments import sums_by_group
from gpunorm.deviance import _cpu, _cuda
from gpunorm.deviance.batches import in_batch_order
from gpunorm.device import Array
from gpunorm.options import Labels


def saturated_sums(rows: Rows, totals: Array, offsets: np.ndarray, *, binomial: bool) -> Array:
    """Groups x genes x 2: each gene's total, and its saturated log-likelihood up to a constant."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).saturated_sums, rows, totals, binomial)
    return sums_by_group(rows.device, offsets, (rows.n_genes, 2), add_up)


def batch_totals(counts: Counts, batches: Labels) -> np.ndarray:
    """Each gene's total in each batch."""
    return _in_each_batch(counts, batches, weighted_gene_sums, np.ones(counts.n_cells))


def batch_sums(counts: Counts, batches: Labels, *, binomial: bool) -> tuple[np.ndarray, np.ndarray]:
    """The same, and each gene's saturated log-likelihood over all batches."""

    def add_up(rows: Rows, totals: Array, offsets: np.ndarray) -> Array:
        pairs = saturated_sums(rows, totals, offsets, binomial=binomial)
        return rows.device.xp.concatenate([pairs[..., 0], pairs[..., 1].sum(axis=0)[None]])

    sums = _in_each_batch(counts, batches, add_up, counts.totals)
    return sums[:-1], sums[-1]


def _in_each_batch(
    counts: Counts,
    batches: Labels,
    of_groups: Callable[[Rows, Array, np.ndarray], Array],
    per_cell: np.ndarray,
) -> np.ndarray:
    """Adds up `of_groups(rows, per_cell, offsets)` over the chunks, with a group for each batch."""
    n_batches = len(batches.names)

    def add_up(rows: Rows, values: Array, codes: Array) -> Array:
        order, offsets = in_batch_order(rows.device, codes, n_batches)
        return of_groups(rows[order], values[order], offsets)

    sums = counts.sum(add_up, per_cell, batches.codes, description="Gene totals")
    return counts.device.to_host(sums)
