"""Each gene's deviance from the model in which it has the same share in every cell of a batch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.options import Labels, require_choice
from gpunorm.device import Array, DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, Matrix, Rows, as_counts, sums_by_group
from gpunorm.stats import _cpu, _cuda
from gpunorm.stats.moments import as_batches, groups_by_pass, in_batch_order

N_TOP_GENES = 2000


@on_gpu_of_data
def gene_deviance(
    X: Matrix, *, family: str = "binomial", batch: Any = None, device: DeviceLike = "auto"
) -> np.ndarray:
    """Score how well each gene tells cells apart. Higher is better.

    The deviance is how far a gene is from having the same share of the counts in every cell.
    Townes, Hicks, Aryee and Irizarry (2019), Genome Biology 20:295; scry's
    `devianceFeatureSelection`.

    Parameters
    ----------
    family
        The model of the counts: `"binomial"` or `"poisson"`. They rank genes almost alike.
    batch
        One label a cell. Differences between batches do not count.

    Returns
    -------
    One value a gene; 0 for a gene without counts.

    Examples
    --------
    >>> best_first = gn.gene_deviance(counts).argsort()[::-1]
    """
    require_choice(family, ("binomial", "poisson"), "family")
    counts, binomial = as_counts(X, device), family == "binomial"
    batches = as_batches(batch, counts.n_cells)
    excess, gene_totals = np.zeros((2, counts.n_genes))
    for *of_batches, saturated in batch_sums(counts, batches, binomial=binomial):
        excess += saturated
        for in_batch in of_batches:
            excess -= null_log_likelihood(in_batch, in_batch.sum(where=counts.genes), binomial)
            gene_totals += in_batch
    if counts.genes.all() or counts.totals.all():  # or a skipped cell could hold other features
        counts.note_gene_totals(gene_totals)
    return np.where(counts.genes, np.maximum(2 * excess, 0), 0)


def most_deviant(deviance: np.ndarray, most: int) -> np.ndarray:
    """The genes' column numbers from the highest deviance down, without those that have none."""
    return np.argsort(-deviance, kind="stable")[: min(most, np.count_nonzero(deviance))]


def saturated_sums(rows: Rows, totals: Array, offsets: np.ndarray, *, binomial: bool) -> Array:
    """Groups x genes x 2: each gene's total, and its saturated log-likelihood up to a constant."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).saturated_sums, rows, totals, binomial)
    return sums_by_group(rows.device, offsets, (rows.n_genes, 2), add_up)


def batch_sums(counts: Counts, batches: Labels, *, binomial: bool) -> Iterator[np.ndarray]:
    """For some batches at a time: a row of gene totals for each, and then a row with the genes'
    saturated log-likelihood."""
    n_batches, device = len(batches.names), counts.device

    def add_up(wanted: slice, rows: Rows, totals: Array, codes: Array, sums: Array) -> None:
        order, offsets = in_batch_order(rows.device, codes, n_batches)
        offsets = offsets[wanted.start : wanted.stop + 1]
        add_batches = rows.device.kernels(_cpu, _cuda).add_batches
        add_batches(rows[order], totals[order], binomial, offsets, sums)

    for wanted in groups_by_pass(counts, n_batches):
        shape = wanted.stop - wanted.start + 1, counts.n_genes
        work = partial(add_up, wanted)
        yield device.to_host(counts.accumulate(work, shape, counts.totals, batches.codes))


def null_log_likelihood(gene_totals: np.ndarray, total: float, binomial: bool) -> np.ndarray:
    """Each gene's log-likelihood at a constant share, up to the saturated one's constant."""
    terms = np.zeros(len(gene_totals))
    if total > 0:
        _cpu.likelihood_terms(np.ascontiguousarray(gene_totals), float(total), binomial, terms)
    return terms
