"""A store of rows, and how functions are run over it. `RowMatrix` documents the operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gpunorm.base.errors import TooLargeError
from gpunorm.base.progress import progress, step_of
from gpunorm.base.slices import slices_within
from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows

RowFunction: TypeAlias = Callable[..., Any]
#: Arrays on the host or the device, with one entry or row a cell.
CellArrays: TypeAlias = tuple[Array, ...]


def members_of(blocks: list[slice], offsets: np.ndarray) -> list[slice]:
    """For slices of groups, those of their members."""
    return [slice(int(offsets[block.start]), int(offsets[block.stop])) for block in blocks]


class Source(ABC):
    #: Whether the matrix may be larger than memory. Such a source also has `blocks`.
    is_streamed = False
    shows_progress = True
    #: Whether a result of the matrix's form and type may take the place of its values.
    overwrites = False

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

    @property
    def sends_to_gpu(self) -> bool:
        return (self.home.kind, self.device.kind) == ("cpu", "cuda")

    @property
    def is_at_hand(self) -> bool:
        """Whether scattered rows are read as quickly as consecutive ones."""
        return not self.is_streamed

    @abstractmethod
    def row_bytes(self) -> np.ndarray:
        """For each row, the working memory that reading it can take."""

    @abstractmethod
    def read(self, cells: slice | np.ndarray) -> Rows:
        """The given rows, in the given order."""

    def transformed(self, function: RowFunction, per_cell: CellArrays) -> Any:
        """For `computed`: a matrix in memory like the input, with new non-zeros."""
        raise NotImplementedError

    def add_up_duplicates(self) -> None:
        """From now on, deliver the entries that a row holds for one gene as their sum."""
        raise NotImplementedError(f"{type(self).__name__} cannot hold duplicates")

    def prepare_for_passes(self) -> None:
        """Several passes follow, so a source that would upload its rows for each does so now."""
        return

    def has_room_to_upload(self, n_bytes: int) -> bool:
        """The matrix may take half of the GPU's free memory, and leaves the rest for the work."""
        return n_bytes <= self.device.free_bytes() // 2

    def on_host(self) -> "Source | None":
        """If each pass sends the rows to a GPU again: a source that leaves them on the host."""
        return None

    def in_background(self) -> "Source | None":
        """If another thread may pass over the rows beside the caller: a source for it."""
        return None

    def map(self, function: RowFunction, per_cell: CellArrays) -> Iterator[Any]:
        return (function(rows, *arrays) for _, rows, arrays in self.chunks(function, per_cell))

    def sum(self, function: RowFunction, per_cell: CellArrays) -> Any:
        return sum(self.map(function, per_cell))

    def accumulate(
        self, function: RowFunction, shape: tuple[int, ...], per_cell: CellArrays
    ) -> Array:
        totals = self.device.xp.zeros(shape)
        for _, rows, arrays in self.chunks(function, per_cell):
            function(rows, *arrays, totals)
        return totals

    def map_groups(
        self,
        function: RowFunction,
        cells: np.ndarray,
        offsets: np.ndarray,
        per_member: CellArrays,
        bytes_per_group: int,
    ) -> Iterator[Any]:
        costs = np.add.reduceat(self.row_bytes()[cells], offsets[:-1]) + bytes_per_group
        blocks = slices_within(costs, self.device.chunk_bytes())
        slices = self.watched(function, members_of(blocks, offsets))
        for groups, members in zip(blocks, slices, strict=True):
            yield function(self.read(cells[members]), groups, *self.values_of(per_member, members))

    def computed(self, function: RowFunction, width: int | None, per_cell: CellArrays) -> Any:
        """`function(rows, *per_cell, out)` fills dense rows or, without a width, the non-zeros."""
        if width is None:
            return self.transformed(function, per_cell)
        row_bytes = width * self.float_dtype.itemsize
        needed, free = self.shape[0] * row_bytes, self.home.free_bytes()
        if needed > free:
            raise TooLargeError(
                f"The dense result, {self.shape[0]:,} x {width:,}, needs {needed / 1e9:,.1f} GB, "
                f"but only {free / 1e9:,.1f} GB of memory is free."
            )
        result = self.home.xp.empty((self.shape[0], width), self.float_dtype)
        for cells, rows, arrays in self.chunks(function, per_cell, row_bytes):
            self.fill(result[cells], function, rows, arrays)
        return result

    def blocks(
        self, function: RowFunction, width: int | None, per_cell: CellArrays
    ) -> Iterator[Any]:
        """The same, as consecutive blocks in host memory."""
        raise NotImplementedError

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
        self, function: RowFunction, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        """Those on which the function is to be run."""
        for cells in self.watched(function, self.cut(bytes_per_row)):
            yield cells, self.read(cells), self.values_of(per_cell, cells)

    def watched(self, function: RowFunction, parts: list[slice]) -> Iterator[slice]:
        n_cells = parts[-1].stop if parts else 0
        with progress(step_of(function) * self.shows_progress, n_cells) as advance:
            for part in parts:
                yield part
                advance(part.stop - part.start)

    def cut(self, bytes_per_row: int) -> list[slice]:
        """The chunks, for work that needs this much more for each row."""
        costs = self.row_bytes() + bytes_per_row
        return slices_within(costs, self.device.chunk_bytes(), self.most_cells)

    def values_of(self, per_cell: CellArrays, cells: slice) -> CellArrays:
        return tuple(self.device.asarray(array[cells]) for array in per_cell)
