"""Weights that give every stretch of the genes' means the same say in a trend."""

import numpy as np

from gpunorm.stats.density import density


def density_weights(means: np.ndarray) -> np.ndarray:
    """The inverse of a Gaussian kernel estimate on R's grid, scaled to average 1."""
    low, high = means.min(), means.max()
    if np.isclose(low, high, rtol=1e-9, atol=0):
        return np.ones(len(means))
    weights = 1 / np.interp(means, *density(means, 0))
    return weights / weights.mean()


def weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Where the weights up to a value are exactly half, its mean with the next."""
    order = np.argsort(values, kind="stable")
    cumulated = np.cumsum(weights[order])
    half = cumulated[-1] / 2
    reaching, passing = np.searchsorted(cumulated, half), np.searchsorted(cumulated, half, "right")
    return float(values[order[[reaching, passing]]].mean())
