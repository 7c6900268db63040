"""Smooth functions of a cell's total, as polynomials in its logarithm.

A sum of such a function over the cells is a weighted sum over a few tens of nodes. So a step of a
gene's fit costs the same for any number of cells.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.device import Array


@dataclass(frozen=True)
class DepthNodes:
    """Chebyshev's, for the range of log totals."""

    centre: float
    radius: float
    n_nodes: int

    @classmethod
    def of(cls, sizes: np.ndarray, error: float) -> "DepthNodes":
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
        """Cells x polynomials."""
        position = (xp.log(xp.maximum(sizes, 1e-300)) - self.centre) / self.radius
        return xp.cos(xp.arccos(xp.clip(position, -1, 1))[:, None] * xp.arange(self.n_nodes))

    @property
    def _angles(self) -> np.ndarray:
        return np.pi * (np.arange(self.n_nodes) + 0.5) / self.n_nodes
