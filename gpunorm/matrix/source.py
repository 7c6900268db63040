"""A matrix in any storage, and how functions are run over its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpunorm.base.errors import TooLargeError
from gpunorm.base.progress import current_step, progress
from gpunorm.device import Array, Device, slices_within
from gpunorm.matrix.rows import Rows, entries_of

#: Cells x genes: a NumPy or CuPy array, a SciPy or cupyx sparse matrix or array, or one on disk.
Matrix: TypeAlias = Any
Result = TypeVar("Result")
#: Arrays on the host or the device, with one entry or row a cell.
CellArrays: TypeAlias = tuple[Array, ...]
RowFunction: TypeAlias = Callable[..., Any]
#: In place of a result's width: `function(rows, *per_cell)` returns `Rows` with other entries.
NEW_ENTRIES = 0


def members_of(blocks: list[slice], offsets: np.ndarray) -> list[slice]:
    """The slices of the groups' members, for slices of groups."""
    return [slice(int(offsets[block.start]), int(offsets[block.stop])) for block in blocks]


class Source(ABC):
    """A store of rows, and how functions are run over it. `RowMatrix` documents the operations."""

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
        """Serves `computed` with a matrix in memory like the input, which has new non-zeros."""
        raise NotImplementedError

    def rebuilt(self, function: RowFunction, per_cell: CellArrays) -> Any:
        """Serves `computed` with a matrix of `NEW_ENTRIES`, which is sparse if the input is."""

        def spread(rows: Rows, *arrays: Array) -> None:
            entries, out = entries_of(function(rows, *arrays[:-1])), arrays[-1]
            out.fill(0)
            out[entries.rows, entries.genes] = entries.values

        return self.computed(spread, self.shape[1], per_cell)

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
        """A source that leaves the rows on the host, if each pass sends them to a GPU again."""
        return None

    def in_background(self) -> "Source | None":
        """A source for another thread, if that may pass over the rows beside the caller."""
        return None

    def map(self, function: RowFunction, per_cell: CellArrays) -> Iterator[Any]:
        return (function(rows, *arrays) for _, rows, arrays in self.chunks(per_cell))

    def sum(self, function: RowFunction, per_cell: CellArrays) -> Any:
        return sum(self.map(function, per_cell))

    def accumulate(
        self, function: RowFunction, shape: tuple[int, ...], per_cell: CellArrays
    ) -> Array:
        totals = self.device.xp.zeros(shape)
        for _, rows, arrays in self.chunks(per_cell):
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
        slices = self.watched(members_of(blocks, offsets))
        for groups, members in zip(blocks, slices, strict=True):
            yield function(self.read(cells[members]), groups, *self.values_of(per_member, members))

    def computed(self, function: RowFunction, width: int | None, per_cell: CellArrays) -> Any:
        """The matrix that `function(rows, *per_cell, out)` fills: `width` columns, or non-zeros."""
        if width is None:
            return self.transformed(function, per_cell)
        if width == NEW_ENTRIES:
            return self.rebuilt(function, per_cell)
        row_bytes = width * self.float_dtype.itemsize
        needed, free = self.shape[0] * row_bytes, self.home.free_bytes()
        if needed > free:
            raise TooLargeError(
                f"The dense result, {self.shape[0]:,} x {width:,}, needs {needed / 1e9:,.1f} GB, "
                f"but only {free / 1e9:,.1f} GB of memory is free."
            )
        result = self.home.xp.empty((self.shape[0], width), self.float_dtype)
        for cells, rows, arrays in self.chunks(per_cell, row_bytes):
            self.fill(result[cells], function, rows, arrays)
        return result

    def blocks(
        self, function: RowFunction, width: int | None, per_cell: CellArrays
    ) -> Iterator[Any]:
        """The result of `computed`, as consecutive blocks in host memory."""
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
        self, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        """Consecutive chunks of all cells: their slice, rows and part of `per_cell`."""
        for cells in self.watched(self.cut(bytes_per_row)):
            yield cells, self.read(cells), self.values_of(per_cell, cells)

    def watched(self, parts: list[slice]) -> Iterator[slice]:
        n_cells = parts[-1].stop if parts else 0
        with progress(current_step() * self.shows_progress, n_cells) as advance:
            for part in parts:
                yield part
                advance(part.stop - part.start)

    def cut(self, bytes_per_row: int) -> list[slice]:
        """The chunks, for work that needs this much more for each row."""
        costs = self.row_bytes() + bytes_per_row
        return slices_within(costs, self.device.chunk_bytes(), self.most_cells)

    def values_of(self, per_cell: CellArrays, cells: slice) -> CellArrays:
        return tuple(self.device.asarray(array[cells]) for array in per_cell)


