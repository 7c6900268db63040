"""Groups genes by slope, around medoids that CLARA finds (Kaufman and Rousseeuw 1990).

Clusters of even size have two equally good medoids, and rounding decides. Sums therefore run along
the first axis, which NumPy adds in order.
"""

from collections.abc import Iterator

import numpy as np

from gpunorm.stats.density import density_mode

SMALLEST_GROUP = 100
N_ROUNDS = 5
MOST_SKEWNESS = 0.5


def slope_groups(slopes: np.ndarray, k: int) -> list[np.ndarray]:
    """The genes of at most k groups."""
    medoids = clara(slopes, k)
    nearest = np.abs(slopes[:, None] - medoids).argmin(axis=1)
    in_order = list(dict.fromkeys(nearest.tolist()))
    groups = [np.flatnonzero(nearest == medoid) for medoid in in_order]
    medoids = medoids[in_order]
    while len(groups[smallest := np.argmin([len(group) for group in groups])]) < SMALLEST_GROUP:
        members, medoid = groups.pop(smallest), medoids[smallest]
        medoids = np.delete(medoids, smallest)
        host = np.abs(medoids - medoid).argmin()
        groups[host] = np.concatenate([groups[host], members])
    return groups


def typical_genes(slopes: np.ndarray, group: np.ndarray) -> tuple[float, np.ndarray]:
    """A group's typical slope, and the quarter of its genes that are nearest to it."""
    own = slopes[group]
    deviations = own - own.mean()
    is_skewed = abs(np.mean(deviations**3)) > MOST_SKEWNESS * np.mean(deviations**2) ** 1.5
    target = density_mode(own, 0) if is_skewed else float(own.mean())
    return target, group[np.argsort(np.abs(own - target), kind="stable")[: -(-len(group) // 4)]]


def clara(slopes: np.ndarray, k: int) -> np.ndarray:
    """The slopes of the best medoids of several samples."""
    draws = _draws(len(slopes))
    best, least = np.empty(0, np.intp), np.inf
    for _ in range(N_ROUNDS):
        drawn = set(best.tolist())
        while len(drawn) < min(40 + 2 * k, len(slopes)):
            drawn.add(next(draws))
        sample = np.array(sorted(drawn))
        distances = np.abs(slopes[sample, None] - slopes[sample])
        medoids = sample[_swapped(distances, _built(distances, k))]
        total = np.abs(slopes[medoids, None] - slopes).min(axis=0).cumsum()[-1]
        if total < least:
            best, least = medoids, total
    return slopes[best]


def _draws(n_genes: int) -> Iterator[int]:
    state = 0
    while True:
        state = (5761 * state + 999) % 65536
        yield n_genes * state // 65536


def _built(distances: np.ndarray, k: int) -> np.ndarray:
    is_medoid = np.zeros(len(distances), bool)
    current = np.full(len(distances), 1.1 * distances.max() + 1)
    for _ in range(k):
        gains = np.where(is_medoid, -1, np.maximum(current[:, None] - distances, 0).sum(axis=0))
        chosen = np.flatnonzero(gains == gains.max())[-1]
        is_medoid[chosen] = True
        current = np.minimum(current, distances[chosen])
    return is_medoid


def _swapped(distances: np.ndarray, is_medoid: np.ndarray) -> np.ndarray:
    seen = set()  # rounding could make a tie look like a gain in both directions
    while is_medoid.sum() > 1 and is_medoid.tobytes() not in seen:
        seen.add(is_medoid.tobytes())
        medoids, others = np.flatnonzero(is_medoid), np.flatnonzero(~is_medoid)
        current = distances[:, medoids].min(axis=1, keepdims=True)
        is_nearest = distances[:, medoids] == current
        is_alone = is_nearest.sum(axis=1, keepdims=True) == 1
        changes = (distances[:, others] - current)[:, :, None]
        terms = np.where(is_nearest[:, None], changes * is_alone[:, None], np.minimum(changes, 0))
        scores = np.ascontiguousarray(terms).sum(axis=0)
        if scores.min() >= 0:
            break
        entering, leaving = divmod(int(scores.argmin()), len(medoids))
        is_medoid[others[entering]], is_medoid[medoids[leaving]] = True, False
    return is_medoid
