"""Principal components: from the covariance or, with many genes, by passes over the cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.errors import ConvergenceError, InputError
from gpunorm.base.options import as_count
from gpunorm.base.progress import step
from gpunorm.device import Array, Device
from gpunorm.matrix import View
from gpunorm.matrix.view import SparseTransform
from gpunorm.stats.moments import NOT_FINITE, power_sums
from gpunorm.stats.pca import _cpu, _cuda
from gpunorm.stats.pca.covariance import scatter_matrix, with_split

N_COMPS = 50
#: Beyond this, the genes x genes covariance takes too much memory.
MOST_GENES_FOR_COVARIANCE = 5000


@dataclass(frozen=True)
class Axes:
    """The principal axes of a view's columns, and the variance along each, as host arrays."""

    mean: np.ndarray
    #: The orthonormal axes, as columns x components. Each one's largest entry is positive.
    loadings: np.ndarray
    variance: np.ndarray
    total_variance: float

    @property
    def variance_ratio(self) -> np.ndarray:
        return self.variance / (self.total_variance if self.total_variance > 0 else np.inf)


@dataclass(frozen=True)
class Components:
    """The axes, together with the cells' scores on them."""

    scores: np.ndarray
    loadings: np.ndarray
    variance: np.ndarray
    variance_ratio: np.ndarray
    mean: np.ndarray


def components_of(
    view: View, n_comps: int | None, rng: np.random.Generator, centre: bool = True
) -> Components:
    """The plain PCA of a view, in which all cells weigh the same."""
    axes = principal_axes(view, as_n_comps(n_comps, *view.shape, N_COMPS), rng, centre=centre)
    scores = project(view, axes.loadings, axes.mean if centre else None)
    return Components(scores, axes.loadings, axes.variance, axes.variance_ratio, axes.mean)


@step("Finding the components")
def principal_axes(
    view: View,
    n_comps: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    *,
    centre: bool = True,
) -> Axes:
    """The leading axes. With `weights`, variances are weighted means, not sample variances.

    Without `centre`, the axes are those of a truncated SVD, and no cell is taken off the divisor.
    """
    divisor = view.shape[0] - centre if weights is None else float(weights.sum())
    weights = np.ones(view.shape[0]) if weights is None else weights
    leading = _by_covariance if view.shape[1] <= MOST_GENES_FOR_COVARIANCE else _by_passes
    mean, total, values, vectors = leading(view, weights, n_comps, rng, centre)
    if not centre:
        values = values - weights.sum() * (mean @ vectors) ** 2
    return Axes(mean, with_fixed_signs(vectors), np.maximum(values, 0) / divisor, total / divisor)


@step("Scoring the cells")
def project(view: View, axes: np.ndarray, mean: np.ndarray | None = None) -> np.ndarray:
    """The cells' scores on the axes, as cells x components in float32."""
    narrow = view.device.asarray(axes, np.float32)
    shift = np.zeros(axes.shape[1]) if mean is None else mean @ axes
    origin = view.device.asarray(shift, np.float32)
    work = view.on_rows(partial(_products(view).projected, narrow, origin))
    return view.matrix.stack(work, *view.per_cell)


def _products(view: View) -> Any:
    """The GPU's products need no kernel, so they also serve dense values on the CPU."""
    is_sparse = isinstance(view.transform, SparseTransform)
    return view.device.kernels(_cpu, _cuda) if is_sparse else _cuda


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
    values, vectors = device.kernels(_cpu, _cuda).leading_eigenpairs(device, scatter, n_comps, rng)
    back = np.argsort(split.order)  # far cheaper on these than on the matrix
    return device.to_host(mean)[back], trace, values, vectors[back]


def _by_passes(
    view: View, weights: np.ndarray, n_comps: int, rng: np.random.Generator, centre: bool
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """What `_by_covariance` gives, without forming the scatter matrix."""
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
    """The checked number of components. The default gives way to few genes or few cells."""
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


# A vector has converged when its residual is this share of its eigenvalue...
TOLERANCE = 1e-5
# ...or of the largest one, where products in float32 can do no better.
ROUNDING = 2e-7
EXTRA_VECTORS = 14
# The basis restarts from the best vectors when it has this many times the wanted number.
BASIS_FACTOR, SMALLEST_BASIS = 12, 400
MOST_STEPS = 500


def leading_by_passes(
    device: Device,
    multiply: Callable[[Array], Array],
    size: int,
    n_wanted: int,
    rng: np.random.Generator,
    n_steps: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A positive semi-definite matrix's largest eigenvalues, descending, and their vectors.

    It uses block Lanczos, since `multiply` costs a pass over the counts. `n_steps` stops it early.
    """
    xp, block_size = device.xp, min(n_wanted + EXTRA_VECTORS, size)
    basis, images = xp.empty((size, 0)), xp.empty((size, 0))
    projected, block = np.empty((0, 0)), device.asarray(rng.standard_normal((size, block_size)))
    for n_done in range(1, MOST_STEPS):
        block = _orthonormal(device, block[:, : size - basis.shape[1]], basis)
        image = multiply(block)
        basis = xp.concatenate([basis, block], axis=1)
        images = xp.concatenate([images, image], axis=1)
        new_rows = device.to_host(image.T @ basis)
        projected = np.vstack([np.pad(projected, [(0, 0), (0, len(new_rows))]), new_rows])

        values, rotation = _cpu.leading_by_reduction(projected, block_size)
        best, best_images = basis @ device.asarray(rotation), images @ device.asarray(rotation)
        block = best_images - best * device.asarray(values)
        errors = np.sqrt(device.to_host((block * block).sum(axis=0)))
        converged = (errors <= TOLERANCE * values + ROUNDING * values[0])[:n_wanted].all()
        if converged or n_done == n_steps or basis.shape[1] == size:
            return values[:n_wanted], device.to_host(best[:, :n_wanted])
        if basis.shape[1] >= max(BASIS_FACTOR * n_wanted, SMALLEST_BASIS):
            values, rotation = _cpu.leading_by_reduction(projected, 3 * block_size)
            basis, images = basis @ device.asarray(rotation), images @ device.asarray(rotation)
            projected = np.diag(values)
    raise ConvergenceError("The principal components did not converge. Choose fewer genes.")


def _orthonormal(device: Device, block: Array, basis: Array) -> Array:
    """Orthonormal columns that extend the basis toward the block."""
    for _ in range(2):  # the second round removes what rounding left
        block = device.xp.linalg.qr(block - basis @ (basis.T @ block))[0]
    return block
