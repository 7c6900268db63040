"""Copies some genes of some rows, so that later work does not have to skip the others."""

from typing import Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import _cpu_selection, _cuda_selection
from gpunorm.matrix.rows import Rows, columns_of
from gpunorm.matrix.structure import refuse


def selected(rows: Rows, columns: Array | None, width: int) -> Rows:
    """New rows of `width` genes, whose entries lie one after another in their former order.

    `columns` is on the device: each gene's new number or -1, as from `columns_of`. None keeps all.
    To choose rows, pass `rows[cells]`.
    """
    xp, offsets = rows.device.xp, device_offsets(rows.device, selected_lengths(rows, columns))
    n_entries = int(offsets[-1])  # synchronizes
    values, genes = xp.empty(n_entries, rows.values.dtype), xp.empty(n_entries, np.int32)
    result = Rows(rows.device, width, values, genes, offsets[:-1], offsets[1:])
    copy_selected(rows, columns, result)
    return result


def selected_lengths(rows: Rows, columns: Array | None) -> Array:
    """How many entries of each row are chosen. Also checks the genes that `columns` is read at."""
    if columns is None or len(rows) == 0:
        return rows.ends - rows.starts
    lengths = _kernels(rows).count_chosen(rows, columns)
    if int(lengths.min()) < 0:  # synchronizes
        refuse("its indices are out of range")
    return lengths


def copy_selected(rows: Rows, columns: Array | None, out: Rows) -> None:
    """Into rows that have the `selected_lengths`."""
    if len(out.values) and len(rows):
        columns = rows.device.xp.empty(0, np.int32) if columns is None else columns
        _kernels(rows).copy_chosen(rows, columns, out)


def columns_of_mask(device: Device, genes: np.ndarray) -> Array | None:
    return None if genes.all() else device.asarray(columns_of(np.flatnonzero(genes), len(genes)))


def device_offsets(device: Device, lengths: Array) -> Array:
    offsets = device.xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = device.xp.cumsum(lengths)
    return offsets


def _kernels(rows: Rows) -> Any:
    return rows.device.kernels(_cpu_selection, _cuda_selection)
