"""Smoothers: robust local regression, and kernel estimates of a density."""

from collections.abc import Callable
from math import prod

import numpy as np
from numpy.polynomial.hermite_e import hermeval

SPAN, N_ANCHORS, N_FITS = 0.3, 200, 4
NEGLIGIBLE = 1e-7


# Robust local regression (Cleveland 1979), in which weights also count towards the span.


def weighted_lowess(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fitted values, for ascending x. Lines are fitted at anchors, and joined."""
    anchors = _anchors(x)
    radii = [_radius(np.abs(x - anchor), weights) for anchor in anchors]
    robust = weights
    for _ in range(N_FITS):
        heights = [_height(x - at, y, robust, r) for at, r in zip(anchors, radii, strict=True)]
        fitted = np.interp(x, anchors, heights)
        errors = np.abs(y - fitted)
        limit = 6 * weighted_median(errors, weights)
        if limit <= NEGLIGIBLE * errors.mean():
            break
        robust = weights * (1 - np.minimum(errors / limit, 1) ** 2) ** 2
    return fitted


def _anchors(x: np.ndarray) -> np.ndarray:
    if len(x) <= N_ANCHORS:
        return np.unique(x)
    # A wide gap gets an anchor anyway, so the others are spread over what is left.
    without_largest = np.cumsum(np.sort(np.diff(x)))[::-1][:N_ANCHORS]
    spacing = np.min(without_largest / np.arange(N_ANCHORS, 0, -1))
    anchors = [x[0]]
    for value in x.tolist():
        if value - anchors[-1] > spacing:
            anchors.append(value)
    return np.unique([*anchors, x[-1]])


def _radius(distances: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(distances, kind="stable")
    cumulated = np.cumsum(weights[order])
    return float(distances[order[np.searchsorted(cumulated, SPAN * cumulated[-1])]])


def _height(offsets: np.ndarray, y: np.ndarray, weights: np.ndarray, radius: float) -> float:
    """That of the local line, at an offset of 0."""
    near = np.abs(offsets) <= radius
    offsets, y, weights = offsets[near], y[near], weights[near]
    if radius >= NEGLIGIBLE:
        weights = weights * (1 - (np.abs(offsets) / radius) ** 3) ** 3
    if not weights.any():  # among few genes, all that are near can be outliers
        return float(np.median(y))
    centre, level = np.average(offsets, weights=weights), np.average(y, weights=weights)
    spread = weights @ (offsets - centre) ** 2
    if radius < NEGLIGIBLE or spread < NEGLIGIBLE:
        return float(level)
    return float(level - centre * (weights @ ((offsets - centre) * (y - level))) / spread)


# Robust local lines on ascending abscissae (Cleveland 1979), evaluated at anchors.


LINNORM_SPAN = 0.3
N_PASSES = 4
LINNORM_ANCHORS = 200


def lowess(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """As R's `lowess`."""
    reach = np.searchsorted(t, t + 0.01 * (t[-1] - t[0]), "right") - 1
    anchors = _linnorm_anchors(np.maximum(reach, np.arange(len(t)) + 1))
    nearest = max(int(LINNORM_SPAN * len(t) + 1e-7), 2) - 1
    radii = np.array([np.partition(np.abs(t - at), nearest)[nearest] for at in t[anchors]])

    def taper(ratios: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.where(ratios <= 0.001, 1, np.where(ratios > 0.999, 0, weights))

    return _smooth(t, y, np.ones(len(t)), anchors, radii, np.median, taper)


def linnorm_lowess(t: np.ndarray, y: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """As limma's `weightedLowess`."""
    spacing = 0.0
    if len(t) > LINNORM_ANCHORS:
        without_largest = np.cumsum(np.sort(np.diff(t)))[::-1][:LINNORM_ANCHORS]
        spacing = (without_largest / np.arange(LINNORM_ANCHORS, 0, -1)).min()
    anchors = _linnorm_anchors(np.searchsorted(t, t + spacing, "right"))

    def quantile(values: np.ndarray, share: float) -> float:
        order = np.argsort(values, kind="stable")
        enclosed = np.cumsum(prior[order])
        return values[order[np.searchsorted(enclosed, share * enclosed[-1], "right")]]

    radii = np.array([quantile(np.abs(t - at), LINNORM_SPAN) for at in t[anchors]])
    return _smooth(t, y, prior, anchors, radii, lambda errors: quantile(errors, 0.5), _cut_off)


def _cut_off(ratios: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.where(ratios < 1, weights, 0)


def _linnorm_anchors(successors: np.ndarray) -> np.ndarray:
    anchors, last = [0], len(successors) - 1
    while anchors[-1] < last:
        anchors.append(min(successors[anchors[-1]], last))
    return np.array(anchors)


def _smooth(
    t: np.ndarray,
    y: np.ndarray,
    prior: np.ndarray,
    anchors: np.ndarray,
    radii: np.ndarray,
    typical: Callable[[np.ndarray], float],
    taper: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    offsets = t - t[anchors, None]
    ratios = np.minimum(np.abs(offsets) / np.maximum(radii, 1e-300)[:, None], 1)
    falling = 1 - ratios * ratios * ratios
    near = taper(ratios, falling * falling * falling)
    near_linear = near * offsets
    near_square = near_linear * offsets
    weights = prior
    for _ in range(N_PASSES):
        with np.errstate(divide="ignore", invalid="ignore"):
            total = near @ weights
            centre, level = near_linear @ weights / total, near @ (weights * y) / total
            variance = near_square @ weights / total - centre**2
            slope = (near_linear @ (weights * y) / total - centre * level) / variance
            has_spread = variance > (NEGLIGIBLE * (t[-1] - t[0])) ** 2
            at_anchors = np.where(has_spread, level - slope * centre, level)
        fit = np.interp(t, t[anchors], np.where(total > 0, at_anchors, y[anchors]))
        errors = np.abs(y - fit)
        limit = 6 * typical(errors)
        if limit <= NEGLIGIBLE * errors.mean():
            break
        weights = prior * taper(errors / limit, (1 - (errors / limit) ** 2) ** 2)
    return fit


# The mode of a sample, by a Gaussian kernel estimate that is binned as R's `density` bins it.


N_POINTS = 512
#: The nodes reach this many bandwidths beyond the points at which the estimate is read.
NODE_MARGIN = 4


def density_mode(values: np.ndarray, margin: float) -> float:
    """The highest of 512 points that span the finite `values` and `margin` bandwidths more."""
    values = np.asarray(values, np.float64)
    low, high = values.min(), values.max()
    if low == high:
        return float(low)
    points, heights = density(values, margin)
    return float(points[np.argmax(heights)])


def density(values: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Those points, and the estimate at them up to a constant. The values must differ."""
    low, high, bandwidth = values.min(), values.max(), _bandwidth(values)
    points = np.linspace(low - margin * bandwidth, high + margin * bandwidth, N_POINTS)
    first, last = points[0] - NODE_MARGIN * bandwidth, points[-1] + NODE_MARGIN * bandwidth

    places = (values - first) / (last - first) * (N_POINTS - 1)
    left = np.minimum(places.astype(np.intp), N_POINTS - 2)
    shares = places - left
    masses = np.bincount(left, 1 - shares, N_POINTS) + np.bincount(left + 1, shares, N_POINTS)

    # Slightly less than the nodes' true spacing, as in R 4.2.
    spacing = 2 * (last - first) / (2 * N_POINTS - 1)
    kernel = np.exp(-0.5 * (np.arange(1 - N_POINTS, N_POINTS) * spacing / bandwidth) ** 2)
    heights = np.convolve(kernel, masses, "valid")
    return points, np.interp(points, np.linspace(first, last, N_POINTS), heights)


def _bandwidth(values: np.ndarray) -> float:
    """Silverman's rule of thumb."""
    lower, upper = np.quantile(values, [0.25, 0.75])
    deviation = values.std(ddof=1)
    spread = min(deviation, (upper - lower) / 1.34) if upper > lower else deviation
    return float(0.9 * spread * len(values) ** -0.2)


# Weights that give every stretch of the genes' means the same say in a trend.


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


# Sheather and Jones's (1991) bandwidth, binned and solved as loosely as R's `bw.SJ`.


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
