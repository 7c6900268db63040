"""The principal axes of the saturated values, with each cell weighted by its precision."""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.models.embedding.saturation import Saturation
from gpunorm.stats import leading_by_passes, leading_of_matrix
from gpunorm.stats.tiles import (
    MOST_GENES_FOR_COVARIANCE,
    ROWS_PER_SUM,
    TiledMatrix,
    write_gram_matrix,
)

# A cell's counting noise falls with its size. Beyond this size other noise takes over, and a few
# giants must not choose the axes.
LARGEST_WEIGHT = 4


@dataclass(frozen=True)
class Axes:
    """On the host. Means and variances are weighted."""

    mean: np.ndarray
    total_variance: float
    variance: np.ndarray
    loadings: np.ndarray


def principal_axes(
    counts: Counts, model: Saturation, sizes: np.ndarray, n_comps: int, rng: np.random.Generator
) -> Axes:
    """The model's offsets only guard against rounding, and do not change the result."""
    weights = np.minimum(sizes, LARGEST_WEIGHT, dtype=np.float64)
    roots = np.sqrt(weights / weights.sum()).astype(np.float32)
    leading = _by_covariance if model.width <= MOST_GENES_FOR_COVARIANCE else _by_passes
    return leading(counts, model, (sizes, roots), n_comps, rng)


def _by_covariance(
    counts: Counts,
    model: Saturation,
    per_cell: tuple[np.ndarray, ...],
    n_comps: int,
    rng: np.random.Generator,
) -> Axes:
    device, on_device = counts.device, model.on(counts.device)

    def add_up(rows: Rows, sizes: Array, roots: Array) -> Array:
        parts = slices_of(len(rows), ROWS_PER_SUM)
        return reduce(iadd, (_products(on_device, rows[p], sizes[p], roots[p]) for p in parts))

    sums = counts.sum(add_up, *per_cell, description="Covariance")
    shift, diagonal = sums[-1].astype(np.float64), device.xp.arange(model.width)
    covariance = device.xp.tril(sums[:-1]).astype(np.float64)
    del sums
    covariance[diagonal, diagonal] *= 0.5
    covariance = covariance + covariance.T
    covariance -= shift[:, None] * shift
    eigenpairs = leading_of_matrix(device, covariance, n_comps, rng)
    return Axes(model.offsets + device.to_host(shift), float(covariance.trace()), *eigenpairs)


def _products(model: Saturation, rows: Rows, sizes: Array, roots: Array) -> Array:
    """The weighted sums of the values' products and, in a last row, of the values."""
    sums = rows.device.xp.zeros((model.width + 1, model.width), np.float32)

    def make(part: slice) -> tuple[Array, Array]:
        tile = model.tile(rows[part], sizes[part], roots[part])
        return tile, roots[part] @ tile

    sums[-1] = sum(write_gram_matrix(rows.device, len(rows), make, sums[:-1]))
    return sums


def _by_passes(
    counts: Counts,
    model: Saturation,
    per_cell: tuple[np.ndarray, ...],
    n_comps: int,
    rng: np.random.Generator,
) -> Axes:
    """Without forming the covariance."""
    device = counts.device

    def moments(tile: Array, sizes: Array, roots: Array) -> Array:
        return device.xp.stack([roots @ tile, (tile * tile).sum(axis=0)])

    values = TiledMatrix(counts, model.width, model.on(device).tile, per_cell)
    shift, squares = device.to_host(values.sum(moments, "Variance"))
    mean = model.offsets + shift
    centred = TiledMatrix(counts, model.width, model.less(mean).on(device).tile, per_cell)

    def covariance_times(vectors: Array) -> Array:
        narrow = vectors.astype(np.float32)
        return centred.sum(lambda tile, *_: tile.T @ (tile @ narrow), "PCA")

    eigenpairs = leading_by_passes(device, covariance_times, model.width, n_comps, rng)
    return Axes(mean, float((squares - shift**2).sum()), *eigenpairs)
