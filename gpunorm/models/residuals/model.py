"""The null model, in which a count's mean is its cell's size times its gene's share.

The three families are one formula. With variance mean * (1 + mean / theta), the binomial is the
negative binomial at theta = -size, and the Poisson is its limit at a huge theta.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.options import (
    as_number,
    require_choice,
)
from gpunorm.device import Array, Device
from gpunorm.matrix import Counts, Rows, View
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import Split, Transform
from gpunorm.models.residuals import _cpu, _cuda
from gpunorm.models.residuals.basis import Basis
from gpunorm.stats.batches import as_batches
from gpunorm.stats.group_sums import group_sums
from gpunorm.stats.sizes import cell_sizes, chosen_genes

FAMILIES = ("binomial", "poisson", "negative_binomial")
KINDS = ("deviance", "pearson")
POISSON_THETA = 1e20
# In float32, a residual errs by about 2e-7 standard deviations of its count.
LARGEST_FLOAT32_MEAN = 2e4
# Above this mean count a gene has few zeros, and the two parts of a split would cancel in float32.
LARGEST_SPLIT_MEAN = 2.0


@dataclass(frozen=True)
class NullModel(Transform):
    """The genes' side of the model, on the device. The cells' side is their sizes and batches."""

    family: str
    pearson: bool
    theta: float
    clip: float
    #: The arithmetic that is accurate enough for PCA.
    tile_precision: type
    #: For each gene of the matrix, its column or -1.
    columns: Array
    #: Batches x columns, as is the next.
    shares: Array
    #: A zero count's residual in a cell of size 1, before clipping.
    zero_factors: Array
    #: In this many last columns, a zero count's residual is subtracted, which leaves them sparse.
    n_split: int = 0
    remedy = "Choose fewer genes, or use residual_pca, which never holds the residuals whole."

    @property
    def width(self) -> int:
        return self.shares.shape[1]

    @property
    def separable(self) -> bool:
        """Whether a zero count's residual is sqrt(size) times its gene's zero factor."""
        return self.family != "negative_binomial"

    def view(
        self, counts: Counts, columns: np.ndarray, sizes: np.ndarray, batches: np.ndarray
    ) -> View:
        """For a model on the host."""
        precision = (
            np.float32 if sizes.max() * self.shares.max() < LARGEST_FLOAT32_MEAN else np.float64
        )
        columns, shares, factors = map(
            counts.device.asarray, (columns, self.shares, self.zero_factors)
        )
        moved = replace(self, columns=columns, shares=shares, zero_factors=factors)
        return View(counts, replace(moved, tile_precision=precision), (sizes, batches))

    def fill(
        self, rows: Rows, per_cell: CellArrays, out: Array, precision: type = np.float64
    ) -> None:
        xp, binomial, (sizes, batches) = rows.device.xp, self.family == "binomial", per_cell
        thetas = -xp.maximum(sizes, 1e-300) if binomial else xp.full(len(rows), self.theta)
        arrays, n_whole = (self.columns, self.shares, self.zero_factors), self.width - self.n_split
        model = _cpu.GeneModel(*arrays, n_whole, self.separable, self.pearson, self.clip)
        residual_rows = rows.device.kernels(_cpu, _cuda).residual_rows
        residual_rows(rows, (sizes, thetas, batches), model, precision, out)

    def tile(self, rows: Rows, per_cell: CellArrays, dtype: Any = np.float32) -> Array:
        out = rows.device.xp.empty((len(rows), self.width), dtype)
        self.fill(rows, per_cell, out, np.result_type(dtype, self.tile_precision).type)
        return out

    def split(self, device: Device, per_cell: CellArrays) -> Split:
        """Columns with large means or clipped zeros are left whole in the sparse part."""
        sizes, shares = per_cell[0], device.to_host(self.shares)
        unclipped = self.of_zeros(shares, sizes.max()) >= -self.clip
        split = (unclipped & (shares * sizes.mean() <= LARGEST_SPLIT_MEAN)).all(axis=0)
        order, basis = np.lexsort([-shares.sum(axis=0), split]), Basis.of(sizes, self.separable)
        coefficients = basis.coefficients(partial(self.of_zeros, shares[:, None, order]))
        sparse = replace(self.taking(device, order), n_split=int(split.sum()))
        return Split(sparse, order, device.asarray(coefficients * split[order]), basis)

    def of_zeros(self, shares: np.ndarray, sizes: np.ndarray | float) -> np.ndarray:
        """The unclipped residuals of zero counts, on the host."""
        return _zero_residuals(self.family, self.pearson, self.theta, shares, sizes)

    def taking(self, device: Device, order: np.ndarray) -> "NullModel":
        new_columns = device.asarray(columns_of(order, self.width + 1))[self.columns]
        shares, zero_factors = (
            device.asarray(part[:, device.asarray(order)])
            for part in (self.shares, self.zero_factors)
        )
        return replace(self, columns=new_columns, shares=shares, zero_factors=zero_factors)


def fit_null_model(
    counts: Counts,
    *,
    family: str,
    kind: str,
    genes: Any = None,
    batch: Any = None,
    size_factors: Any = None,
    theta: float = 100.0,
    clip: float | None = None,
) -> View:
    """The residuals of the chosen genes."""
    require_choice(family, FAMILIES, "family")
    require_choice(kind, KINDS, "kind")
    theta = min(as_number(theta, "theta", zero=False, infinity=True), POISSON_THETA)
    theta = theta if family == "negative_binomial" else POISSON_THETA
    clip = np.inf if clip is None else as_number(clip, "clip", infinity=True)
    chosen, batches = chosen_genes(counts, genes), as_batches(batch, counts.n_cells)
    sizes = counts.totals
    if size_factors is not None:
        # On the scale of each batch's totals, so that the binomial has a number of trials.
        sizes = cell_sizes(counts, size_factors)
        wanted, present = (np.bincount(batches.codes, each) for each in (counts.totals, sizes))
        sizes = sizes * _divide(wanted, present)[batches.codes]

    gene_totals = counts.gene_totals[None, chosen]
    if batch is not None:
        gene_totals = group_sums(stored(counts).taking(chosen), batches)
    shares = np.minimum(_divide(gene_totals, np.bincount(batches.codes, sizes)[:, None]), 1)
    model = null_model(family, kind == "pearson", theta, clip, shares)
    return model.view(counts, columns_of(chosen, counts.n_genes), sizes, batches.codes)


def null_model(
    family: str, pearson: bool, theta: float, clip: float, shares: np.ndarray
) -> NullModel:
    """On the host, and without columns until `view` gives it some."""
    zero_factors = _zero_residuals(family, pearson, theta, shares, 1.0)
    return NullModel(family, pearson, theta, clip, np.float64, None, shares, zero_factors)


def _zero_residuals(
    family: str, pearson: bool, theta: float, shares: np.ndarray, sizes: np.ndarray | float
) -> np.ndarray:
    means = sizes * shares
    # A gene that has all of a batch's counts has no binomial variance, and residuals of 0.
    ratios = np.where(shares < 1, -shares, 0) if family == "binomial" else means / theta
    if family == "binomial":
        means = means * (shares < 1)
    if pearson:
        return -np.sqrt(means / (1 + ratios))
    return -np.sqrt(2 * means * _divide(np.log1p(ratios), ratios, 1))


def _divide(above: np.ndarray, below: np.ndarray, otherwise: float = 0) -> np.ndarray:
    return np.where(below != 0, above / np.where(below != 0, below, 1), otherwise)
