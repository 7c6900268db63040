"""Transforms with parameters for each gene, which are laid over another: shifts, scales, limits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix import Rows, View
from gpunorm.matrix.scaling.normalize import fill_as_stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import SparseTransform, Transform
from gpunorm.stats import _cpu_columns, _cuda_columns
from gpunorm.stats._cpu_columns import AffineTerms


@dataclass(frozen=True)
class Affine(Transform):
    """(value + shift) * scale, clipped to plus or minus a limit.

    After the inner transform's arrays, each cell has terms, with a 1 last, and a group. Its shifts
    are `terms @ coefficients[group]`.
    """

    inner: Transform
    #: Groups x terms x columns; groups x columns; and one a group. In float64, on the device.
    coefficients: Array
    scales: Array
    limits: Array
    #: In this many last columns, the scaled shift is taken off again, which leaves them sparse.
    n_split: int = 0
    remedy = "Choose fewer genes, or use gpunorm.pp.log_pca, which never holds the values whole."

    @property
    def width(self) -> int:
        return self.inner.width

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        device, (*own, terms, groups) = rows.device, per_cell
        terms, *arrays = (
            each.astype(out.dtype) for each in (terms, self.coefficients, self.scales, self.limits)
        )
        model = AffineTerms(arrays[0], arrays[1], arrays[2], self.width - self.n_split)
        affine_rows = device.kernels(_cpu_columns, _cuda_columns).affine_rows

        def fill_tile(part: slice) -> None:
            self.inner.fill(rows[part], tuple(each[part] for each in own), out[part])
            affine_rows(device, terms[part], groups[part], model, out[part])

        # A tile at a time, so that the second step finds it in the cache.
        device.map(fill_tile, slices_of(len(rows), device.tile_bytes() // (2 * out[0].nbytes)))

    def taking(self, device: Device, order: np.ndarray) -> "Affine":
        coefficients, scales = (
            device.asarray(each[..., device.asarray(order)])
            for each in (self.coefficients, self.scales)
        )
        inner = self.inner.taking(device, order)
        return replace(self, inner=inner, coefficients=coefficients, scales=scales)


def shifted(view: View, coefficients: np.ndarray, terms: Any = None, groups: Any = None) -> View:
    """By default the cells have one term, and are one group."""
    (n_cells, width), n_groups = view.shape, len(coefficients)
    arrays = coefficients, np.ones((n_groups, width)), np.full(n_groups, np.inf)
    transform = Affine(view.transform, *(view.device.asarray(a, np.float64) for a in arrays))
    terms = np.ones((n_cells, 1)) if terms is None else terms
    groups = np.zeros(n_cells, np.int32) if groups is None else groups
    return View(view.matrix, transform, (*view.per_cell, terms, groups))


def scaled(view: View, scales: np.ndarray, limits: np.ndarray) -> View:
    assert isinstance(view.transform, Affine)
    scales, limits = (view.device.asarray(each, np.float64) for each in (scales, limits))
    return replace(view, transform=replace(view.transform, scales=scales, limits=limits))


@dataclass(frozen=True)
class Capped(SparseTransform):
    """min(value * scale, limit), for limits above 0. Each cell has a group."""

    #: Groups x all genes, on the device.
    scales: Array
    limits: Array

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        tables = (each.astype(out.dtype) for each in (self.scales, self.limits))
        rows.device.kernels(_cpu_columns, _cuda_columns).capped_entries(
            rows, *per_cell, *tables, out
        )

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        fill_as_stored(rows, self.columns, out)
        places = per_cell[0][:, None], rows.device.asarray(self.genes)
        out[...] = rows.device.xp.minimum(out * self.scales[places], self.limits[places])


def capped(view: View, scales: np.ndarray, limits: np.ndarray, groups: np.ndarray) -> View:
    """For a view of all stored values."""
    tables = (view.device.asarray(each, np.float64) for each in np.broadcast_arrays(scales, limits))
    return View.sparse(view.matrix, Capped, *tables, per_cell=(groups,))
