"""Dense counts in host or GPU memory, made sparse a chunk at a time."""

from typing import Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows, rows_from_dense, value_dtype
from gpunorm.matrix.source import CellArrays, RowFunction, Source

# A block without zeros: its copy, the positions and their remainders, the values and the genes.
BYTES_PER_ENTRY = 40


class DenseSource(Source):
    def __init__(self, matrix: Array, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        self._matrix = matrix

    def row_bytes(self) -> np.ndarray:
        return np.full(self.shape[0], BYTES_PER_ENTRY * self.shape[1])

    def read(self, cells: slice | np.ndarray) -> Rows:
        return rows_from_dense(self.device, self._block(cells))[0]

    def transformed(self, function: RowFunction, per_cell: CellArrays) -> Any:
        xp = self.device.xp
        result = self.home.xp.empty(self.shape, self.float_dtype)
        for cells in self.watched(function, self.cut(0)):
            rows, positions = rows_from_dense(self.device, self._block(cells))
            values = xp.empty(len(positions), self.float_dtype)
            function(rows, *self.values_of(per_cell, cells), values)
            block = xp.zeros((len(rows), self.shape[1]), self.float_dtype)
            block.ravel()[positions] = values
            result[cells] = self.home.fetch(block, self.device)
        return result

    def _block(self, cells: slice | np.ndarray) -> Array:
        block = self._matrix[cells if isinstance(cells, slice) else self.home.asarray(cells)]
        return self.device.fetch(self.home.asarray(block, value_dtype(block.dtype)), self.home)
