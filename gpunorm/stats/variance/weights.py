"""Weights that give every stretch of the genes' means the same say in a trend."""

import numpy as np

from gpunorm.stats.density import N_POINTS, NODE_MARGIN, _bandwidth


def density_weights(means: np.ndarray) -> np.ndarray:
    """The inverse of a Gaussian kernel estimate on R's grid, scaled to average 1."""
    low, high = means.min(), means.max()
    if np.isclose(low, high, rtol=1e-9, atol=0):
        return np.ones(len(means))
    bandwidth = _bandwidth(means)
    first, last = low - NODE_MARGIN * bandwidth, high + NODE_MARGIN * bandwidth

    places = (means - first) / (last - first) * (N_POINTS - 1)
    left = np.minimum(places.astype(np.intp), N_POINTS - 2)
    shares = places - left
    masses = np.bincount(left, 1 - shares, N_POINTS) + np.bincount(left + 1, shares, N_POINTS)

    # Slightly less than the nodes' true spacing, as in R 4.2.
    spacing = 2 * (last - first) / (2 * N_POINTS - 1)
    kernel = np.exp(-0.5 * (np.arange(1 - N_POINTS, N_POINTS) * spacing / bandwidth) ** 2)
    points = np.linspace(low, high, N_POINTS)
    at_nodes = np.convolve(kernel, masses, "valid")
    at_points = np.interp(points, np.linspace(first, last, N_POINTS), at_nodes)
    weights = 1 / np.interp(means, points, at_points)
    return weights / weights.mean()


def weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Where the weights up to a value are exactly half, its mean with the next."""
    order = np.argsort(values, kind="stable")
    cumulated = np.cumsum(weights[order])
    half = cumulated[-1] / 2
    reaching, passing = np.searchsorted(cumulated, half), np.searchsorted(cumulated, half, "right")
    return float(values[order[[reaching, passing]]].mean())
