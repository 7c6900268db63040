"""Robust local regression (Cleveland 1979), in which weights also count towards the span."""

import numpy as np

from gpunorm.stats.variance.weights import weighted_median

SPAN, N_ANCHORS, N_FITS = 0.3, 200, 4
NEGLIGIBLE = 1e-7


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
