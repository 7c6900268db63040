"""Marks the entries of each row that are left when a share is dropped from each end."""

import numpy as np

from gpunorm.device import Array
from gpunorm.factors.ratios.tiles import Tile, entries_at


def trimmed_by_average_rank(tile: Tile, present: Array, share: float, key: Array) -> Array:
    """Tied entries have their average rank, and stay or go together."""
    xp, (n_present, n_dropped) = tile.device.xp, _numbers(present, share)
    key = xp.where(present, key, np.inf)
    ordered = xp.sort(key, axis=1)
    low, high = (entries_at(tile, ordered, at) for at in (n_dropped, n_present - n_dropped - 1))

    def stays(limit: Array) -> Array:
        rank = ((key < limit).sum(axis=1) + (key <= limit).sum(axis=1) + 1) / 2
        return (key == limit) & ((rank >= n_dropped + 1) & (rank <= n_present - n_dropped))[:, None]

    return ((key > low) & (key < high) | stays(low) | stays(high)) & present


def trimmed_by_position(tile: Tile, present: Array, share: float, *keys: Array) -> Array:
    """Ties in a key are broken by the next one, and at last by the order of the columns."""
    n_present, n_dropped = _numbers(present, share)
    up_to_high = _first(tile, present, n_present - n_dropped, keys)
    return up_to_high & ~_first(tile, present, n_dropped, keys)


def _first(tile: Tile, tied: Array, wanted: Array, keys: tuple[Array, ...]) -> Array:
    xp = tile.device.xp
    chosen = xp.zeros_like(tied)
    for key in keys:
        key = xp.where(tied, key, np.inf)
        limit = entries_at(tile, xp.sort(key, axis=1), wanted - 1)
        below = key < limit
        chosen, tied, wanted = chosen | below, tied & (key == limit), wanted - below.sum(axis=1)
    return chosen | tied & (tied.cumsum(axis=1, dtype=np.int32) <= wanted[:, None])


def _numbers(present: Array, share: float) -> tuple[Array, Array]:
    n_present = present.sum(axis=1)
    return n_present, (n_present * share).astype(np.int64)
