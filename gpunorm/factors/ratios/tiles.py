"""Sparse rows padded to rectangles, in which one sort orders the values of many cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import Rows

# Room for the sixteen or so float64 arrays that are made from a tile.
BYTES_PER_ENTRY = 128


@dataclass(frozen=True)
class Tile:
    """Cells x the length of the longest. Padding has the value 0, and any gene."""

    device: Device
    values: Array  # float64
    genes: Array
    lengths: Array


def similar_rows(rows: Rows) -> list[np.ndarray]:
    """Row numbers, in blocks that fit a tile and need little padding."""
    lengths = np.maximum(rows.device.to_host(rows.ends - rows.starts), 1)  # synchronizes
    order = np.argsort(-lengths, kind="stable")
    descending, budget = lengths[order], rows.device.tile_bytes() // BYTES_PER_ENTRY
    blocks, start = [], 0
    while start < len(order):
        width = int(descending[start])
        half_as_long = len(order) - np.searchsorted(descending[::-1], width // 2, "right")
        stop = min(start + max(budget // width, 1), int(half_as_long))
        blocks.append(order[start:stop])
        start = stop
    return blocks


def tile_of(rows: Rows, gene_mask: Array) -> Tile:
    """Genes outside the mask get the value 0."""
    device, xp = rows.device, rows.device.xp
    lengths = rows.ends - rows.starts
    width = int(lengths.max())  # synchronizes
    if width == 0:
        return Tile(device, xp.zeros((len(rows), 1)), xp.zeros((len(rows), 1), np.intp), lengths)
    columns = xp.arange(width)
    entries = xp.minimum(rows.starts[:, None] + columns, xp.maximum(rows.ends - 1, 0)[:, None])
    genes = rows.genes.take(entries).astype(np.intp)
    counted = (columns < lengths[:, None]) & gene_mask.take(genes)
    return Tile(device, rows.values.take(entries).astype(np.float64) * counted, genes, lengths)


def for_tiles(
    function: Callable[..., Array], rows: Rows, gene_mask: Array, *per_row: Array
) -> Array:
    """`function(tile, *per_row)`, which gives an entry or a row a cell, in the order of `rows`."""
    device, blocks = rows.device, similar_rows(rows)

    def apply(block: np.ndarray) -> Array:
        members = device.asarray(block)
        with np.errstate(divide="ignore", invalid="ignore"):  # in padding, which is masked
            return function(tile_of(rows[members], gene_mask), *(a[members] for a in per_row))

    results = device.xp.concatenate(device.map(apply, blocks))
    return results[device.asarray(np.argsort(np.concatenate(blocks)))]


def entries_at(tile: Tile, array: Array, columns: Array) -> Array:
    """One entry of each row, as a column. Places beyond an end give the entry at that end."""
    xp = tile.device.xp
    return xp.take_along_axis(array, xp.clip(columns, 0, array.shape[1] - 1)[:, None], axis=1)
