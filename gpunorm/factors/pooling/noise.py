"""How noisy pooled factors are, foreseen from a group's average profile and its cells' depths."""

import numpy as np
import scipy.sparse

from gpunorm.base.slices import slices_within
from gpunorm.factors.pooling.groups import Groups

# That of the paper's simulations. It only matters for genes with many counts.
DISPERSION = 0.1
# The noise of the deconvolved medians over that of a weighted mean of the same genes. It is a
# property of the default pool sizes, found on simulated counts.
AMPLIFICATION = 1.4
# Over this range of noise, pooling's errors turn from chance into a bias toward abundant genes.
FADING_NOISE = (0.1, 0.2)
ENTRIES_PER_BLOCK = 1 << 15


def _kept_sums(profiles: scipy.sparse.csr_array, min_mean: float) -> np.ndarray:
    """Over each group's kept genes: their number, the sum of their weights, and the weighted
    averages of the share of the variance that counting causes and of one over the mean.

    A median weighs each gene by one over the standard deviation of its ratio.
    """
    kept = np.flatnonzero(profiles.data >= min_mean)
    owners, means = np.searchsorted(profiles.indptr, kept, "right") - 1, profiles.data[kept]
    weights = 1 / np.sqrt(1 / means + DISPERSION)
    terms = None, weights, weights**3 / means, weights / means
    sums = np.array([np.bincount(owners, each, profiles.shape[0]) for each in terms], float)
    sums[2:] /= np.where(sums[1] > 0, sums[1], 1)
    return sums


def foreseen_noise(
    profiles: scipy.sparse.csr_array, min_mean: float, groups: Groups, depths: np.ndarray, pool: int
) -> tuple[np.ndarray, np.ndarray]:
    """The errors of the log factors: of each group's average cell, and of each of `groups.cells`.

    They are infinite without genes. `depths` are the cells' scales over their groups' mean, and
    `pool` is a typical pool size.
    """
    blocks = slices_within(np.diff(profiles.indptr), ENTRIES_PER_BLOCK)
    n_genes, weights, counting, rarity = np.hstack(
        [_kept_sums(profiles[block], min_mean) for block in blocks]
    )
    typical = np.full(len(groups), np.inf)
    # A median has about the noise sqrt(genes) / (sum of the weights).
    spread = AMPLIFICATION * np.sqrt(n_genes)
    np.divide(spread, weights, out=typical, where=n_genes > 0)

    # Only the part of the variance that comes from counting grows in a shallow cell.
    counting = groups.for_cells(counting)
    variances = groups.for_cells(typical**2) * (1 - counting + counting / depths)

    # Scaled up, a shallow cell is a few spikes among zeros, which a median overlooks. A pool's
    # median lies (third cumulant) / (6 variance) below its mean, and this is the cell's part of it.
    rarity = groups.for_cells(rarity)
    bias = rarity / (6 * depths**2 * _sums_over_pools(1 / depths, groups, pool))
    return typical, np.sqrt(variances + np.minimum(bias, 1) ** 2)


def _sums_over_pools(values: np.ndarray, groups: Groups, pool: int) -> np.ndarray:
    """For each cell, over the pool that is centred on it in its group's ring."""
    sizes, starts = groups.for_cells(groups.sizes), groups.for_cells(groups.offsets[:-1])
    widths, running = np.minimum(pool, sizes), np.append(0, np.cumsum(values))
    first = (np.arange(len(values)) - starts - widths // 2) % sizes
    last = np.minimum(first + widths, sizes)
    wrapped = running[starts + first + widths - last] - running[starts]
    return np.maximum(running[starts + last] - running[starts + first] + wrapped, values)


def credibility(noise: np.ndarray | float) -> np.ndarray:
    """The weight, from 0 to 1, that other estimates should give to pooling at this noise."""
    return np.asarray(np.interp(noise, FADING_NOISE, (1, 0)))
