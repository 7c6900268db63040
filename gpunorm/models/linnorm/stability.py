"""Finds the stable genes: those whose spread and skewness are usual for their mean."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from gpunorm.models.linnorm.shares import Moments
from gpunorm.models.linnorm.smoothing import lowess, weighted_lowess

MOST_LOW_FRACTION = 0.75
HIGH_FRACTION = 0.01
#: The chance of lying more than one standard deviation out.
LEAST_P = 0.3173
FEWEST_STABLE = 100


@dataclass(frozen=True)
class Candidates:
    """By ascending mean."""

    genes: np.ndarray
    #: Of the logs of the non-zero shares.
    mean: np.ndarray
    deviation_score: np.ndarray
    skewness_score: np.ndarray
    p: np.ndarray

    @property
    def is_stable(self) -> np.ndarray:
        stable = self.p > LEAST_P
        stable[np.argsort(-self.p, kind="stable")[:FEWEST_STABLE]] = True
        return stable


def fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The slope and the values of the least-squares line."""
    offsets = x - x.mean()
    slope = offsets @ y / (offsets @ offsets) if np.ptp(x) > 0 else 0.0
    return slope, y.mean() + slope * offsets


def lowest_fraction(mean: np.ndarray, deviation: np.ndarray) -> float:
    """The share of the genes, from the least expressed, after which spread falls with the mean."""
    order = np.argsort(mean, kind="stable")
    mean, deviation = mean[order], deviation[order]
    n_falling = 0
    for percent in range(1, round(100 * MOST_LOW_FRACTION) + 2):
        first = len(mean) * percent // 100
        window = slice(first, first + (len(mean) - first) // 3 + 1)
        n_falling = n_falling + 1 if fit_line(mean[window], deviation[window])[0] < 0 else 0
        if n_falling == 3:
            return (percent - 2) / 100
    return MOST_LOW_FRACTION


def middle_genes(moments: Moments, low_fraction: float) -> np.ndarray:
    """The places of the genes that vary, by ascending mean, less the lowest and the highest."""
    order, n_genes = np.argsort(moments.mean, kind="stable"), len(moments.mean)
    order = order[int(n_genes * low_fraction) : n_genes - int(n_genes * HIGH_FRACTION)]
    return order[moments.squares[order] > 1e-20 * moments.count[order]]


def score(genes: np.ndarray, moments: Moments, middle: np.ndarray, n_cells: int) -> Candidates:
    mean, deviation = moments.mean[middle], moments.deviation(n_cells)[middle]
    trend = weighted_lowess(mean, deviation, np.clip(deviation**-2, 1e-5, 1e5))
    middle, mean, deviation, trend = (each[trend > 0] for each in (middle, mean, deviation, trend))
    skewness = moments.skewness(n_cells)[middle]

    excess = np.log(deviation / trend)
    scatter = fit_line(mean, np.abs(excess - fit_line(mean, excess)[1]))[1]
    scores = excess * scatter[0] / scatter, skewness - lowess(mean, skewness)
    with np.errstate(divide="ignore"):
        evidence = -np.log(_p_values(scores[0])) - np.log(_p_values(scores[1]))
    # The empirical Brown method (Poole et al. 2016).
    variance = 8 + 2 * max(np.cov(_surprise(deviation), _surprise(skewness))[0, 1], 0)
    p = special.chdtrc(32 / variance, 16 * evidence / variance)
    return Candidates(genes[middle], mean, *scores, p)


def _p_values(scores: np.ndarray) -> np.ndarray:
    """Two-sided, from the scores that lie within Tukey's fences."""
    ordered, half = np.sort(scores), (len(scores) + 1) // 2
    lower, upper = np.median(ordered[:half]), np.median(ordered[-half:])
    fence = 1.5 * (upper - lower)
    inliers = scores[(lower - fence <= scores) & (scores <= upper + fence)]
    spread = max(inliers.std(ddof=2), 1e-100)
    return 2 * special.stdtr(len(inliers) - 2, -np.abs(scores - inliers.mean()) / spread)


def _surprise(values: np.ndarray) -> np.ndarray:
    return -2 * np.log(np.searchsorted(np.sort(values), values, "right") / len(values))
