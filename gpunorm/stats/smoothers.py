"""Smooth curves: R's local regression and kernel densities, and polynomials in a cell's size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import mul
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from gpunorm.device import Array

#: The share of the points that a local line sees, the lines that limma aims for, and the refits.
SPAN, N_ANCHORS, N_FITS = 0.3, 200, 4
NEGLIGIBLE = 1e-7
#: A density is read at so many points. Its nodes reach so many bandwidths beyond them.
N_POINTS, NODE_MARGIN = 512, 4
#: These belong to `sheather_jones`.
N_BINS, MOST_WIDENINGS = 1000, 100
#: Above this mean count a gene has few zeros, and the two parts of a split would cancel in float32.
LARGEST_SPLIT_MEAN = 2.0


def lowess(x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """The fitted values of a robust local regression (Cleveland 1979), for ascending x.

    Lines are fitted at anchors, and joined. It is R's `lowess`; or with weights, which also count
    towards the span, limma's `weightedLowess`.
    """
    is_plain, weights = weights is None, np.ones(len(x)) if weights is None else weights
    anchors, radii = _windows_of_r(x) if is_plain else _windows_of_limma(x, weights)
    taper = _taper_of_r if is_plain else _taper
    offsets, radii = x - anchors[:, None], radii[:, None]
    in_window = np.abs(offsets) <= radii
    near = in_window * taper(np.abs(offsets) / np.where(radii < NEGLIGIBLE, np.inf, radii), 3)
    near_linear = near * offsets
    near_square, robust = near_linear * offsets, weights
    for _ in range(N_FITS):
        with np.errstate(divide="ignore", invalid="ignore"):
            total = near @ robust
            centre, level = near_linear @ robust / total, near @ (robust * y) / total
            spread = near_square @ robust - total * centre**2
            slope = (near_linear @ (robust * y) - total * centre * level) / spread
            heights = np.where(spread < NEGLIGIBLE, level, level - slope * centre)
        for i in np.flatnonzero(total == 0):  # among few genes, all that are near can be outliers
            heights[i] = y[x.searchsorted(anchors[i])] if is_plain else np.median(y[in_window[i]])
        fitted = np.interp(x, anchors, heights)
        errors = np.abs(y - fitted)
        limit = 6 * weighted_median(errors, weights)
        if limit <= NEGLIGIBLE * errors.mean():
            break
        robust = weights * taper(errors / limit, 2)
    return fitted


def _windows_of_r(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Anchors that lie about 1% of the range apart, and the radius of the span around each."""
    reach = np.searchsorted(x, x + 0.01 * (x[-1] - x[0]), "right") - 1
    anchors = _anchors(x, np.maximum(reach, np.arange(len(x)) + 1))
    nearest = max(int(SPAN * len(x) + 1e-7), 2) - 1
    return anchors, np.array([np.partition(np.abs(x - at), nearest)[nearest] for at in anchors])


