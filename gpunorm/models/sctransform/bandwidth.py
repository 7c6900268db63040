"""Sheather and Jones's (1991) bandwidth, binned and solved as loosely as R's `bw.SJ`."""

from collections.abc import Callable
from math import prod

import numpy as np
from numpy.polynomial.hermite_e import hermeval

N_BINS, MOST_WIDENINGS = 1000, 100


def sheather_jones(values: np.ndarray) -> float:
    """Where the rule has no solution, as with many ties, that of a normal distribution."""
    n_values, width = len(values), 1.01 * np.ptp(values) / N_BINS
    if width < 1e-12:
        return 1.0  # any will do for equal values
    bins = np.trunc(values / width).astype(np.int64)
    masses = np.bincount(bins - bins.min()).astype(np.float64)
    pairs = np.correlate(masses, masses, "full")[len(masses) - 1 :]
    pairs[1:] *= 2

    def derivative(order: int, pilot: float) -> float:
        """The mean derivative of that order of the density, at the values."""
        u = width * np.arange(len(pairs)) / pilot
        total = pairs @ (hermeval(u, [0] * order + [1]) * np.exp(-(u**2) / 2))
        return total / (n_values * (n_values - 1) * pilot ** (order + 1) * np.sqrt(2 * np.pi))

    deviation, quartiles = values.std(ddof=1), np.ptp(np.quantile(values, [0.25, 0.75]))
    spread = min(deviation, quartiles / 1.349) if quartiles > 1e-12 else deviation
    normal = 1.144 * spread * n_values**-0.2
    fourth = derivative(4, 1.24 * spread * n_values ** (-1 / 7))
    sixth = derivative(6, 1.23 * spread * n_values ** (-1 / 9))
    if not fourth > 0 > sixth:
        return float(normal)
    factor = 1.357 * (fourth / -sixth) ** (1 / 7)

    def excess(h: float) -> float:
        roughness = max(derivative(4, factor * h ** (5 / 7)), 1e-300)
        return (2 * np.sqrt(np.pi) * n_values * roughness) ** -0.2 - h

    low, high = normal / 10, normal
    for attempt in range(MOST_WIDENINGS):
        if excess(low) * excess(high) <= 0:
            return _root(excess, low, high, low / 10)
        low, high = (low / 1.2, high) if attempt % 2 else (low, high * 1.2)
    return float(normal)


def _root(function: Callable[[float], float], low: float, high: float, tolerance: float) -> float:
    """Brent's method, which bisects unless interpolation halves the last step.

    SciPy's looks at the step before that. At so loose a tolerance it can then stop 1% away from R,
    which changes the outliers, and through them some thetas by 7%.
    """
    values = {low: function(low), high: function(high)}
    last, best, opposite = low, high, low
    while True:
        stride = abs(best - last)
        if abs(values[opposite]) < abs(values[best]):
            last, best, opposite = best, opposite, best
        if abs(step := (opposite - best) / 2) <= tolerance / 2 or values[best] == 0:
            return float(best)
        if stride >= tolerance / 2 and abs(values[last]) > abs(values[best]):
            points = {values[each]: each for each in (last, best, opposite)}
            # Lagrange's polynomial through the inverse function, at 0.
            guess = sum(x * prod(w / (w - v) for w in points if w != v) for v, x in points.items())
            most = min(1.5 * abs(step) - tolerance / 4, stride / 2)
            if 0 <= (guess - best) * np.sign(step) < most:
                step = guess - best
        last, best = best, best + np.copysign(max(abs(step), tolerance / 2), step)
        values[best] = function(best)
        if (values[best] > 0) == (values[opposite] > 0):
            opposite = last
