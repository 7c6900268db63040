"""Totals without the genes that dominate some cell (Weinreb, Wolock and Klein 2018)."""

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix import Matrix, RowMatrix, as_counts
from gpunorm.matrix.in_place import InPlaceSource
from gpunorm.matrix.scaling import _cpu, _cuda
from gpunorm.matrix.scaling.values import row_sums


def totals_without_dominant_genes(
    X: Matrix, values: RowMatrix, max_fraction: float, device: DeviceLike
) -> np.ndarray:
    """`values` are those of X."""
    X = values.source.matrix if isinstance(values.source, InPlaceSource) else X
    home = device_holding(X, resolve_device(device))
    if isinstance(X, home.xp.ndarray):
        return _of_array(X, row_sums(values) * max_fraction, home)
    counts = as_counts(X, device, check=lambda counts, survey: None)
    marks = counts.sum(
        lambda rows, limits: rows.device.kernels(_cpu, _cuda).mark_large(rows, limits),
        counts.totals * max_fraction,
    )
    ordinary = counts.device.to_host(marks) == 0
    return counts.restricted_to(ordinary).totals if ordinary.any() else np.zeros(counts.n_cells)


def _of_array(X: Array, limits: np.ndarray, home: Device) -> np.ndarray:
    """Making a dense array sparse would take longer than all of this."""
    X, column = home.xp.asarray(X), home.asarray(limits[:, None], X.dtype)
    tiles = slices_of(X.shape[0], max(home.tile_bytes() // X.shape[1], 1024))
    marks = home.map(lambda cells: (X[cells] > column[cells]).any(axis=0), tiles)
    weights = (~home.xp.stack(marks).any(axis=0)).astype(X.dtype)
    totals = home.xp.concatenate(home.map(lambda cells: X[cells] @ weights, tiles))
    return home.to_host(totals).astype(np.float64)
