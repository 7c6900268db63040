"""k-means on a sample's component scores, which are few enough for the host."""

import numpy as np
import scipy.sparse

from gpunorm.device import Array

MOST_ITERATIONS = 25


def fit_centres(points: np.ndarray, n_centres: int, rng: np.random.Generator) -> np.ndarray:
    """At most `n_centres` centres: fewer where the points do not differ enough."""
    centres, labels = _spread_centres(points, n_centres, rng), np.empty(0)
    for _ in range(MOST_ITERATIONS):
        previous, labels = labels, nearest_centre(points, centres)
        if np.array_equal(labels, previous):
            break
        members = scipy.sparse.csc_array((np.ones(len(labels)), labels, np.arange(len(labels) + 1)))
        sizes = np.bincount(labels)
        centres = (members @ points)[sizes > 0] / sizes[sizes > 0, None]
    return centres


def nearest_centre(points: Array, centres: Array) -> Array:
    return (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)


def _spread_centres(points: np.ndarray, n_centres: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007): the best of a few draws for each centre."""
    lengths = (points**2).sum(axis=1)

    def squared_distances(to: np.ndarray) -> np.ndarray:
        return np.maximum(lengths[to, None] + lengths - 2 * points[to] @ points.T, 0)

    chosen = list(rng.integers(len(points), size=1))
    nearest = squared_distances(np.array(chosen))[0]
    # Cells that are copies of one profile differ by rounding alone.
    while len(chosen) < n_centres and nearest.mean() > 1e-12:
        draws = rng.choice(len(points), size=4, p=nearest / nearest.sum())
        outcomes = np.minimum(nearest, squared_distances(draws))
        best = np.argmin(outcomes.sum(axis=1))
        chosen.append(draws[best])
        nearest = outcomes[best]
    return points[chosen]
