"""Cells in batches, each of which has a null model of its own."""

from typing import Any

import numpy as np

from gpunorm.base.options import Labels, as_labels
from gpunorm.device import Array, Device


def as_batches(batch: Any, n_cells: int, option: str = "batch") -> Labels:
    """Labels with int32 codes and no unused name. Without `batch`, all cells are in one."""
    if batch is None:
        return Labels(np.zeros(n_cells, np.int32), np.zeros(1, int))
    labels = as_labels(batch, n_cells, option)
    used = np.bincount(labels.codes, minlength=len(labels.names)) > 0
    return Labels((np.cumsum(used, dtype=np.int32) - 1)[labels.codes], labels.names[used])


def in_batch_order(device: Device, codes: Array, n_batches: int) -> tuple[Any, np.ndarray]:
    """An index that brings each batch's rows together, and the batches' offsets in it."""
    if n_batches == 1:
        return slice(None), np.array([0, len(codes)])
    xp = device.xp
    order = xp.argsort(codes, kind="stable")
    offsets = xp.searchsorted(codes[order], xp.arange(n_batches + 1, dtype=codes.dtype))
    return order, device.to_host(offsets)


def by_batch(device: Device, codes: Array) -> tuple[Array, list[tuple[int, slice]]]:
    """An order of the rows that brings each batch together, and each batch's slice of it."""
    n_batches = int(codes.max()) + 1  # synchronizes
    if n_batches == 1:
        return device.xp.arange(len(codes)), [(0, slice(0, len(codes)))]
    order, offsets = in_batch_order(device, codes, n_batches)
    present, ends = np.flatnonzero(np.diff(offsets)).tolist(), offsets.tolist()
    return order, [(batch, slice(ends[batch], ends[batch + 1])) for batch in present]
