"""A dense matrix that is computed from the counts a tile of rows at a time, for PCA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.device.summing import sum_over
from gpunorm.matrix import Counts, Rows
from gpunorm.stats import _cpu, _cuda

Result = TypeVar("Result")

#: Beyond this, the genes x genes covariance takes too much memory.
MOST_GENES_FOR_COVARIANCE = 5000
#: Short sums keep float32's rounding small.
ROWS_PER_SUM = 32_768


@dataclass(frozen=True)
class TiledMatrix:
    counts: Counts
    width: int
    #: `tile(rows, *per_cell)` gives the values of some rows, in float32.
    tile: Callable[..., Array]
    per_cell: tuple[np.ndarray, ...]

    def sum(self, function: Callable[..., Array], description: str) -> Array:
        """The sum of `function(tile, *per_cell)` over the tiles, in float64."""
        tile, width = self.tile, self.width

        def add_up(rows: Rows, *per_cell: Array) -> Array:
            def term(part: slice) -> Array:
                own = [each[part] for each in per_cell]
                return function(tile(rows[part], *own), *own).astype(np.float64)

            return sum_over(rows.device, term, _tiles(rows, width))

        return self.counts.sum(add_up, *self.per_cell, description=description)

    def stack(self, function: Callable[[Array], Array], description: str) -> np.ndarray:
        """The rows of `function(tile)` for all cells, on the host."""
        tile, width = self.tile, self.width

        def of_chunk(rows: Rows, *per_cell: Array) -> Array:
            def of_tile(part: slice) -> Array:
                return function(tile(rows[part], *(each[part] for each in per_cell)))

            return rows.device.xp.concatenate(rows.device.map(of_tile, _tiles(rows, width)))

        return self.counts.stack(of_chunk, *self.per_cell, description=description)


def _tiles(rows: Rows, width: int) -> list[slice]:
    # Very wide tiles still need enough rows for the products to run at speed.
    return slices_of(len(rows), max(rows.device.tile_bytes() // (8 * width), 256))


def write_gram_matrix(
    device: Device, n_rows: int, make: Callable[[slice], tuple[Array, Result]], out: Array
) -> list[Result]:
    """Write the sum of tile' tile to the lower triangle of `out`. It is quickest for sparse tiles
    with the densest columns first.

    `make(rows)` returns a tile and any other result. Those results are returned in order.
    """
    gram = device.kernels(_cpu, _cuda).Gram(device, len(out))

    def put(task: tuple[int, slice]) -> Result:
        slot, part = task
        tile, result = make(part)
        gram.put(slot, tile)
        return result

    tiles, results = slices_of(n_rows, gram.tile_height), []
    for slab in slices_of(len(tiles), gram.n_slots):
        results += device.map(put, enumerate(tiles[slab]))
        gram.add(len(tiles[slab]))
    gram.write(out)
    return results
