"""The clusterings' work on a GPU: products of dense tiles by cuBLAS, and kernels/ranks.cu."""

from collections.abc import Iterator

import numpy as np

from gpunorm.device import Array, Device, slices_of
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import spread_rows

THREADS = 256


def scores(features: Rows, basis: Array) -> Array:
    return features.device.xp.concatenate([tile @ basis for tile in _tiles_of(features)])


def moments(features: Rows, basis: Array) -> Array:
    xp = features.device.xp
    return sum(
        xp.concatenate([tile.T @ (tile @ basis), tile.sum(axis=0)[:, None]], axis=1)
        for tile in _tiles_of(features)
    )


def closest(
    rows: Rows, multipliers: Array, columns: Array, basis: Array, directions: Array, offsets: Array
) -> Array:
    tiles = _tiles(rows, multipliers, True, columns, len(basis))
    points = rows.device.xp.concatenate([tile @ basis for tile in tiles])
    return best_columns(rows.device, points @ directions, offsets)


def best_columns(device: Device, closeness: Array, offsets: Array) -> Array:
    return (closeness + offsets).argmax(axis=1)


def sums_by_label(device: Device, points: Array, labels: Array, n_labels: int) -> Array:
    """Adds up each label's points by a product, since atomic sums would differ from run to run."""
    return (device.xp.arange(n_labels)[:, None] == labels).astype(points.dtype) @ points


def _tiles_of(features: Rows) -> Iterator[Array]:
    xp, width = features.device.xp, features.n_genes
    return _tiles(features, xp.ones(len(features)), False, xp.arange(width, dtype=np.int32), width)


def _tiles(
    rows: Rows, multipliers: Array, take_log: bool, columns: Array, width: int
) -> Iterator[Array]:
    """The rows as dense tiles, each of which overwrites the last."""
    parts = slices_of(len(rows), rows.device.tile_bytes() // (16 * width))
    scratch = rows.device.xp.empty((-(-len(rows) // len(parts)), width))
    for part in parts:
        tile = scratch[: part.stop - part.start]
        spread_rows(rows[part], multipliers[part], take_log, columns, tile)
        yield tile


def rank_rows(device: Device, counts: Array, out: Array) -> None:
    arguments = counts, device.xp.sort(counts, axis=1), counts.shape[1], out
    device.launch("ranks.cu", "rank_rows", *arguments, blocks=len(counts), threads=THREADS)
