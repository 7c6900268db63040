"""Leaves features that are transformed already, such as centred antibodies, as they are."""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array
from gpunorm.matrix import Rows, View
from gpunorm.matrix.scaling.normalize import fill_as_stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import SparseTransform


def sparing(view: View, features: np.ndarray) -> View:
    """For a view of all features, and the mask of those to leave."""
    if not isinstance(view.transform, SparseTransform):
        raise InputError("This method cannot take the features with negative values. Drop them.")
    spared = view.device.asarray(features)
    return View.sparse(view.matrix, _Sparing, view.transform, spared, per_cell=view.per_cell)


@dataclass(frozen=True)
class _Sparing(SparseTransform):
    inner: SparseTransform
    spared: Array

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        xp, is_spared = rows.device.xp, self.spared[rows.genes]
        self.inner.rewrite(replace(rows, values=rows.values * ~is_spared), per_cell, out)
        out[...] = xp.where(is_spared, rows.values, out)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        fill_as_stored(rows, self.columns, as_stored := rows.device.xp.empty_like(out))
        replace(self.inner, genes=self.genes, columns=self.columns).fill(rows, per_cell, out)
        out[...] = rows.device.xp.where(
            self.spared[rows.device.asarray(self.genes)], as_stored, out
        )
