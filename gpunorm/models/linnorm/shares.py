"""Passes over the shares that some genes have of each cell's total."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gpunorm.device import Array
from gpunorm.device.summing import sum_over
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.entries import tiles_of
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.scaling.normalize import fill_as_stored, stored
from gpunorm.stats.detection import cells_per_gene
from gpunorm.stats.group_sums import group_sums

#: Takes the array namespace and a dense block of shares, cells x chosen genes.
BlockFunction: TypeAlias = Callable[[Any, Array], Array]
# A dozen arrays of a block's size are alive at once, and a GPU has room for four tiles.
N_BLOCKS_PER_TILE = 6


@dataclass(frozen=True)
class Moments:
    """Of each gene's non-zero entries."""

    count: np.ndarray
    mean: np.ndarray
    #: Sums of squared and of cubed deviations.
    squares: np.ndarray
    cubes: np.ndarray

    def deviation(self, count: Any) -> np.ndarray:
        return np.sqrt(self.squares / (count - 1))

    def skewness(self, count: Any) -> np.ndarray:
        return np.sqrt(count) * self.cubes / np.maximum(self.squares, 1e-200) ** 1.5


class Shares:
    def __init__(self, counts: Counts) -> None:
        self.counts, totals = counts, counts.totals
        self.n_cells = int(np.count_nonzero(totals))
        #: Turn counts into shares. 0 for empty cells.
        self.multipliers = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
        #: Each gene's number of non-zeros, and its sum of shares. 0 for genes that do not count.
        self.detections = cells_per_gene(counts, totals > 0) * counts.genes
        self.sums = group_sums(stored(counts), weights=self.multipliers)[0] * counts.genes

    def log_moments(self, genes: np.ndarray) -> Moments:
        """Of log(share)."""
        return self._moments(genes, [lambda xp, shares: xp.log(shares)])[0]

    def log1p_moments(self, genes: np.ndarray, scales: Any) -> list[Moments]:
        """Of log(1 + scale x share), for several scales in one pass."""
        return self._moments(genes, [partial(_log1p, float(scale)) for scale in scales])

    def by_cell(self, genes: np.ndarray, function: BlockFunction) -> np.ndarray:
        def of_rows(rows: Rows, multipliers: Array) -> Array:
            work, tiles = on_blocks(rows, multipliers, genes, function)
            return rows.device.xp.concatenate(rows.device.map(work, tiles))

        return self.counts.stack(of_rows, self.multipliers)

    def _moments(self, genes: np.ndarray, transforms: list[BlockFunction]) -> list[Moments]:
        count, device = self.detections[genes], self.counts.device
        # Powers are summed about the transform of the mean share, which keeps their digits.
        typical = self.sums[genes] / count
        on_device = device.asarray(typical)

        def power_sums(xp: Any, block: Array) -> Array:
            filled, sums = xp.where(block > 0, block, on_device), []
            for transform in transforms:
                offsets = transform(xp, filled) - transform(xp, on_device)
                squares = offsets * offsets
                sums += [power.sum(axis=0) for power in (offsets, squares, squares * offsets)]
            return xp.stack(sums)

        def of_rows(rows: Rows, multipliers: Array) -> Array:
            return sum_over(rows.device, *on_blocks(rows, multipliers, genes, power_sums))

        sums = device.to_host(self.counts.sum(of_rows, self.multipliers))
        moments = []
        for transform, (first, second, third) in zip(
            transforms, sums.reshape(len(transforms), 3, -1), strict=True
        ):
            shift = first / count
            squares = np.maximum(second - shift * first, 0)
            cubes = third - 3 * shift * second + 2 * shift**2 * first
            moments.append(Moments(count, transform(np, typical) + shift, squares, cubes))
        return moments


def _log1p(scale: float, xp: Any, shares: Array) -> Array:
    return xp.log1p(scale * shares)


def on_blocks(
    rows: Rows, multipliers: Array, genes: np.ndarray, function: BlockFunction
) -> tuple[Callable[[slice], Array], list[slice]]:
    """The function as one of a tile, and the tiles."""
    xp, columns = rows.device.xp, rows.device.asarray(columns_of(genes, rows.n_genes))

    def of_tile(tile: slice) -> Array:
        fill_as_stored(rows[tile], columns, block := xp.empty((tile.stop - tile.start, len(genes))))
        return function(xp, block * multipliers[tile, None])

    return of_tile, tiles_of(rows, len(genes), N_BLOCKS_PER_TILE)
