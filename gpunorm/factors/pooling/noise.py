"""How noisy pooled factors are, foreseen from a group's average profile."""

import numpy as np
import scipy.sparse

# That of the paper's simulations. It only matters for genes with many counts.
DISPERSION = 0.1
# The noise of the deconvolved medians over that of a weighted mean of the same genes. It is a
# property of the default pool sizes, found on simulated counts.
AMPLIFICATION = 1.4
# Over this range of noise, pooling's errors turn from chance into a bias toward abundant genes.
FADING_NOISE = (0.1, 0.2)


def foreseen_noise(profiles: scipy.sparse.csr_array, min_mean: float) -> np.ndarray:
    """For each group, the standard error of a factor as a share of it; infinite without genes.

    A median weighs each gene by one over the standard deviation of its ratio. So it has about the
    noise sqrt(genes) / (sum of those weights).
    """
    kept = np.flatnonzero(profiles.data >= min_mean)
    owners, n_groups = np.searchsorted(profiles.indptr, kept, "right") - 1, profiles.shape[0]
    weights = np.bincount(owners, 1 / np.sqrt(1 / profiles.data[kept] + DISPERSION), n_groups)
    n_genes = np.bincount(owners, minlength=n_groups)
    noise = np.full(n_groups, np.inf)
    return np.divide(AMPLIFICATION * np.sqrt(n_genes), weights, out=noise, where=n_genes > 0)


def credibility(noise: np.ndarray | float) -> np.ndarray:
    """The weight, from 0 to 1, that other estimates should give to pooling at this noise."""
    return np.asarray(np.interp(noise, FADING_NOISE, (1, 0)))
