"""Residuals of the null model, and their principal components (Townes et al. 2019).

In the null model, a count's mean is its cell's size times its gene's share. Its three families are
one formula. With variance mean * (1 + mean / theta), the binomial is the negative binomial at
theta = -size, and the Poisson is its limit at a huge theta.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.options import (
    CellOption,
    GeneOption,
    Seed,
    as_generator,
    as_number,
    require_choice,
)
from gpunorm.device import Array, Device, DeviceLike, on_gpu_of_data
from gpunorm.embeddings import _cpu, _cuda
from gpunorm.embeddings.fit import PCAFit, Placeable, Projection, Sizes
from gpunorm.matrix import CellArrays, Counts, Matrix, Rows, View, as_counts, columns_of, stored
from gpunorm.matrix.subset import restricted_view
from gpunorm.matrix.view import Split, Transform
from gpunorm.stats.fit import cell_sizes, chosen_genes, require_any_counts
from gpunorm.stats.moments import as_batches, group_sums
from gpunorm.stats.pca.components import N_COMPS, Components, as_n_comps, components_of
from gpunorm.stats.regression import with_average
from gpunorm.stats.smoothers import LARGEST_SPLIT_MEAN, DepthNodes

FAMILIES = ("binomial", "poisson", "negative_binomial")
KINDS = ("deviance", "pearson")
POISSON_THETA = 1e20
# In float32, a residual errs by about 2e-7 standard deviations of its count.
LARGEST_FLOAT32_MEAN = 2e4


class ResidualPCA(PCAFit):
    """The result of `residual_pca`."""

    kind = "residual_pca"
    without_model = "Version 0.2.0 kept too little to place new cells. Fit it again."


@on_gpu_of_data
def null_residuals(
    X: Matrix,
    *,
    family: str = "binomial",
    kind: str = "deviance",
    genes: Any = None,
    batch: Any = None,
    size_factors: Any = None,
    theta: float = 100.0,
    clip: float | None = None,
    device: DeviceLike = "auto",
) -> Matrix:
    """How far each count lies above or below what its cell's depth would predict.

    The prediction gives each gene the same share of the counts in every cell. Townes, Hicks, Aryee
    and Irizarry (2019), Genome Biology 20:295; scry's `nullResiduals`.

    Parameters
    ----------
    family
        `"binomial"`, `"poisson"` or `"negative_binomial"`.
    kind
        `"deviance"` or `"pearson"`.
    genes
        A boolean mask or column numbers: the columns of the result. Cell totals are always taken
        over all genes.
    batch
        One label a cell. The shares are fitted in each batch.
    size_factors
        One factor a cell, in place of the totals. Their scale does not matter.
    theta
        For the negative binomial, whose variance is mean + mean^2 / theta.
    clip
        Residuals are limited to plus or minus this value.

    Returns
    -------
    A dense cells x chosen genes array in the memory of X: float64 if X is, and otherwise float32.

    Examples
    --------
    >>> gn.null_residuals(counts, genes=[0, 1, 2]).shape
    (200, 3)
    """
    options = {"genes": genes, "batch": batch, "size_factors": size_factors, "clip": clip}
    view = fit_null_model(as_counts(X, device), family=family, kind=kind, theta=theta, **options)
    return view.compute()


@on_gpu_of_data
def residual_pca(
    X: Matrix,
    n_comps: int | None = None,
    *,
    genes: GeneOption = None,
    family: str = "binomial",
    kind: str = "deviance",
    batch: CellOption = None,
    size_factors: CellOption = None,
    theta: float = 100.0,
    clip: float | None = None,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> ResidualPCA:
    """Embed the cells by a PCA of `null_residuals`, as with scry.

    The components follow the cells' depth, so prefer `embed` for clustering. Townes, Hicks, Aryee
    and Irizarry (2019), Genome Biology 20:295.

    Parameters
    ----------
    genes, family, kind, batch, size_factors, theta, clip
        As for `null_residuals`. Up to 5,000 genes take three passes over the counts; more take
        some tens.

    Examples
    --------
    >>> gn.residual_pca(counts, 10).scores.shape
    (200, 10)
    """
    counts = as_counts(X, device)
    options = {"size_factors": size_factors, "theta": theta, "clip": clip}
    view = fit_null_model(counts, family=family, kind=kind, genes=genes, batch=batch, **options)
    found = principal_components(counts, view, n_comps, rng)

    # A new batch gets the genes' shares, and the trials for each unit of size, of all cells.
    model, (trials, codes) = view.transform, view.per_cell
    assert isinstance(model, NullModel)
    given, in_batch = cell_sizes(counts, size_factors), np.bincount(codes, trials)
    sums = np.append(in_batch, in_batch.sum()), np.append(np.bincount(codes, given), given.sum())
    sizes = Sizes.of(counts, None if size_factors is None else given)
    model = replace(model, shares=with_average(model.shares, in_batch))
    names = None if batch is None else as_batches(batch, counts.n_cells).names
    # Residuals grow with depth, so like cells are nearest by angle.
    fields = {"transform": model, "size_scales": _divide(*sums), "metric": "cosine"}
    projection = Projection.of(counts, sizes, found, batches=names, **fields)
    return ResidualPCA.of(found, chosen_genes(counts, genes), projection)


def principal_components(
    counts: Counts, residuals: View, n_comps: int | None, rng: Seed
) -> Components:
    require_any_counts(counts)
    assert isinstance(residuals.transform, NullModel)
    n_comps, width = as_n_comps(n_comps, *residuals.shape, N_COMPS), residuals.shape[1]
    # Genes without counts, often half of all, would only add zeros.
    seen = np.flatnonzero(residuals.transform.shares.any(axis=0))
    seen = seen if n_comps <= len(seen) else np.arange(width)
    read = np.flatnonzero(residuals.transform.columns >= 0)
    found = components_of(restricted_view(residuals.taking(seen), read), n_comps, as_generator(rng))
    loadings, mean = np.zeros((width, n_comps)), np.zeros(width)
    loadings[seen], mean[seen] = found.loadings, found.mean
    return replace(found, loadings=loadings, mean=mean)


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
    columns = columns_of(chosen, counts.n_genes)
    model = NullModel(family, kind == "pearson", theta, clip, columns, shares)
    return model.view(counts, columns, sizes, batches.codes)


@dataclass(frozen=True)
class NullModel(Placeable):
    """The genes' side of the model. The cells' side is their sizes and batches."""

    family: str
    pearson: bool
    theta: float
    clip: float
    columns: Array
    #: Batches x columns: each gene's share of the counts.
    shares: Array
    #: On the device alone: a zero count's residual in a cell of size 1, before clipping.
    zero_factors: Array = None
    #: Whether some means are too large for float32 to be accurate enough for PCA.
    has_large_means: bool = False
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

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        is_large = bool(sizes.max() * self.shares.max() >= LARGEST_FLOAT32_MEAN)
        model = replace(self, columns=columns, has_large_means=is_large)
        return View(counts, model, (sizes, batches))

    def on(self, device: Device) -> "NullModel":
        return Transform.on(replace(self, zero_factors=self._of_zeros(self.shares, 1.0)), device)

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
        self.fill(rows, per_cell, out, np.float64 if self.has_large_means else out.dtype.type)
        return out

    def split(self, per_cell: CellArrays) -> Split:
        """Columns with large means or clipped zeros are left whole in the sparse part."""
        sizes, shares = per_cell[0], self.shares
        unclipped = self._of_zeros(shares, sizes.max()) >= -self.clip
        split = (unclipped & (shares * sizes.mean() <= LARGEST_SPLIT_MEAN)).all(axis=0)
        order, nodes = np.lexsort([-shares.sum(axis=0), split]), DepthNodes.of(sizes)
        nodes = replace(nodes, n_nodes=1) if self.separable else nodes
        column = nodes.sizes[:, None]
        at_nodes = self._of_zeros(shares[:, None, order], column) / np.sqrt(column)
        coefficients = np.pad(nodes.to_coefficients @ at_nodes, [(0, 0), (0, 1), (0, 0)])
        sparse = replace(self.taking(order), n_split=int(split.sum()))
        return Split(sparse, order, coefficients * split[order], partial(_basis, nodes))

    def taking(self, order: np.ndarray) -> "NullModel":
        columns = columns_of(order, self.width + 1)[self.columns]
        return replace(self, columns=columns, shares=self.shares[:, order])

    def _of_zeros(self, shares: np.ndarray, sizes: np.ndarray | float) -> np.ndarray:
        """The unclipped residuals of zero counts."""
        means = sizes * shares
        ratios = means / self.theta
        if self.family == "binomial":
            # A gene that has all of a batch's counts has no binomial variance, and residuals of 0.
            means, ratios = means * (shares < 1), np.where(shares < 1, -shares, 0)
        if self.pearson:
            return -np.sqrt(means / (1 + ratios))
        return -np.sqrt(2 * means * _divide(np.log1p(ratios), ratios, 1))


def _basis(nodes: DepthNodes, xp: Any, sizes: Array, batches: Array) -> tuple[Array, Array]:
    """The `Split.basis`. A zero count's residual is sqrt(size) times a smooth function of size."""
    terms = xp.sqrt(sizes)[:, None] * nodes.polynomials(xp, sizes)
    return xp.concatenate([terms, xp.ones((len(sizes), 1))], axis=1), batches


def _divide(above: np.ndarray, below: np.ndarray, otherwise: float = 0) -> np.ndarray:
    return np.where(below != 0, above / np.where(below != 0, below, 1), otherwise)
