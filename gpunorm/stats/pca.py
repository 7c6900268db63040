"""The principal components of any view, whose values are never held whole."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import as_count
from gpunorm.device import Array
from gpunorm.matrix import View
from gpunorm.matrix.transform import SparseTransform
from gpunorm.stats import _cpu_products, tile_products
from gpunorm.stats.covariance import scatter_matrix
from gpunorm.stats.eigen import leading_by_passes, leading_of_matrix
from gpunorm.stats.group_sums import NOT_FINITE, power_sums
from gpunorm.stats.splitting import with_split

N_COMPS = 50
#: Beyond this, the genes x genes covariance takes too much memory.
MOST_GENES_FOR_COVARIANCE = 5000


@dataclass(frozen=True)
class Axes:
    """On the host."""

    mean: np.ndarray
    #: Columns x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    variance: np.ndarray
    total_variance: float

    @property
    def variance_ratio(self) -> np.ndarray:
        return self.variance / (self.total_variance if self.total_variance > 0 else np.inf)


@dataclass(frozen=True)
class Components:
    scores: np.ndarray
    loadings: np.ndarray
    variance: np.ndarray
    variance_ratio: np.ndarray
    mean: np.ndarray


def components_of(
    view: View,
    n_comps: int | None,
    rng: np.random.Generator,
    centre: bool = True,
) -> Components:
    """Plain PCA."""
    axes = principal_axes(view, as_n_comps(n_comps, *view.shape, N_COMPS), rng, centre=centre)
    scores = project(view, axes.loadings, axes.mean if centre else None)
    return Components(scores, axes.loadings, axes.variance, axes.variance_ratio, axes.mean)


def principal_axes(
    view: View,
    n_comps: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    *,
    centre: bool = True,
) -> Axes:
    """With weights for the cells, variances are weighted means rather than sample variances.

    Without `centre`, the axes are those of a truncated SVD, and no cell is taken off the divisor.
    """
    divisor = view.shape[0] - centre if weights is None else float(weights.sum())
    weights = np.ones(view.shape[0]) if weights is None else weights
    leading = _by_covariance if view.shape[1] <= MOST_GENES_FOR_COVARIANCE else _by_passes
    mean, total, values, vectors = leading(view, weights, n_comps, rng, centre)
    if not centre:
        values = values - weights.sum() * (mean @ vectors) ** 2
    return Axes(mean, with_fixed_signs(vectors), np.maximum(values, 0) / divisor, total / divisor)


def project(view: View, axes: np.ndarray, mean: np.ndarray | None = None) -> np.ndarray:
    """Cells x components, in float32."""
    narrow = view.device.asarray(axes, np.float32)
    origin = view.device.asarray(
        np.zeros(axes.shape[1]) if mean is None else mean @ axes, np.float32
    )
    work = view.on_rows(partial(_products(view).projected, narrow, origin))
    return view.matrix.stack(work, *view.per_cell)


def _products(view: View) -> Any:
    is_sparse = isinstance(view.transform, SparseTransform)
    return view.device.kernels(_cpu_products, tile_products) if is_sparse else tile_products


def _by_covariance(
    view: View, weights: np.ndarray, n_comps: int, rng: np.random.Generator, centre: bool
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """The mean; and the trace and the leading eigenpairs of the scatter matrix."""
    device, (view, split) = view.device, with_split(view)
    mean, scatter = scatter_matrix(view, split, weights)
    if not np.isfinite(trace := float(scatter.trace())):
        raise InputError(NOT_FINITE)
    if not centre:
        scatter += float(weights.sum()) * mean[:, None] * mean
    values, vectors = leading_of_matrix(device, scatter, n_comps, rng)
    back = np.argsort(split.order)  # far cheaper on these than on the matrix
    return device.to_host(mean)[back], trace, values, vectors[back]


def _by_passes(
    view: View, weights: np.ndarray, n_comps: int, rng: np.random.Generator, centre: bool
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """The same, without forming that matrix."""
    device, total, narrow_weights = view.device, weights.sum(), weights.astype(np.float32)
    mean, squares = map(device.asarray, power_sums(view, weights=weights)[0].T / total)
    if not np.isfinite(trace := float((squares - mean**2).sum()) * total):
        raise InputError(NOT_FINITE)

    def scatter_times(vectors: Array) -> Array:
        narrow, origin = vectors.astype(np.float32), (mean @ vectors * centre).astype(np.float32)
        return view.sum(partial(_products(view).scatter_times, narrow, origin), narrow_weights)

    eigenpairs = leading_by_passes(device, scatter_times, view.shape[1], n_comps, rng)
    return device.to_host(mean), trace, *eigenpairs


def as_n_comps(n_comps: int | None, n_cells: int, n_genes: int, default: int) -> int:
    """The default gives way to a small gene panel, or to few cells."""
    most = min(n_cells - 1, n_genes)
    if n_comps is None and most < 1:
        raise InputError("An embedding needs at least two cells, and a chosen gene with counts.")
    if n_comps is None:
        return max(min(default, n_cells - 1, n_genes - 1), 1)
    if as_count(n_comps, "n_comps") > most:
        raise InputError(
            f"`n_comps` is {n_comps}, but {n_cells:,} cells and {n_genes:,} usable genes have at "
            f"most {most:,} components. Ask for fewer."
        )
    return int(n_comps)


def with_fixed_signs(loadings: np.ndarray) -> np.ndarray:
    """Columns flipped so that each one's largest entry is positive."""
    largest = loadings[np.abs(loadings).argmax(axis=0), np.arange(loadings.shape[1])]
    return loadings * np.where(largest < 0, -1, 1)
