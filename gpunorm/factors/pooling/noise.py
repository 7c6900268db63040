"""How noisy pooled factors are, foreseen from a group's average profile and its cells' depths."""

import numpy as np
import scipy.sparse

from gpunorm.factors.pooling.groups import Groups

# That of the paper's simulations. It only matters for genes with many counts.
DISPERSION = 0.1
# The noise of the deconvolved medians over that of a weighted mean of the same genes. It is a
# property of the default pool sizes, found on simulated counts.
AMPLIFICATION = 1.4
# Over this range of noise, pooling's errors turn from chance into a bias toward abundant genes.
FADING_NOISE = (0.1, 0.2)


class _KeptGenes:
    """A median weighs each gene by one over the standard deviation of its ratio."""

    def __init__(self, profiles: scipy.sparse.csr_array, min_mean: float) -> None:
        kept = np.flatnonzero(profiles.data >= min_mean)
        self.n_groups = profiles.shape[0]
        self.owners = np.searchsorted(profiles.indptr, kept, "right") - 1
        self.means = profiles.data[kept]
        self.weights = 1 / np.sqrt(1 / self.means + DISPERSION)

    def sums(self, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.owners, values, self.n_groups)

    def averages(self, values: np.ndarray) -> np.ndarray:
        weights = self.sums(self.weights)
        return self.sums(self.weights * values) / np.where(weights > 0, weights, 1)


def foreseen_noise(
    profiles: scipy.sparse.csr_array, min_mean: float, groups: Groups, depths: np.ndarray, pool: int
) -> tuple[np.ndarray, np.ndarray]:
    """The errors of the log factors: of each group's average cell, and of each of `groups.cells`.

    They are infinite without genes. `depths` are the cells' scales over their groups' mean, and
    `pool` is a typical pool size.
    """
    genes = _KeptGenes(profiles, min_mean)
    n_genes, typical = genes.sums(), np.full(len(groups), np.inf)
    # A median has about the noise sqrt(genes) / (sum of the weights).
    spread = AMPLIFICATION * np.sqrt(n_genes)
    np.divide(spread, genes.sums(genes.weights), out=typical, where=n_genes > 0)

    # Only the part of the variance that comes from counting grows in a shallow cell.
    counting = groups.for_cells(genes.averages(genes.weights**2 / genes.means))
    variances = groups.for_cells(typical**2) * (1 - counting + counting / depths)

    # Scaled up, a shallow cell is a few spikes among zeros, which a median overlooks. A pool's
    # median lies (third cumulant) / (6 variance) below its mean, and this is the cell's part of it.
    rarity = groups.for_cells(genes.averages(1 / genes.means))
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
