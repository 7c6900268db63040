"""The distance to the median (Kolodziejczyk et al. 2015): scran's `DM`."""

import numpy as np
from scipy.ndimage import median_filter

WINDOW = 51


def distance_to_median(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """log10 of each gene's squared coefficient of variation, less the median of those of like
    mean. NaN for a gene that does not vary."""
    used = np.flatnonzero((means > 0) & (variances > 0))
    used = used[np.argsort(means[used], kind="stable")]
    logs = np.log10(variances[used] / means[used] ** 2)
    distances = np.full(len(means), np.nan)
    distances[used] = logs - _running_median(logs)
    return distances


def _running_median(values: np.ndarray) -> np.ndarray:
    """Towards either end the window shrinks, and the last value follows Tukey's rule."""
    half = min(WINDOW, len(values) - 1) // 2
    if half < 1:
        return values
    inner = values.copy()
    inner[half:-half] = median_filter(values, 2 * half + 1)[half:-half]
    smooth = inner.copy()
    ends = (inner, smooth), (inner[::-1], smooth[::-1])
    for source, target in ends:
        target[1:half] = [np.median(source[: 2 * place + 1]) for place in range(1, half)]
    for source, target in ends:
        target[0] = np.median([source[0], target[1], 3 * target[1] - 2 * target[2]])
    return smooth
