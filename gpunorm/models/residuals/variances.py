"""Each gene's variance, of its residuals and of its counts."""

from dataclasses import replace

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.gene_sums import gene_totals
from gpunorm.models.residuals.model import NullFit
from gpunorm.stats.batches import by_batch

TILES_PER_TASK = 16


def residual_variances(counts: Counts, fit: NullFit, most_in_tile: int) -> np.ndarray:
    """Batches x chosen genes, with the number of cells as the divisor.

    A tile holds one cell's residuals, or more up to `most_in_tile` values.
    """
    model = fit.model

    def add_up(rows: Rows, sizes: Array, batches: Array) -> Array:
        device = rows.device
        per_tile = max(min(device.tile_bytes() // 8, most_in_tile) // model.width, 1)

        def moments(cells: Array) -> Array:
            sums = device.xp.zeros((2, model.width))
            for part in (cells[each] for each in slices_of(len(cells), per_tile)):
                tile = model.tile(rows[part], sizes[part], batches[part])
                sums[0] += tile.sum(axis=0, dtype=np.float64)
                tile *= tile
                sums[1] += tile.sum(axis=0, dtype=np.float64)
            return sums

        sums = device.xp.zeros((len(model.shares), 2, model.width))
        order, runs = by_batch(device, batches)
        for batch, run in runs:
            parts = slices_of(run.stop - run.start, per_tile * TILES_PER_TASK)
            sums[batch] = sum(device.map(moments, [order[run][part] for part in parts]))
        return sums

    sums = counts.sum(add_up, fit.sizes, fit.batches, description="Residual variances")
    averages = counts.device.to_host(sums) / np.bincount(fit.batches)[:, None, None]
    return np.maximum(averages[:, 1] - averages[:, 0] ** 2, 0)


def count_moments(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's mean and unbiased variance."""

    def add_up(rows: Rows) -> Array:
        xp = rows.device.xp
        squared = replace(rows, values=xp.square(rows.values, dtype=np.float64))
        return xp.stack([gene_totals(rows), gene_totals(squared)])

    n = counts.n_cells
    means, squares = counts.device.to_host(counts.sum(add_up, description="Means")) / n
    return means, np.maximum(squares - means**2, 0) * n / max(n - 1, 1)
