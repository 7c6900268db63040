"""Dense matrices in host or GPU memory, as rows a chunk at a time."""

from typing import Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows, rows_from_dense, value_dtype
from gpunorm.matrix.source import CellArrays, RowFunction, Source

# A block without zeros: its copy, the positions and their remainders, the values and the genes.
BYTES_PER_ENTRY = 40
# Without the positions, and with room for a result.
BYTES_PER_FULL_ENTRY = 20


class DenseSource(Source):
    """Its rows hold the non-zeros."""

    def __init__(self, matrix: Array, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        self._matrix = matrix
        self._on_device: Array | None = None

    def prepare_for_passes(self) -> None:
        dtype = value_dtype(self._matrix.dtype)
        if self.sends_to_gpu and self.has_room_to_upload(self._matrix.size * dtype.itemsize):
            self._on_device = self.device.upload(self._matrix, dtype)

    def on_host(self) -> Source | None:
        is_resent = self.sends_to_gpu and self._on_device is None
        return type(self)(self._matrix, self.home, self.home) if is_resent else None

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
        if self._on_device is not None:
            return self._on_device[
                cells if isinstance(cells, slice) else self.device.asarray(cells)
            ]
        block = self._matrix[cells if isinstance(cells, slice) else self.home.asarray(cells)]
        return self.device.fetch(self.home.asarray(block, value_dtype(block.dtype)), self.home)


class FullSource(DenseSource):
    """Its rows hold every entry, and so are views of a matrix in C's order."""

    def __init__(self, matrix: Array, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        self._genes = device.xp.empty(0, np.int32)

    def row_bytes(self) -> np.ndarray:
        return np.full(self.shape[0], BYTES_PER_FULL_ENTRY * self.shape[1])

    def read(self, cells: slice | np.ndarray) -> Rows:
        xp, block, n_genes = self.device.xp, self._block(cells), self.shape[1]
        if len(self._genes) < block.size:
            self._genes = xp.empty(block.size, np.int32)
            self._genes.reshape(block.shape)[...] = xp.arange(n_genes, dtype=np.int32)
        offsets, genes = xp.arange(len(block) + 1, dtype=np.int64) * n_genes, self._genes
        return Rows(
            self.device, n_genes, block.ravel(), genes[: block.size], offsets[:-1], offsets[1:]
        )

    def computed(self, function: RowFunction, width: int | None, per_cell: CellArrays) -> Any:
        def fill(rows: Rows, *arrays: Array) -> None:
            function(rows, *arrays[:-1], arrays[-1] if width else arrays[-1].ravel())

        shape = self.shape[0], width or self.shape[1]
        if not self.overwrites or (self._matrix.shape, self._matrix.dtype) != (
            shape,
            self.float_dtype,
        ):
            return super().computed(fill, shape[1], per_cell)
        block = self.home.xp.empty((0, shape[1]), self.float_dtype)
        for cells, rows, arrays in self.chunks(function, per_cell):
            if len(block) < len(rows):
                block = self.home.xp.empty((len(rows), shape[1]), self.float_dtype)
            self.fill(block[: len(rows)], fill, rows, arrays)
            self._matrix[cells] = block[: len(rows)]
        return self._matrix