def _windows_of_limma(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """About `N_ANCHORS` anchors, and around each the radius that holds the span's weight."""
    spacing = 0.0
    if len(x) > N_ANCHORS:  # a wide gap gets an anchor anyway, so the others share what is left
        without_largest = np.cumsum(np.sort(np.diff(x)))[::-1][:N_ANCHORS]
        spacing = np.min(without_largest / np.arange(N_ANCHORS, 0, -1))
    anchors = _anchors(x, np.searchsorted(x, x + spacing, "right"))
    return anchors, np.array([_quantiles(np.abs(x - at), weights, SPAN)[0] for at in anchors])


def _anchors(x: np.ndarray, successors: np.ndarray) -> np.ndarray:
    places, last = [0], len(x) - 1
    while places[-1] < last:
        places.append(min(successors[places[-1]], last))
    return np.unique(x[places])


def _taper(ratios: np.ndarray, power: int) -> np.ndarray:
    """Weights that fall from 1 to 0 as the ratios go to 1: the bisquare, or the tricube."""
    falling = 1 - reduce(mul, [np.minimum(ratios, 1)] * power)  # `** 3` is far slower
    return reduce(mul, [falling] * power)


def _taper_of_r(ratios: np.ndarray, power: int) -> np.ndarray:
    return np.where(ratios <= 0.001, 1, np.where(ratios > 0.999, 0, _taper(ratios, power)))


def weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """The median by weight. Where a value ends exactly half, it is averaged with the next."""
    return float(_quantiles(values, weights, 0.5).mean())


def _quantiles(values: np.ndarray, weights: np.ndarray, share: float) -> np.ndarray:
    """The values at which the weight first reaches the share, and first passes it."""
    order = np.argsort(values, kind="stable")
    cumulated = np.cumsum(weights[order])
    wanted = share * cumulated[-1]
    return values[order[[cumulated.searchsorted(wanted), cumulated.searchsorted(wanted, "right")]]]


def density_mode(values: np.ndarray, margin: float) -> float:
    """The commonest of the finite `values`: the point at which their `density` is highest."""
    values = np.asarray(values, np.float64)
    if values.min() == values.max():
        return float(values[0])
    points, heights = density(values, margin)
    return float(points[np.argmax(heights)])


def density(values: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Points that span the values and `margin` bandwidths more, and a Gaussian kernel estimate at
    them, up to a constant. It is binned as by R's `density`. The values must differ."""
    low, high, bandwidth = values.min(), values.max(), _bandwidth(values, 0.9)
    points = np.linspace(low - margin * bandwidth, high + margin * bandwidth, N_POINTS)
    first, last = points[0] - NODE_MARGIN * bandwidth, points[-1] + NODE_MARGIN * bandwidth
    places = (values - first) / (last - first) * (N_POINTS - 1)
    # Slightly less than the nodes' true spacing, as in R 4.2.
    heights = _smeared(places, 2 * (last - first) / (2 * N_POINTS - 1), bandwidth)
    return points, np.interp(points, np.linspace(first, last, N_POINTS), heights)


def density_at_values(values: np.ndarray) -> np.ndarray:
    """A Gaussian kernel estimate at the values themselves, up to a factor."""
    if np.ptp(values) == 0:
        return np.ones(len(values))
    points, spacing = np.linspace(values.min(), values.max(), N_POINTS, retstep=True)
    heights = _smeared((values - points[0]) / spacing, spacing, _bandwidth(values, 1.06))
    return np.interp(values, points, heights)


def _smeared(places: np.ndarray, spacing: float, bandwidth: float) -> np.ndarray:
    """The estimate at evenly spaced nodes, of which the nearest two share each place's mass."""
    left = np.minimum(places.astype(np.intp), N_POINTS - 2)
    shares = places - left
    masses = np.bincount(left, 1 - shares, N_POINTS) + np.bincount(left + 1, shares, N_POINTS)
    kernel = np.exp(-0.5 * (np.arange(1 - N_POINTS, N_POINTS) * spacing / bandwidth) ** 2)
    return np.convolve(kernel, masses, "valid")


def _bandwidth(values: np.ndarray, factor: float) -> float:
    """The rule of thumb: Silverman's with a factor of 0.9, and Scott's with 1.06."""
    deviation, quartiles = values.std(ddof=1), np.ptp(np.quantile(values, [0.25, 0.75]))
    return float(factor * min(deviation, quartiles / 1.34 or deviation) * len(values) ** -0.2)


def density_weights(means: np.ndarray) -> np.ndarray:
    """Weights that give every stretch of the genes' means the same say in a trend, averaging 1."""
    if np.isclose(means.min(), means.max(), rtol=1e-9, atol=0):
        return np.ones(len(means))
    weights = 1 / np.interp(means, *density(means, 0))
    return weights / weights.mean()


def sheather_jones(values: np.ndarray) -> float:
    """Sheather and Jones's (1991) bandwidth, binned and solved as loosely as by R's `bw.SJ`.

    Where their rule has no solution, as with many ties, it is that of a normal distribution.
    """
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


@dataclass(frozen=True)
class DepthNodes:
    """Nodes for smooth functions of a cell's size, as Chebyshev polynomials in its logarithm.

    The residuals of zero counts are such functions. So they have a low rank, as a `Split` needs,
    and a sum of them over any number of cells is a weighted sum over a few tens of nodes.
    """

    centre: float
    radius: float
    n_nodes: int

    @classmethod
    def of(cls, sizes: np.ndarray, error: float = 1e-7) -> "DepthNodes":
        low, high = np.log([sizes[sizes > 0].min(), sizes.max()])
        radius = max((high - low) / 2, 0.1)
        # The negative binomial's terms are analytic up to a distance of pi from the real axis.
        needed = -np.log(error) / np.arcsinh(np.pi / radius)
        return cls((low + high) / 2, radius, int(needed) + 2)

    @property
    def sizes(self) -> np.ndarray:
        return np.exp(self.centre + self.radius * np.cos(self._angles))

    @property
    def to_coefficients(self) -> np.ndarray:
        """Polynomials x nodes: turns a function's values at the nodes into its coefficients."""
        degrees = np.arange(self.n_nodes)[:, None]
        return np.cos(degrees * self._angles) * np.where(degrees > 0, 2, 1) / self.n_nodes

    def polynomials(self, xp: Any, sizes: Array) -> Array:
        """The polynomials' values at each cell's size, as cells x polynomials."""
        position = (xp.log(xp.maximum(sizes, 1e-300)) - self.centre) / self.radius
        return xp.cos(xp.arccos(xp.clip(position, -1, 1))[:, None] * xp.arange(self.n_nodes))

    @property
    def _angles(self) -> np.ndarray:
        return np.pi * (np.arange(self.n_nodes) + 0.5) / self.n_nodes
