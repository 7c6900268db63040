"""The residuals as S + Z, where Z holds those that zero counts would have.

S is as sparse as the counts. A column of Z is a smooth function of the cell's size, so
Z = basis @ coefficients for a few interpolation nodes. Only S needs large products.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.models.residuals.model import NullFit, NullModel

# Above this mean count a gene has few zeros, and S and Z would cancel in float32.
LARGEST_SPLIT_MEAN = 2.0
INTERPOLATION_ERROR = 1e-7


@dataclass(frozen=True)
class Basis:
    """Chebyshev interpolation in log size, of functions that are nearly sqrt(size)."""

    centre: float
    radius: float
    n_nodes: int

    @classmethod
    def of(cls, fit: NullFit) -> "Basis":
        low, high = np.log([fit.sizes[fit.sizes > 0].min(), fit.sizes.max()])
        radius = max((high - low) / 2, 0.1)
        # The negative binomial's residuals are analytic up to a distance of pi from the real axis.
        needed = -np.log(INTERPOLATION_ERROR) / np.arcsinh(np.pi / radius)
        return cls((low + high) / 2, radius, 1 if fit.model.separable else int(needed) + 2)

    def __call__(self, device: Device, sizes: Array) -> Array:
        """Cells x (nodes + 1). The last column is ones, which yields the column sums."""
        xp = device.xp
        position = (xp.log(xp.maximum(sizes, 1e-300)) - self.centre) / self.radius
        angles = xp.arccos(xp.clip(position, -1, 1))[:, None] * xp.arange(self.n_nodes)
        terms = xp.sqrt(sizes)[:, None] * xp.cos(angles)
        return xp.concatenate([terms, xp.ones((len(sizes), 1))], axis=1)

    def coefficients(self, model: NullModel, shares: np.ndarray) -> np.ndarray:
        """Batches x (nodes + 1) x genes, such that Z = basis @ coefficients."""
        angles = np.pi * (np.arange(self.n_nodes) + 0.5) / self.n_nodes
        sizes = np.exp(self.centre + self.radius * np.cos(angles))[:, None]
        inverse = np.linalg.inv(np.cos(angles[:, None] * np.arange(self.n_nodes)))
        at_nodes = model.of_zeros(shares[:, None], sizes) / np.sqrt(sizes)
        return np.pad(inverse @ at_nodes, [(0, 0), (0, 1), (0, 0)])


@dataclass(frozen=True)
class Split:
    #: Yields S, with the densest columns first.
    model: NullModel
    #: For each of its columns, the fit's.
    order: np.ndarray
    basis: Basis
    #: Z's, in float64 on the device.
    coefficients: Array

    @classmethod
    def of(cls, device: Device, fit: NullFit) -> "Split":
        """Columns with large means or clipped zeros are left whole in S."""
        basis, model, shares = Basis.of(fit), fit.model, device.to_host(fit.model.shares)
        unclipped = model.of_zeros(shares, fit.sizes.max()) >= -model.clip
        split = (unclipped & (shares * fit.sizes.mean() <= LARGEST_SPLIT_MEAN)).all(axis=0)
        order = np.lexsort([-shares.sum(axis=0), split])
        coefficients = basis.coefficients(model, shares[:, order]) * split[order]
        model = replace(model.taking(device, order), n_split=int(split.sum()))
        return cls(model, order, basis, device.asarray(coefficients))
