"""The sums over non-zeros from which each gene's deviance follows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import xlog1py, xlogy

from gpunorm.base.options import Labels
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.segments import sums_by_group
from gpunorm.stats.deviance import _cpu, _cuda
from gpunorm.stats.group_sums import sums_in_passes


def saturated_sums(rows: Rows, totals: Array, offsets: np.ndarray, *, binomial: bool) -> Array:
    """Groups x genes x 2: each gene's total, and its saturated log-likelihood up to a constant."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).saturated_sums, rows, totals, binomial)
    return sums_by_group(rows.device, offsets, (rows.n_genes, 2), add_up)


def batch_sums(
    counts: Counts, batches: Labels, *, binomial: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For some batches at a time: each gene's total in each, and its saturated log-likelihood."""

    def add_up(rows: Rows, totals: Array, offsets: np.ndarray) -> Array:
        pairs = saturated_sums(rows, totals, offsets, binomial=binomial)
        return rows.device.xp.concatenate([pairs[..., 0], pairs[..., 1].sum(axis=0)[None]])

    for sums in sums_in_passes(stored(counts), batches, add_up, counts.totals):
        yield sums[:-1], sums[-1]


def null_log_likelihood(gene_totals: np.ndarray, total: float, binomial: bool) -> np.ndarray:
    """That of a constant share, up to the constant that the saturated one leaves out too."""
    if total == 0:
        return np.zeros(len(gene_totals))
    shares = np.minimum(gene_totals / total, 1)
    seen = xlogy(gene_totals, shares)
    return seen + xlog1py(total * (1 - shares), -shares) if binomial else seen
