"""Residuals of the null model, and their principal components (Townes et al. 2019)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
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
from gpunorm.embeddings.fit import Model, NewCells, Sizes, StoredFit, linear_scores
from gpunorm.matrix import Counts, Matrix, Rows, View, as_counts
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.scaling import stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.subset import restricted_view
from gpunorm.matrix.view import Split, Transform
from gpunorm.stats.fit import cell_sizes, chosen_genes, require_any_counts
from gpunorm.stats.moments import as_batches, group_sums
from gpunorm.stats.pca.components import N_COMPS, Components, as_n_comps, components_of

# The residuals as a dense matrix.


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
    X
        Raw counts, cells x genes.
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
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Returns
    -------
    A dense cells x chosen genes array in the memory of X: float64 if X is, and otherwise float32.

    Examples
    --------
    >>> import gpunorm as gn
    >>> counts = gn.simulate(n_cells=200, n_genes=500).X
    >>> gn.null_residuals(counts, genes=[0, 1, 2]).shape
    (200, 3)
    """
    options = {"genes": genes, "batch": batch, "size_factors": size_factors, "clip": clip}
    view = fit_null_model(as_counts(X, device), family=family, kind=kind, theta=theta, **options)
    return view.compute()


# Places new cells by a fitted residual PCA.


@dataclass(frozen=True, kw_only=True)
class ResidualProjection(Model):
    #: These are as in `NullModel`.
    family: str
    pearson: bool
    theta: float
    clip: float
    gene_columns: np.ndarray
    #: A row for each batch, and a last one of all cells; and likewise, the trials for each unit of
    #: a cell's size.
    shares: np.ndarray
    trials: np.ndarray
    batches: np.ndarray | None
    mean: np.ndarray
    loadings: np.ndarray
    metric = "cosine"  # since residuals grow with depth

    @classmethod
    def of(
        cls, counts: Counts, residuals: View, found: Components, batch: Any, size_factors: Any
    ) -> "ResidualProjection":
        model = residuals.transform
        assert isinstance(model, NullModel)
        given, (trials, codes) = cell_sizes(counts, size_factors), residuals.per_cell
        shares, in_batch = counts.device.to_host(model.shares), np.bincount(codes, trials)
        per_size = np.append(in_batch, in_batch.sum()) / np.maximum(
            np.append(np.bincount(codes, given), given.sum()), np.finfo(float).tiny
        )
        return cls(
            genes_in_totals=counts.genes,
            with_size_factors=size_factors is not None,
            sizes=Sizes.of(counts, None if size_factors is None else given),
            family=model.family,
            pearson=model.pearson,
            theta=model.theta,
            clip=model.clip,
            gene_columns=counts.device.to_host(model.columns),
            shares=np.vstack([shares, np.average(shares, axis=0, weights=in_batch)]),
            trials=per_size,
            batches=None if batch is None else as_batches(batch, counts.n_cells).names,
            mean=found.mean,
            loadings=found.loadings,
        )

    @property
    def columns(self) -> np.ndarray:
        return self.gene_columns

    @property
    def batch_names(self) -> np.ndarray | None:
        return self.batches

    def scores(self, cells: NewCells) -> np.ndarray:
        model = null_model(self.family, self.pearson, self.theta, self.clip, self.shares)
        trials = cells.sizes * self.trials[cells.batches]
        residuals = model.view(cells.counts, cells.columns, trials, cells.batches)
        return linear_scores(cells, residuals, self.loadings, self.mean)


# Principal components of the residuals, which are never held whole.


@dataclass(frozen=True)
class ResidualPCA(StoredFit):
    """The result of `residual_pca`."""

    #: Cells x components, centred.
    scores: np.ndarray
    #: Chosen genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: Of the scores, one a component.
    variance: np.ndarray
    #: The share of the total variance of the chosen genes' residuals.
    variance_ratio: np.ndarray
    #: The chosen genes' column numbers.
    genes: np.ndarray
    _model: ResidualProjection | None = field(default=None, repr=False)
    kind = "residual_pca"

    @property
    def model(self) -> ResidualProjection:
        if self._model is None:
            raise InputError("Version 0.2.0 kept too little to place new cells. Fit it again.")
        return self._model

    @on_gpu_of_data
    def transform(
        self, X: Matrix, *, size_factors: Any = None, batch: Any = None, device: DeviceLike = "auto"
    ) -> np.ndarray:
        """The scores of new cells. Each depends on its own counts alone.

        Parameters
        ----------
        X
            Raw counts, with the columns of the fitted matrix.
        size_factors, batch
            Give those that the fit had, and no others. Size factors are on the fit's scale. A new
            batch gets the genes' shares in all fitted cells.
        device
            `"auto"`, `"cpu"` or `"cuda"`.

        Examples
        --------
        >>> import gpunorm as gn
        >>> counts = gn.simulate(n_cells=200, n_genes=500).X
        >>> gn.residual_pca(counts[:150], 3).transform(counts[150:]).shape
        (50, 3)
        """
        return self.model.transform(X, device, size_factors, batch)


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
    X
        Raw counts, cells x genes.
    n_comps
        The number of components. By default 50, or fewer if there are too few genes or cells.
    genes, family, kind, batch, size_factors, theta, clip
        As for `null_residuals`. Up to 5,000 genes take three passes over the counts; more take
        some tens.
    rng
        A seed, which changes only the last digits of the result.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> counts = gn.simulate(n_cells=200, n_genes=500).X
    >>> gn.residual_pca(counts, 10).scores.shape
    (200, 10)
    """
    counts = as_counts(X, device)
    options = {"size_factors": size_factors, "theta": theta, "clip": clip}
    view = fit_null_model(counts, family=family, kind=kind, genes=genes, batch=batch, **options)
    found = principal_components(counts, view, n_comps, rng)
    model = ResidualProjection.of(counts, view, found, batch, size_factors)
    public = found.scores, found.loadings, found.variance, found.variance_ratio
    return ResidualPCA(*public, chosen_genes(counts, genes), model)


def principal_components(
    counts: Counts, residuals: View, n_comps: int | None, rng: Seed
) -> Components:
    require_any_counts(counts)
    assert isinstance(residuals.transform, NullModel)
    n_comps, width = as_n_comps(n_comps, *residuals.shape, N_COMPS), residuals.shape[1]
    # Genes without counts, often half of all, would only add zeros.
    seen = np.flatnonzero(counts.device.to_host(residuals.transform.shares).any(axis=0))
    seen = seen if n_comps <= len(seen) else np.arange(width)
    read = np.flatnonzero(counts.device.to_host(residuals.transform.columns) >= 0)
    found = components_of(restricted_view(residuals.taking(seen), read), n_comps, as_generator(rng))
    loadings, mean = np.zeros((width, n_comps)), np.zeros(width)
    loadings[seen], mean[seen] = found.loadings, found.mean
    return replace(found, loadings=loadings, mean=mean)


# The null model, in which a count's mean is its cell's size times its gene's share.
# The three families are one formula. With variance mean * (1 + mean / theta), the binomial is the
# negative binomial at theta = -size, and the Poisson is its limit at a huge theta.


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


# The residual of a zero count is a smooth function of the cell's size, and so has a low rank.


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