@dataclass(frozen=True)
class _KeptAndSum:
    """Sources add up their chunks in order, so what is kept stays in order."""

    kept: list[Any]
    total: Any

    def __add__(self, other: "_KeptAndSum") -> "_KeptAndSum":
        return _KeptAndSum(self.kept + other.kept, self.total + other.total)

    def __radd__(self, zero: int) -> "_KeptAndSum":
        return self


@dataclass(frozen=True)
class RowMatrix:
    """A matrix in any storage, and the ways to run a function over it.

    The function gets a chunk of `Rows` and, on the device, that chunk's part of each `per_cell`
    array. It may run in another process. So it returns what it finds, changes nothing outside
    itself, and refers to no `RowMatrix` and to no array with an entry for every cell.
    """

    source: Source
    #: `resample(rows, cell numbers)` gives the rows that stand in for the stored ones.
    resample: Callable[[Rows, Array], Rows] | None = field(default=None, kw_only=True)
    #: What `resample` gets for each cell in place of its number, such as its batch.
    resample_keys: np.ndarray | None = field(default=None, kw_only=True)

    @property
    def device(self) -> Device:
        return self.source.device

    @property
    def n_cells(self) -> int:
        return self.source.shape[0]

    @property
    def n_genes(self) -> int:
        return self.source.shape[1]

    def map(self, function: Callable[..., Result], *per_cell: Array) -> list[Result]:
        """The results of `function(rows, *per_cell)` for consecutive chunks of all cells."""
        return list(self.source.map(*self.bound(function, per_cell)))

    def stack(self, function: RowFunction, *per_cell: Array) -> np.ndarray:
        """Stacks the chunks' results, which are device arrays with an entry or row a cell."""
        stacked, filled = np.empty(0), 0
        for part in self.source.map(*self.bound(function, per_cell)):
            if filled == 0:
                stacked = np.empty((self.n_cells, *part.shape[1:]), part.dtype)
            self.device.download(part, stacked[filled : filled + len(part)])
            filled += len(part)
            del part  # so that the next chunk can take its memory
        return stacked

    def sum(self, function: RowFunction, *per_cell: Array) -> Array:
        """Adds up the chunks' results."""
        return self.source.sum(*self.bound(function, per_cell))

    def accumulate(self, function: RowFunction, shape: tuple[int, ...], *per_cell: Array) -> Array:
        """Makes a large sum, to which `function(rows, *per_cell, totals)` adds in place."""
        function, per_cell = self.bound(function, per_cell)
        return self.source.accumulate(function, shape, per_cell)

    def map_and_sum(self, function: RowFunction, *per_cell: Array) -> tuple[list[Any], Any]:
        """Runs a function that returns a pair, and keeps the first results and adds the second."""

        def paired(*arguments: Any) -> _KeptAndSum:
            kept, term = function(*arguments)
            return _KeptAndSum([kept], term)

        result = self.sum(paired, *per_cell)
        return result.kept, result.total

    def map_groups(
        self,
        function: Callable[..., Result],
        cells: np.ndarray,
        offsets: np.ndarray,
        *per_member: Array,
        bytes_per_group: int = 0,
    ) -> Iterator[Result]:
        """Runs `function(rows, groups, *per_member)` on consecutive slices of whole groups.

        Group g is `cells[offsets[g]:offsets[g + 1]]`, in that order, and is not empty.
        `per_member` arrays are in the order of `cells`.
        """
        function, per_member = self.bound(function, per_member, cells)
        return self.source.map_groups(function, cells, offsets, per_member, bytes_per_group)

    def bound(
        self, function: RowFunction, per_cell: CellArrays, cells: np.ndarray | None = None
    ) -> tuple[RowFunction, CellArrays]:
        """What the source is to run. With `cells`, the function is one for groups."""
        if (resample := self.resample) is None:
            return function, per_cell
        at = int(cells is not None)

        def on_resampled(rows: Rows, *arguments: Any) -> Any:
            return function(resample(rows, arguments[at]), *arguments[:at], *arguments[at + 1 :])

        numbers = np.arange(self.n_cells) if cells is None else cells
        keys = numbers if self.resample_keys is None else self.resample_keys[numbers]
        return on_resampled, (keys.astype(np.int64), *per_cell)
