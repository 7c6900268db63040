"""The residual of a zero count is a smooth function of the cell's size, and so has a low rank."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpunorm.device import Array, Device

INTERPOLATION_ERROR = 1e-7


@dataclass(frozen=True)
class Basis:
    """Chebyshev interpolation in log size, of functions that are nearly sqrt(size)."""

    centre: float
    radius: float
    n_nodes: int

    @classmethod
    def of(cls, sizes: np.ndarray, separable: bool) -> "Basis":
        low, high = np.log([sizes[sizes > 0].min(), sizes.max()])
        radius = max((high - low) / 2, 0.1)
        # The negative binomial's residuals are analytic up to a distance of pi from the real axis.
        needed = -np.log(INTERPOLATION_ERROR) / np.arcsinh(np.pi / radius)
        return cls((low + high) / 2, radius, 1 if separable else int(needed) + 2)

    def __call__(self, device: Device, sizes: Array, batches: Array) -> tuple[Array, Array]:
        """As `Split.basis`: a term for each node, and ones."""
        xp = device.xp
        position = (xp.log(xp.maximum(sizes, 1e-300)) - self.centre) / self.radius
        angles = xp.arccos(xp.clip(position, -1, 1))[:, None] * xp.arange(self.n_nodes)
        terms = xp.sqrt(sizes)[:, None] * xp.cos(angles)
        return xp.concatenate([terms, xp.ones((len(sizes), 1))], axis=1), batches

    def coefficients(self, of_zeros: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Batches x (nodes + 1) x genes, from the residuals of zeros at a column of sizes."""
        angles = np.pi * (np.arange(self.n_nodes) + 0.5) / self.n_nodes
        sizes = np.exp(self.centre + self.radius * np.cos(angles))[:, None]
        inverse = np.linalg.inv(np.cos(angles[:, None] * np.arange(self.n_nodes)))
        at_nodes = of_zeros(sizes) / np.sqrt(sizes)
        return np.pad(inverse @ at_nodes, [(0, 0), (0, 1), (0, 0)])
