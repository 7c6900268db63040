"""Robust local lines on ascending abscissae (Cleveland 1979), evaluated at anchors."""

from collections.abc import Callable

import numpy as np

SPAN = 0.3
N_PASSES = 4
N_ANCHORS = 200
NEGLIGIBLE = 1e-7


def lowess(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """As R's `lowess`."""
    reach = np.searchsorted(t, t + 0.01 * (t[-1] - t[0]), "right") - 1
    anchors = _anchors(np.maximum(reach, np.arange(len(t)) + 1))
    nearest = max(int(SPAN * len(t) + 1e-7), 2) - 1
    radii = np.array([np.partition(np.abs(t - at), nearest)[nearest] for at in t[anchors]])

    def taper(ratios: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.where(ratios <= 0.001, 1, np.where(ratios > 0.999, 0, weights))

    return _smooth(t, y, np.ones(len(t)), anchors, radii, np.median, taper)


def weighted_lowess(t: np.ndarray, y: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """As limma's `weightedLowess`."""
    spacing = 0.0
    if len(t) > N_ANCHORS:
        without_largest = np.cumsum(np.sort(np.diff(t)))[::-1][:N_ANCHORS]
        spacing = (without_largest / np.arange(N_ANCHORS, 0, -1)).min()
    anchors = _anchors(np.searchsorted(t, t + spacing, "right"))

    def quantile(values: np.ndarray, share: float) -> float:
        order = np.argsort(values, kind="stable")
        enclosed = np.cumsum(prior[order])
        return values[order[np.searchsorted(enclosed, share * enclosed[-1], "right")]]

    radii = np.array([quantile(np.abs(t - at), SPAN) for at in t[anchors]])
    return _smooth(t, y, prior, anchors, radii, lambda errors: quantile(errors, 0.5), _cut_off)


def _cut_off(ratios: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.where(ratios < 1, weights, 0)


def _anchors(successors: np.ndarray) -> np.ndarray:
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
