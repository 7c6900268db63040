"""The ratio of two profiles that their unchanged genes share.

Counting noise spreads the unchanged genes' ratios out, so changed genes on one side pull a plain
median along. Here the distribution of the true ratios is fitted first. In that, the unchanged genes
are a narrow peak, which holds the median in place.
"""

import math

import numpy as np

from gpunorm.device.jit import reordering_kernel

# Bins of the log ratio around a first guess: fine in the middle, and out to 150-fold.
EDGES = np.sinh(np.linspace(-4, 4, 49)) * 5 / np.sinh(4)
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
# A gene that is further out is off in one profile, and says nothing of the scale.
IS_ON_IN_BOTH = np.abs(CENTRES) < np.log(20)
# No log ratio is taken to be more precise than the finest bins can show.
LEAST_ERROR = 0.02
N_OCTAVES = 24
# Genes are fitted in classes by their counts in both profiles. Together, the sharp peaks of raised
# genes would swallow the genes with few counts, which fit many ratios.
CLASS_BORDERS = (8, 16)
# Each class's steps of expectation-maximization, which is stopped before it makes peaks of the
# noise, and is slower where there are few counts.
N_STEPS = (120, 120, 40)
# The peak is the narrowest interval that holds the median and this share of the genes.
PEAK_SHARE = 1 / 3
# The last median is taken this many of the peak's widths around it: all of a normal distribution.
PEAK_MARGIN = 3


def common_ratios(
    profiles: np.ndarray, sizes: np.ndarray, dispersions: np.ndarray, abundant: np.ndarray
) -> np.ndarray:
    """The log ratios, and below them their standard errors: by the `abundant` genes, then all.

    `profiles` is 2 x genes, the averages of `sizes` cells. Every gene is in at least one.
    """
    sums = profiles * sizes[:, None]
    guess = np.median(np.log((sums[0, abundant] + 0.5) / (sums[1, abundant] + 0.5)))
    # Overdispersed counts tell as much as fewer Poisson counts would.
    information = sums.sum(axis=0) / (2 + 2 * np.cosh(guess))
    sums /= 1 + information * (dispersions * (1 / sizes).sum() + LEAST_ERROR**2)
    sums, n_genes = _merged(sums, abundant)

    # Given a gene's total in both, its count in the first is binomial.
    log_chances = -np.logaddexp(0, np.outer([-1, 1], guess + CENTRES))
    likelihoods = sums @ log_chances
    likelihoods = np.exp(likelihoods - likelihoods.max(axis=1, keepdims=True))
    classes = np.searchsorted(CLASS_BORDERS, sums.sum(axis=1))
    found = np.array([_median_and_error(likelihoods, each, classes) for each in n_genes]).T
    found[0] += guess - np.log(sizes[0] / sizes[1])
    return found


@reordering_kernel
def _merged(sums: np.ndarray, abundant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merges genes whose totals are within a factor of 2, and whose ratios differ by less than
    their noise. Returns each kind's mean counts, and its numbers of abundant and of all genes."""
    keys = np.empty(len(abundant), np.int64)
    for gene in range(len(keys)):
        total = sums[0, gene] + sums[1, gene]
        octave = min(max(math.frexp(total)[1], 0), N_OCTAVES - 1)
        # The noise of this contrast, which lies in 0 to 2, is about 1 / (2 sqrt(total)).
        contrast = 1 + (np.sqrt(sums[0, gene]) - np.sqrt(sums[1, gene])) / np.sqrt(total)
        keys[gene] = int(contrast * np.sqrt(6.0 * (1 << octave)) + 0.3) * N_OCTAVES + octave
    kind_of_key, n_kinds = np.full(keys.max() + 1, -1, np.int32), 0
    tallies = np.zeros((len(keys), 4))
    for gene, key in enumerate(keys):
        if kind_of_key[key] < 0:
            kind_of_key[key], n_kinds = n_kinds, n_kinds + 1
        for place, term in enumerate((sums[0, gene], sums[1, gene], 1.0 * abundant[gene], 1.0)):
            tallies[kind_of_key[key], place] += term
    return tallies[:n_kinds, :2] / tallies[:n_kinds, 3:], tallies[:n_kinds, 2:].T.copy()


@reordering_kernel
def _fitted_shares(likelihoods: np.ndarray, n_genes: np.ndarray, n_steps: int) -> np.ndarray:
    """The share of the genes in each bin, from each kind's likelihood in each."""
    n_kinds, n_bins = likelihoods.shape
    shares, gains = np.ones(n_bins), np.empty(n_bins)
    for _ in range(n_steps):
        gains[:] = 0
        for kind in range(n_kinds):
            if n_genes[kind] > 0:
                chance = 0.0
                for place in range(n_bins):
                    chance += likelihoods[kind, place] * shares[place]
                weight = n_genes[kind] / chance
                for place in range(n_bins):
                    gains[place] += likelihoods[kind, place] * weight
        shares *= gains * np.sqrt(gains)  # half as far again as a plain step
        shares /= shares.sum()
    return shares


def _median_and_error(
    likelihoods: np.ndarray, n_genes: np.ndarray, classes: np.ndarray
) -> tuple[float, float]:
    shares = np.zeros(len(CENTRES))
    for number, n_steps in enumerate(N_STEPS):
        if (of_class := n_genes * (classes == number)).any():
            shares += (
                of_class.sum() / n_genes.sum() * _fitted_shares(likelihoods, of_class, n_steps)
            )
    # The small constant keeps the quantiles unique.
    below = np.append(0, np.cumsum(shares * IS_ON_IN_BOTH + 1e-9))
    below /= below[-1]

    def quantiles(at: np.ndarray | list[float]) -> np.ndarray:
        return np.interp(at, below, EDGES)

    starts = np.linspace(0.5 - PEAK_SHARE, 0.5, 50)
    lows, widths = quantiles(starts), quantiles(starts + PEAK_SHARE) - quantiles(starts)
    peak = np.argmin(widths.round(9))  # rounding must not choose among those within one bin
    window = lows[peak] + widths[peak] * np.array([-PEAK_MARGIN, 1 + PEAK_MARGIN])
    median, first, third = quantiles([np.interp(window, EDGES, below).mean(), 0.25, 0.75])
    # The unchanged genes may lie anywhere in the peak; and a median of few genes is unsure.
    return median, np.hypot(widths[peak] / 2, (third - first) / np.sqrt(n_genes.sum()))
