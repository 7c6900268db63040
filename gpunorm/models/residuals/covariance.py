"""The covariance of the residuals, from their non-zero counts."""

from functools import reduce
from itertools import chain
from operator import iadd

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.models.residuals.model import NullFit
from gpunorm.models.residuals.split import Split
from gpunorm.stats.batches import by_batch
from gpunorm.stats.tiles import ROWS_PER_SUM, write_gram_matrix


def residual_covariance(counts: Counts, fit: NullFit, split: Split) -> tuple[Array, Array]:
    """The residuals' mean and covariance, in float64 on the device and in the split's order."""
    xp, width = counts.device.xp, fit.model.width
    at_nodes = split.coefficients
    n_batches, n_terms = at_nodes.shape[:2]

    def add_up(rows: Rows, sizes: Array, batches: Array) -> Array:
        by, _ = by_batch(rows.device, batches)
        parts = (by[part] for part in slices_of(len(rows), ROWS_PER_SUM))
        return reduce(iadd, (_products(split, rows[p], sizes[p], batches[p]) for p in parts))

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


def _products(split: Split, rows: Rows, sizes: Array, batches: Array) -> Array:
    """S'S and, below it for each batch, basis' [S, basis]. The rows are in batch order."""
    device, model, width = rows.device, split.model, split.model.width
    terms, (n_batches, n_terms) = split.basis(device, sizes), split.coefficients.shape[:2]
    sums = device.xp.zeros((width + n_batches * n_terms, width + n_terms), np.float32)

    def make(part: slice) -> tuple[Array, list[tuple[int, Array, Array]]]:
        tile, own = model.tile(rows[part], sizes[part], batches[part]), terms[part]
        return tile, [
            (batch, own[run].astype(np.float32).T @ tile[run], own[run].T @ own[run])
            for batch, run in by_batch(device, batches[part])[1]
        ]

    with_terms = write_gram_matrix(device, len(rows), make, sums[:width, :width])
    for batch, with_s, with_basis in chain(*with_terms):
        target = sums[width + batch * n_terms :][:n_terms]
        target[:, :width] += with_s
        target[:, width:] += with_basis
    return sums
