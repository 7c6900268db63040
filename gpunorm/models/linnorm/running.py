"""The running mean and spread from which Linnorm finds its low fraction.

A non-zero y in cell number j moves the mean by (y - mean) / j, and a zero leaves it, so the result
depends on the order of the cells. A stretch of cells acts on the mean that it is handed linearly,
and adds a quadratic of it to the squares; so stretches are worked out apart, and then chained.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.device.summing import sum_over
from gpunorm.matrix import Rows
from gpunorm.models.linnorm.shares import Shares, on_blocks

CELLS_PER_GROUP = 256


@dataclass(frozen=True)
class PartialMoments:
    """Turns a mean m into kept m + mean, and adds squares - 2 cross m + weight m^2."""

    kept: Array
    mean: Array
    squares: Array
    cross: Array
    weight: Array

    def __add__(self, later: "PartialMoments") -> "PartialMoments":
        """One after the other."""
        cross = later.cross - later.weight * self.mean
        return PartialMoments(
            later.kept * self.kept,
            later.kept * self.mean + later.mean,
            self.squares + later.squares - (later.cross + cross) * self.mean,
            self.cross + cross * self.kept,
            self.weight + later.weight * self.kept**2,
        )


def fixed_order(shares: Shares, genes: np.ndarray) -> np.ndarray:
    """A shuffle of the cells with counts that depends only on what they hold."""
    rng, totals = np.random.default_rng(0), shares.counts.totals
    weights = shares.counts.device.asarray(rng.random(len(genes)))
    tie_breakers = shares.by_cell(genes, lambda xp, block: (block * weights).sum(axis=1))
    return rng.permutation(np.lexsort((tie_breakers, totals))[len(totals) - shares.n_cells :])


def running_moments(
    shares: Shares, genes: np.ndarray, scale: float, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of log(1 + scale x share), over `cells` in that order."""

    def of_rows(rows: Rows, _: slice, multipliers: Array, numbers: Array) -> PartialMoments:
        xp = rows.device.xp
        logs_of, tiles = on_blocks(rows, multipliers, genes, lambda xp, block: xp.log1p(block))

        def of_tile(tile: slice) -> PartialMoments:
            logs, number = logs_of(tile), numbers[tile, None]
            # The first cell is handed a mean of 0, so it may as well keep all of it.
            keeps = 1 - (logs > 0) * ((number > 1) / number)
            kept = xp.cumprod(keeps, axis=0)
            mean = kept * xp.cumsum(logs / number / kept, axis=0)
            handed, offsets = kept / keeps, logs - (mean - logs / number) / keeps
            weights = (logs > 0) * (1 - 1 / number)
            terms = offsets * offsets, offsets * handed, handed * handed
            return PartialMoments(
                kept[-1].copy(), mean[-1].copy(), *((weights * t).sum(axis=0) for t in terms)
            )

        whole = sum_over(rows.device, of_tile, tiles)
        return PartialMoments(*map(rows.device.to_host, vars(whole).values()))

    offsets = np.array([0, *(part.stop for part in slices_of(len(cells), CELLS_PER_GROUP))])
    per_cell = scale * shares.multipliers[cells], np.arange(1.0, len(cells) + 1)
    parts = shares.counts.map_groups(of_rows, cells, offsets, *per_cell)
    whole = reduce(add, parts)
    return whole.mean, np.sqrt(np.maximum(whole.squares, 0) / (shares.detections[genes] - 1))
