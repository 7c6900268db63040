"""Chooses lambda: the scale at which log(1 + lambda x share) has the evenest spread, least skew."""

import numpy as np

from gpunorm.models.linnorm.shares import Moments, Shares
from gpunorm.models.linnorm.stability import fit_line

MOST_WIDENINGS = 4
TRIALS_PER_PASS = 7


def upper_scale(shares: Shares) -> float:
    """The scale at which the non-zeros of the least expressed 5% of the genes average 1."""
    seen = np.flatnonzero(shares.detections)
    sums, detections = shares.sums[seen], shares.detections[seen]
    n_lowest = int(0.05 * shares.counts.genes.sum()) + 1
    lowest = np.argsort(sums / detections, kind="stable")[:n_lowest]
    return float(detections[lowest].sum() / sums[lowest].sum())


def objective(moments: Moments) -> float:
    slope = fit_line(moments.mean, moments.deviation(moments.count))[0]
    first, last = fit_line(moments.mean, moments.skewness(moments.count))[1][[0, -1]]
    height = abs(first + last) / 2
    if first * last < 0:
        height = (first**2 + last**2) / (2 * abs(first) + 2 * abs(last))
    return float((1 + np.log1p(abs(slope))) ** 2 + (1 + np.log1p(height)) ** 2)


def best_scale(shares: Shares, stable: np.ndarray, upper: float) -> float:
    """The whole number that minimizes the objective, or `upper` if that lies at an end."""
    known: dict[int, float] = {}

    def least_of(trials: np.ndarray) -> int:
        new = sorted(set(np.rint(trials).astype(int).tolist()) - known.keys())
        known.update(zip(new, map(objective, shares.log1p_moments(stable, new)), strict=True))
        return min(known, key=known.__getitem__)

    low, high = 1, max(round(upper), 2)
    for _ in range(MOST_WIDENINGS + 1):
        best = least_of(np.geomspace(low, high, TRIALS_PER_PASS + 2))
        while True:
            below = max((trial for trial in known if trial < best), default=best - 1)
            above = min((trial for trial in known if trial > best), default=best + 1)
            if above - below == 2:
                break
            ends = max(below, 1), min(above, high)
            inside = np.geomspace(*ends, TRIALS_PER_PASS + 1)
            beside = np.clip([best - 1, best + 1], *ends)
            best = least_of(np.concatenate([inside, beside]))
        if best < high:
            return float(best) if best > 1 else upper
        low, high = high, 10 * high
    return upper
