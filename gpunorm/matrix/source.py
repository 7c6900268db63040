"""A store of rows, and how functions are run over it. `Counts` documents the operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.progress import progress
from gpunorm.base.slices import slices_within
from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows

RowFunction: TypeAlias = Callable[..., Any]
#: Arrays on the host or the device, with one entry or row a cell.
CellArrays: TypeAlias = tuple[Array, ...]


class Source(ABC):
    def __init__(self, matrix: Any, home: Device, device: Device) -> None:
        #: Where the matrix lies, and where matrix results go.
        self.home = home
        #: Where its rows are delivered.
        self.device = device
        self.shape: tuple[int, int] = matrix.shape
        #: A user's bound on the cells of a chunk, beside the bound on its bytes.
        self.most_cells: int | None = None
        #: Results are float64 for float64 counts, and float32 for all others.
        self.float_dtype = np.dtype(
            np.float64 if matrix.dtype.kind == "f" and matrix.dtype.itemsize >= 8 else np.float32
        )

    @abstractmethod
    def row_bytes(self) -> np.ndarray:
        """For each row, the working memory that reading it can take."""

    @abstractmethod
    def read(self, cells: slice | np.ndarray) -> Rows:
        """The given rows, in the given order."""

    @abstractmethod
    def transformed(self, function: RowFunction, per_cell: CellArrays, description: str) -> Any: ...

    def add_up_duplicates(self) -> None:
        """From now on, deliver the entries that a row holds for one gene as their sum."""
        raise NotImplementedError(f"{type(self).__name__} cannot hold duplicates")

    def map(self, function: RowFunction, per_cell: CellArrays, description: str) -> Iterator[Any]:
        return (function(rows, *arrays) for _, rows, arrays in self.chunks(per_cell, description))

    def sum(self, function: RowFunction, per_cell: CellArrays, description: str) -> Any:
        return sum(self.map(function, per_cell, description))

    def map_groups(
        self,
        function: RowFunction,
        cells: np.ndarray,
        offsets: np.ndarray,
        per_member: CellArrays,
        description: str,
        bytes_per_group: int,
    ) -> Iterator[Any]:
        costs = np.add.reduceat(self.row_bytes()[cells], offsets[:-1]) + bytes_per_group
        with progress(description, len(cells)) as advance:
            for groups in slices_within(costs, self.device.chunk_bytes()):
                members = slice(int(offsets[groups.start]), int(offsets[groups.stop]))
                rows = self.read(cells[members])
                yield function(rows, groups, *self.values_of(per_member, members))
                advance(len(rows))

    def dense(
        self,
        function: RowFunction,
        width: int,
        per_cell: CellArrays,
        description: str,
        instead: str,
    ) -> Any:
        row_bytes = width * self.float_dtype.itemsize
        needed, free = self.shape[0] * row_bytes, self.home.free_bytes()
        if needed > free:
            raise InputError(
                f"The dense result, {self.shape[0]:,} x {width:,}, needs {needed / 1e9:,.1f} GB, "
                f"but only {free / 1e9:,.1f} GB of memory is free. {instead}"
            )
        result = self.home.xp.empty((self.shape[0], width), self.float_dtype)
        for cells, rows, arrays in self.chunks(per_cell, description, row_bytes):
            self.fill(result[cells], function, rows, arrays)
        return result

    def fill(self, target: Array, function: RowFunction, rows: Rows, arrays: CellArrays) -> None:
        """Have `function(rows, *arrays, out)` compute an array that lies at home."""
        if self.home.kind == self.device.kind:
            function(rows, *arrays, target)
            return
        computed = self.device.xp.empty(target.shape, target.dtype)
        function(rows, *arrays, computed)
        if self.home.kind == "cpu":
            self.device.download(computed, target)
        else:
            self.home.write(target, computed)

    def chunks(
        self, per_cell: CellArrays, description: str, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        for cells in self.slices(description, bytes_per_row):
            yield cells, self.read(cells), self.values_of(per_cell, cells)

    def slices(self, description: str, bytes_per_row: int = 0) -> Iterator[slice]:
        with progress(description, self.shape[0]) as advance:
            for cells in self.cut(bytes_per_row):
                yield cells
                advance(cells.stop - cells.start)

    def cut(self, bytes_per_row: int) -> list[slice]:
        """The chunks, for work that needs this much more for each row."""
        costs = self.row_bytes() + bytes_per_row
        return slices_within(costs, self.device.chunk_bytes(), self.most_cells)

    def values_of(self, per_cell: CellArrays, cells: slice) -> CellArrays:
        return tuple(self.device.asarray(array[cells]) for array in per_cell)
