"""The cell with which TMM compares the others."""

import numpy as np

from gpunorm.device import Array
from gpunorm.factors.ratios.tiles import Tile, for_tiles
from gpunorm.matrix import Counts
from gpunorm.matrix.sampling import rows_on_host
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.stats.group_sums import group_sums

SMALLEST_QUARTILE = 1e-20


def choose_reference(counts: Counts, cells: np.ndarray, *, by_quartile: bool) -> int:
    """The cell with the most typical upper quartile; if most of those are 0, the richest cell."""
    n_expressed = int(np.count_nonzero(group_sums(stored(counts))[0, counts.genes]))
    mask = counts.device.asarray(counts.genes)

    def measure(tile: Tile) -> Array:
        xp = tile.device.xp
        richness = xp.sqrt(tile.values).sum(axis=1)
        quartiles = _upper_quartiles(tile, n_expressed) if by_quartile else xp.zeros_like(richness)
        return xp.stack([richness, quartiles], axis=1)

    found = counts.stack(lambda rows: for_tiles(measure, rows, mask))
    richness, quartiles = found[cells, 0], found[cells, 1] / counts.totals[cells]
    if np.median(quartiles) < SMALLEST_QUARTILE:
        # Equal sums differ in their last digits with the order of adding; the first is taken.
        return int(cells[np.argmax(richness >= richness.max() * (1 - 1e-12))])
    return int(cells[np.argmin(np.abs(quartiles - quartiles.mean()))])


def counts_of_cell(counts: Counts, cell: int) -> np.ndarray:
    """One a gene, on the host."""
    return rows_on_host(counts, np.array([cell])).toarray()[0] * counts.genes


def _upper_quartiles(tile: Tile, n_genes: int) -> Array:
    """Over `n_genes` values a cell, of which those that the tile lacks are 0."""
    xp, (height, width) = tile.device.xp, tile.values.shape
    place, fraction = divmod(0.75 * (n_genes - 1), 1)
    column = int(place) - (n_genes - width)
    if column < -1:
        return xp.zeros(height)
    ordered = xp.sort(tile.values, axis=1)
    lower = ordered[:, column] if column >= 0 else xp.zeros(height)
    return lower + fraction * (ordered[:, min(column + 1, width - 1)] - lower)
