"""Smooth functions of a cell's size, as Chebyshev polynomials in its logarithm.

The residuals of zero counts are such functions. So they have a low rank, as a `Split` needs, and a
sum of them over any number of cells is a weighted sum over a few tens of nodes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.device import Array

#: Above this mean count a gene has few zeros, and the two parts of a split would cancel in float32.
LARGEST_SPLIT_MEAN = 2.0


@dataclass(frozen=True)
class DepthNodes:
    """The nodes of interpolation over a range of log sizes."""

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
