"""The mode of a sample, by a Gaussian kernel estimate that is binned as R's `density` bins it."""

import numpy as np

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
