"""Draws the cells and the genes that are fitted one by one."""

from dataclasses import dataclass

import numpy as np

N_POINTS = 512


@dataclass(frozen=True)
class RandomDraws:
    """Every sample draws from the same seed, so its model does not depend on the other samples."""

    n_cells: int
    n_genes: int
    seed: int

    def cells(self, members: np.ndarray) -> np.ndarray:
        if len(members) <= self.n_cells:
            return members
        rng = np.random.default_rng([self.seed, 0])
        return np.sort(rng.choice(members, self.n_cells, replace=False))

    def genes(self, candidates: np.ndarray, abundances: np.ndarray) -> np.ndarray:
        """Evenly over the range of abundance, in the order drawn."""
        if len(candidates) <= self.n_genes:
            return candidates
        # The order of exponential waiting times is that of weighted draws without replacement.
        waits = np.random.default_rng([self.seed, 1]).exponential(size=len(candidates))
        return candidates[np.argsort(waits * _density(abundances))[: self.n_genes]]


def _density(values: np.ndarray) -> np.ndarray:
    """A Gaussian kernel estimate at the values themselves, up to a factor."""
    if np.ptp(values) == 0:
        return np.ones(len(values))
    deviation, quartiles = values.std(ddof=1), np.ptp(np.quantile(values, [0.25, 0.75]))
    bandwidth = 1.06 * min(deviation, quartiles / 1.34 or deviation) * len(values) ** -0.2
    points, spacing = np.linspace(values.min(), values.max(), N_POINTS, retstep=True)
    places = (values - points[0]) / spacing
    left = np.minimum(places.astype(np.intp), N_POINTS - 2)
    shares = places - left
    masses = np.bincount(left, 1 - shares, N_POINTS) + np.bincount(left + 1, shares, N_POINTS)
    kernel = np.exp(-0.5 * (np.arange(1 - N_POINTS, N_POINTS) * spacing / bandwidth) ** 2)
    return np.interp(values, points, np.convolve(kernel, masses, "valid"))
