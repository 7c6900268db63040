"""The covariance of the residuals, from their non-zero counts."""

from collections.abc import Iterator

import numpy as np

from gpunorm.batching import slices_of
from gpunorm.counts import Counts, Rows
from gpunorm.deviance.batches import by_batch
from gpunorm.device import Array
from gpunorm.device.summing import sum_over
from gpunorm.residuals import _cpu, _cuda
from gpunorm.residuals.model import NullFit, NullModel
from gpunorm.residuals.split import Basis, Split

# The rows of one task. Short sums keep float32's rounding small.
TILES_PER_SUM, ROWS_PER_SUM = 8, 32_768


def residual_covariance(counts: Counts, fit: NullFit, split: Split) -> tuple[Array, Array]:
    """The residuals' mean and covariance, in float64 on the device and in the split's order."""
    xp, width = counts.device.xp, fit.model.width
    model, basis, at_nodes = split.model, split.basis, split.coefficients
    n_batches, n_terms = at_nodes.shape[:2]

    def add_up(rows: Rows, sizes: Array, batches: Array) -> Array:
        by, _ = by_batch(rows.device, batches)
        per_tile = min(rows.device.tile_bytes() // (2 * width), ROWS_PER_SUM)
        return sum_over(
            rows.device,
            lambda part: _products(
                model, basis, rows[by[part]], sizes[by[part]], batches[by[part]], per_tile
            ),
            slices_of(len(rows), min(per_tile * TILES_PER_SUM, ROWS_PER_SUM)),
        )

    sums = counts.sum(add_up, fit.sizes, fit.batches, description="Covariance")
    cross = sums[width:].astype(np.float64).reshape(n_batches, n_terms, -1)
    with_s, with_basis = cross[:, :, :width], cross[:, :, width:]
    with_z = with_basis @ at_nodes
    mean = (with_s[:, -1] + with_z[:, -1]).sum(axis=0) / counts.n_cells
    # Half of the symmetric S'S + Z'S + S'Z + Z'Z - n mean mean'.
    half = xp.tril(sums[:width, :width]).astype(np.float64)
    half[xp.arange(width), xp.arange(width)] *= 0.5
    left = xp.concatenate([at_nodes.reshape(-1, width), mean[None]])
    right = xp.concatenate(
        [(with_s + with_z / 2).reshape(-1, width), -counts.n_cells / 2 * mean[None]]
    )
    del sums, cross, with_s, with_basis
    half += left.T @ right
    half /= counts.n_cells - 1
    return mean, half + half.T


def _products(
    model: NullModel, basis: Basis, rows: Rows, sizes: Array, batches: Array, per_tile: int
) -> Array:
    """S'S and, below it for each batch, basis' [S, basis]. The rows are in batch order."""
    device, xp, width = rows.device, rows.device.xp, model.width
    terms, n_terms = basis(device, sizes), basis.n_nodes + 1
    sums = xp.zeros((width + len(model.shares) * n_terms, width + n_terms), np.float32)

    def tiles() -> Iterator[Array]:
        for part in slices_of(len(rows), per_tile):
            tile = model.tile(rows[part], sizes[part], batches[part])
            for batch, run in by_batch(device, batches[part])[1]:
                of_batch, target = terms[part][run], sums[width + batch * n_terms :][:n_terms]
                target[:, :width] += of_batch.astype(np.float32).T @ tile[run]
                target[:, width:] += of_batch.T @ of_batch
            yield tile

    sums[:width, :width] = device.kernels(_cpu, _cuda).gram(tiles(), width)
    return sums
