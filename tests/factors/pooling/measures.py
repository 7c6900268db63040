"""How noisy size factors are: between halves of the counts, and over repeated simulations."""

import numpy as np
import scipy.sparse

import gpunorm as gn
from gpunorm.matrix import as_counts
from gpunorm.matrix.counts import split_counts
from gpunorm.simulation import DISPERSION, estimation_error


def spread_over_repeats(estimate, drawn, n_repeats):
    """Each cell's standard deviation of `estimate(counts)`, with the same truth."""
    rng = np.random.default_rng(1)
    expected = drawn.size_factors[:, None] * drawn.means[drawn.populations]

    def repeat():
        rates = expected * rng.gamma(1 / DISPERSION, DISPERSION, expected.shape)
        return scipy.sparse.csr_matrix(rng.poisson(rates).astype(np.int32))

    return np.std([estimate(repeat()) for _ in range(n_repeats)], axis=0, ddof=1)


def split_half(X, clusters, seed):
    """The halves' distance from each other, and from the other's pooled factors.

    Each is given for the refined factors, the pooled ones and the totals.
    """
    halves = split_counts(as_counts(X, "cpu"), seed)
    in_both = (halves[0].totals > 0) & (halves[1].totals > 0)
    found = [
        [gn.size_factors(half, method=method, clusters=clusters)[in_both] for half in halves]
        for method in ("refined", "pooled")
    ] + [[half.totals[in_both] for half in halves]]
    noise = [estimation_error(*pair) for pair in found]
    return noise, [np.mean(list(map(estimation_error, pair, found[1][::-1]))) for pair in found]
