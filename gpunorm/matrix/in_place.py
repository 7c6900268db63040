"""Floats in host or GPU memory, whose values are overwritten where they lie."""

import math
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.source import CellArrays, RowFunction, Source

# Few enough to be added up in float32.
COLUMNS_PER_TILE = 256


class InPlaceSource(Source):
    """Its rows have no genes. Without `by_row`, they are whatever runs the layout has."""

    def __init__(self, matrix: Any, home: Device, device: Device, by_row: bool) -> None:
        super().__init__(matrix, home, device)
        self.matrix = matrix
        #: Of a column-major array, as pandas leaves one. Copying its rows takes 25 times as long.
        self.column_tiles: list[Array] = []
        if home.sparse.issparse(matrix):
            self._array = matrix.data[:, None]
            self._offsets = home.to_host(matrix.indptr).astype(np.int64)
        else:
            array = matrix.view(np.ndarray) if home.kind == "cpu" else matrix  # not np.matrix
            by_column = array.flags.f_contiguous and not array.flags.c_contiguous
            if by_column and by_row and home.kind == device.kind:
                self.column_tiles = [
                    array[:, p] for p in slices_of(array.shape[1], COLUMNS_PER_TILE)
                ]
            self._array = array.T if by_column and not by_row else array
            self._array = self._array if array.ndim > 1 else self._array[..., None][..., None]
            self._offsets = np.arange(len(self._array) + 1)
        self.shape = len(self._offsets) - 1, math.prod(self._array.shape[1:])

    def row_bytes(self) -> np.ndarray:
        return np.diff(self._offsets) * self.shape[1] * self._array.dtype.itemsize

    def read(self, cells: Any) -> Rows:
        """A view where the layout allows, and otherwise a copy."""
        values = self.device.fetch(self.home.asarray(self._part(cells)), self.home).ravel()
        bounds = self._offsets[cells.start : cells.stop + 1] - self._offsets[cells.start]
        bounds = self.device.asarray(bounds * self.shape[1], np.int64)
        return Rows(
            self.device, 0, values, self.device.xp.empty(0, np.int32), bounds[:-1], bounds[1:]
        )

    def transformed(self, function: RowFunction, per_cell: CellArrays) -> Any:
        for cells, rows, arrays in self.chunks(function, per_cell):
            function(rows, *arrays, rows.values)
            part = self._part(cells)
            if not (part.flags.c_contiguous and self.home.kind == self.device.kind):
                part[...] = self.home.fetch(rows.values.reshape(part.shape), self.device)
        return self.matrix

    def _part(self, cells: slice) -> Array:
        return self._array[int(self._offsets[cells.start]) : int(self._offsets[cells.stop])]
