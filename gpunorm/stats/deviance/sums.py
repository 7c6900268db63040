"""The sums over non-zeros from which each gene's deviance follows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpunorm.base.options import Labels
from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.disk.budget import Budget, require_for_groups
from gpunorm.matrix.gene_sums import weighted_gene_sums
from gpunorm.matrix.segments import sums_by_group
from gpunorm.stats.batches import in_batch_order
from gpunorm.stats.deviance import _cpu, _cuda

# A table of batches x genes exists in about this many bytes an entry, with its copies.
BYTES_PER_ENTRY = 64


def saturated_sums(rows: Rows, totals: Array, offsets: np.ndarray, *, binomial: bool) -> Array:
    """Groups x genes x 2: each gene's total, and its saturated log-likelihood up to a constant."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).saturated_sums, rows, totals, binomial)
    return sums_by_group(rows.device, offsets, (rows.n_genes, 2), add_up)


def batch_totals(counts: Counts, batches: Labels, genes: np.ndarray) -> np.ndarray:
    """The given genes' totals in each batch, for a model that has parameters for each."""
    n_batches = len(batches.names)
    require_for_groups(n_batches, BYTES_PER_ENTRY * n_batches * len(genes))
    parts = _in_each_batch(counts, batches, weighted_gene_sums, np.ones(counts.n_cells))
    return np.concatenate([part[:, genes] for part in parts])


def batch_sums(
    counts: Counts, batches: Labels, *, binomial: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For some batches at a time: each gene's total in each, and its saturated log-likelihood."""

    def add_up(rows: Rows, totals: Array, offsets: np.ndarray) -> Array:
        pairs = saturated_sums(rows, totals, offsets, binomial=binomial)
        return rows.device.xp.concatenate([pairs[..., 0], pairs[..., 1].sum(axis=0)[None]])

    for sums in _in_each_batch(counts, batches, add_up, counts.totals):
        yield sums[:-1], sums[-1]


def _in_each_batch(
    counts: Counts,
    batches: Labels,
    of_groups: Callable[[Rows, Array, np.ndarray], Array],
    per_cell: np.ndarray,
) -> Iterator[np.ndarray]:
    """Adds up `of_groups(rows, per_cell, offsets)` over the chunks, with a group for each batch.

    Each pass takes as many batches as the memory budget has room for.
    """
    n_batches = len(batches.names)

    def add_up(wanted: slice, rows: Rows, values: Array, codes: Array) -> Array:
        order, offsets = in_batch_order(rows.device, codes, n_batches)
        return of_groups(rows[order], values[order], offsets[wanted.start : wanted.stop + 1])

    room = min(Budget.current().kept, counts.device.free_bytes() // 2) if n_batches > 1 else 0
    for wanted in slices_of(n_batches, room // (BYTES_PER_ENTRY * counts.n_genes)):
        work = partial(add_up, wanted)
        yield counts.device.to_host(
            counts.sum(work, per_cell, batches.codes, description="Gene totals")
        )
