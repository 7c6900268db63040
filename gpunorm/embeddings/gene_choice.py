"""The genes of the default embedding, and their weights.

Deviance grows with abundance. So it favours ribosomal genes, which differ most between protocols,
and misses the markers of rare types. Here a gene is judged by how surely its saturated values vary
more than those of other genes with a like mean.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.base.progress import step
from gpunorm.device import Array
from gpunorm.embeddings import _cpu, _cuda
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.counts import sample_of_genes
from gpunorm.stats.moments import ROUNDING, sums_by_batch

# A cell's counting noise falls with its size. Beyond this size other noise takes over, and a few
# giants must not choose the genes or the axes.
LARGEST_WEIGHT = 4
# A gene's ceiling is this many times its mean, this many counts, and this many Poisson standard
# deviations. Higher ones let a few bursts decide a cell's place; lower ones blur types that differ
# in degree.
CEILING_MEANS, CEILING_COUNTS, CEILING_DEVIATIONS = 2, 4, 10
# Where a fragment counts twice, a ceiling is this many times higher, so that one counts in full.
CEILING_OF_CUT_SITES = 4
# This keeps a rare gene's single count from weighing too much.
LEAST_VARIANCE = 0.05
# A gene is divided by this power of its variance over the trend, lest a few genes decide all.
EXCESS_POWER = 0.15
# A gene is compared with this many on each side in the order of means, or a quarter of a panel.
N_LIKE_GENES = 200
N_SAMPLED = 100


@dataclass(frozen=True)
class Variation:
    """How each gene's saturated values vary within batches. Genes without counts have zeros."""

    #: In counts of the median cell.
    ceilings: np.ndarray
    #: The mean of the saturated values. For a rare type's marker it lies far below the mean count.
    means: np.ndarray
    #: The variance, over what counting noise gives.
    ratios: np.ndarray
    #: The median ratio among genes of a like mean, and at least 1.
    trend: np.ndarray
    #: The standard error that a ratio has under counting noise.
    errors: np.ndarray
    feature_type: str = "genes"

    @property
    def weights(self) -> np.ndarray:
        """One over each gene's counting noise, and over the trend.

        The trend's root alone would give all genes like noise. Its other half holds back the
        abundant genes, which differ most between protocols.
        """
        # Antibodies are deep, and most are markers. So equal fold changes weigh the same.
        if self.feature_type == "antibodies":
            return 1 / (1 + self.means)
        # All peaks are rare, so rare means below the median one. No few of them can decide all.
        if self.feature_type == "peaks":
            return 1 / (self.trend * np.sqrt(np.median(self.means[self.means > 0]) + self.means))
        excess = np.maximum(self.ratios / self.trend, 1) ** EXCESS_POWER
        return 1 / (self.trend * excess * np.sqrt(LEAST_VARIANCE + self.means))

    def best(self, eligible: np.ndarray, most: int) -> np.ndarray:
        """At most so many of these column numbers, from the best down.

        Only the trend's root is taken out, since much of what abundant genes share is signal.
        """
        varying = eligible[self.ratios[eligible] > 0]
        if len(varying) == 0:
            raise InputError(
                "An embedding needs at least two cells, and genes that vary between them. With "
                "batches, they must vary within a batch."
            )
        evidence = (self.ratios / np.sqrt(self.trend) - 1) / self.errors
        return varying[np.argsort(-evidence[varying], kind="stable")[:most]]


@step("Weighing the genes")
def gene_variation(counts: Counts, sizes: np.ndarray, batches: Labels) -> Variation:
    """The variation of all genes. `sizes` are relative to the median cell, and 0 if it is empty."""
    totals = counts.gene_totals * counts.genes
    levels = totals / sizes.sum(dtype=np.float64)
    ceilings = CEILING_MEANS * levels + CEILING_COUNTS + CEILING_DEVIATIONS * np.sqrt(levels)
    if counts.feature_type == "peaks" and _counts_cut_sites(counts):
        ceilings *= CEILING_OF_CUT_SITES
    weights, n_batches = cell_weights(sizes), len(batches.names)
    in_batch = np.bincount(batches.codes, weights, n_batches)

    add_up = partial(_add_powers, counts.device.asarray(ceilings, np.float32))
    sums, squares, between = np.zeros((3, counts.n_genes))
    for wanted, table in sums_by_batch(counts, batches, add_up, sizes, (2,)):
        sums += table[..., 0].sum(axis=0)
        squares += table[..., 1].sum(axis=0)
        between += (table[..., 0] ** 2 / np.maximum(in_batch[wanted, None], 1e-300)).sum(axis=0)
    within = np.where(squares - between > ROUNDING * squares, squares - between, 0)
    means = np.where(totals > 0, sums / weights.sum(), 0)

    # A cell's noise is that of the median cell over its size. A batch's mean takes up one cell's.
    codes, own_sizes = batches.codes[sizes > 0], sizes[sizes > 0]
    noisy_cells = np.sum((1 - 1 / np.bincount(codes)[codes]) * cell_weights(own_sizes) / own_sizes)
    noise = noisy_cells * _counting_noise(means, ceilings)
    ratios = np.divide(within, noise, out=np.zeros_like(noise), where=noise > 0)
    errors = np.sqrt(2 / len(codes) + 1 / np.maximum(sums, 1e-300))
    trend = np.maximum(running_median(totals, ratios), 1)
    return Variation(ceilings, means, ratios, trend, errors, counts.feature_type)


def _counts_cut_sites(counts: Counts) -> bool:
    """Cell Ranger counts both ends of a fragment, which makes 2 the commonest count."""
    values = sample_of_genes(counts, np.flatnonzero(counts.totals), N_SAMPLED).data
    return bool(np.count_nonzero(values == 2) > np.count_nonzero(values == 1))


def cell_weights(sizes: np.ndarray) -> np.ndarray:
    return np.minimum(sizes, LARGEST_WEIGHT, dtype=np.float64)


def _add_powers(
    ceilings: Array, rows: Rows, sizes: Array, offsets: np.ndarray, sums: Array
) -> None:
    kernels = rows.device.kernels(_cpu, _cuda)
    kernels.saturated_powers(rows, sizes, offsets, ceilings, np.float32(LARGEST_WEIGHT), sums)


def _counting_noise(means: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
    """The variance of saturated values with these means, for Poisson counts in the median cell."""
    slopes = np.maximum(1 - means / ceilings, 1e-3)
    return -ceilings * np.log(slopes) * slopes**2


def running_median(totals: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """The running median of the ratios in the order of the totals.

    A window holds all genes of a total or none, so the order of the genes plays no part.
    """
    order = np.argsort(totals)[np.count_nonzero(totals == 0) :]
    ordered, last = totals[order], len(order) - 1
    reach = max(min(N_LIKE_GENES, len(order) // 4), 1)
    ranks = np.append(np.arange(0, last, max(reach // 2, 1)), last)
    anchors, firsts = np.unique(ordered[ranks], return_index=True)
    starts = np.searchsorted(ordered, ordered[np.maximum(ranks[firsts] - reach, 0)], "left")
    stops = np.searchsorted(ordered, ordered[np.minimum(ranks[firsts] + reach, last)], "right")
    medians = [np.median(ratios[order[a:b]]) for a, b in zip(starts, stops, strict=True)]
    return np.interp(totals, anchors, medians)
