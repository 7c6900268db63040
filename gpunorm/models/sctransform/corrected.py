"""Corrected counts: those that would give the same residuals in a cell of one common total."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix import Rows, View
from gpunorm.matrix.disk.blocks import to_scratch
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import Transform
from gpunorm.matrix.view import Chunk
from gpunorm.models.sctransform.residuals import Residuals


@dataclass(frozen=True)
class Corrected(Transform):
    #: Neither clipped nor centred.
    residuals: Residuals
    total: float
    remedy = "gpunorm.pp.sctransform with `corrected_counts=True` stores them as a sparse matrix."

    @property
    def width(self) -> int:
        return self.residuals.width

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        xp, model, (sizes, samples) = rows.device.xp, self.residuals.model, per_cell
        means = self.total * model.rates
        deviations = xp.sqrt(means + model.dispersions * means**2)

        def fill_part(part: slice) -> None:
            tile = self.residuals.tile(rows[part], (sizes[part], samples[part]), np.float64)
            own = samples[part] if len(means) > 1 else slice(None)
            tile *= deviations[own]
            tile += means[own]
            out[part] = xp.rint(xp.maximum(tile, 0, out=tile), out=tile)
            out[part] *= sizes[part, None] > 0

        rows.device.map(
            fill_part, slices_of(len(rows), rows.device.tile_bytes() // (16 * self.width))
        )

    def taking(self, device: Device, order: np.ndarray) -> "Corrected":
        return Corrected(self.residuals.taking(device, order), self.total)


def as_sparse(view: View) -> Any:
    """As CSR. From a file or Dask, it is in host memory or, over the budget, a temporary file."""
    dtype, source = view.dtype, view.matrix.source

    def corrected_counts(chunk: Chunk) -> Any:
        device = chunk.rows.device

        def of_part(part: slice) -> Any:
            tile = chunk[part].tile(dtype)
            places = device.xp.flatnonzero(tile != 0)
            values, places = device.to_host(tile.ravel()[places]), device.to_host(places)
            offsets = np.searchsorted(places, np.arange(len(tile) + 1) * tile.shape[1])
            return scipy.sparse.csr_matrix((values, places % tile.shape[1], offsets), tile.shape)

        return scipy.sparse.vstack(device.map(of_part, chunk.parts(dtype)), format="csr")

    blocks = source.map(*view.matrix.bound(view.on_rows(corrected_counts), view.per_cell))
    # A cell has about as many non-zeros as before, which is at most its total.
    n_bytes = (dtype.itemsize + 4) * np.minimum(view.per_cell[0], view.shape[1]).sum()
    if source.is_streamed and n_bytes > Budget.current().kept:
        return to_scratch(blocks, view.shape)
    return source.home.sparse.csr_matrix(scipy.sparse.vstack(list(blocks), format="csr"))
