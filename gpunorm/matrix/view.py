"""A matrix under a transform, computed a chunk at a time. Statistics and writers take these."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import numpy as np

from gpunorm.base.errors import if_too_large
from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.device.summing import sum_over
from gpunorm.matrix.row_matrix import Matrix, RowMatrix
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.source import CellArrays, RowFunction
from gpunorm.matrix.transform import SparseTransform, Transform


@dataclass(frozen=True)
class Chunk:
    """Some cells of a view, on the device."""

    rows: Rows
    transform: Transform
    per_cell: CellArrays

    def __getitem__(self, cells: slice | Array) -> "Chunk":
        return Chunk(self.rows[cells], self.transform, tuple(each[cells] for each in self.per_cell))

    def tile(self, dtype: Any = np.float32) -> Array:
        return self.transform.tile(self.rows, self.per_cell, dtype)

    def parts(self, dtype: Any = np.float32) -> list[slice]:
        """Those whose tiles have a handy size. Very wide ones still need rows, for speed."""
        device, row_bytes = self.rows.device, 2 * np.dtype(dtype).itemsize * self.transform.width
        least = min(256 * row_bytes, device.chunk_bytes())
        return slices_of(len(self.rows), max(device.tile_bytes(), least) // row_bytes)


@dataclass(frozen=True)
class View:
    matrix: RowMatrix
    transform: Transform
    #: The transform's parameters for each cell.
    per_cell: CellArrays = ()
    ndim = 2

    @classmethod
    def sparse(
        cls, matrix: RowMatrix, kind: type[SparseTransform], *fields: Any, per_cell: CellArrays = ()
    ) -> "View":
        """Of all genes, under a transform of that kind."""
        genes = np.arange(matrix.n_genes)
        return cls(matrix, kind(genes, matrix.device.asarray(genes, np.int32), *fields), per_cell)

    @property
    def device(self) -> Device:
        return self.matrix.device

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.n_cells, self.transform.width

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.source.float_dtype

    def taking(self, columns: np.ndarray) -> "View":
        return replace(self, transform=self.transform.taking(self.device, columns))

    def on_rows(self, function: RowFunction) -> RowFunction:
        """`function(chunk, *more)` as one of rows, `per_cell` and more arrays."""
        transform, n_own = self.transform, len(self.per_cell)

        @wraps(function)
        def on_chunk(rows: Rows, *arrays: Array) -> Any:
            return function(Chunk(rows, transform, arrays[:n_own]), *arrays[n_own:])

        return on_chunk

    def sum(self, function: RowFunction, *per_cell: Array) -> Any:
        """The sum of `function(chunk, *per_cell)` over the chunks."""
        return self.matrix.sum(self.on_rows(function), *self.per_cell, *per_cell)

    def sum_tiles(
        self, function: Callable[..., Array], *per_cell: Array, dtype: Any = np.float32
    ) -> Array:
        """The sum of `function(tile, *per_cell)` over tiles of that type, in float64."""

        @wraps(function)
        def add_up(chunk: Chunk, *arrays: Array) -> Array:
            def term(part: slice) -> Array:
                own = (each[part] for each in arrays)
                return function(chunk[part].tile(dtype), *own).astype(np.float64)

            return sum_over(chunk.rows.device, term, chunk.parts(dtype))

        return self.sum(add_up, *per_cell)

    def stack_tiles(
        self, function: Callable[[Array], Array], dtype: Any = np.float32
    ) -> np.ndarray:
        """The rows of `function(tile)` for all cells, on the host."""

        @wraps(function)
        def of_chunk(chunk: Chunk) -> Array:
            device = chunk.rows.device
            parts = device.map(lambda part: function(chunk[part].tile(dtype)), chunk.parts(dtype))
            return device.xp.concatenate(parts)

        return self.matrix.stack(self.on_rows(of_chunk), *self.per_cell)

    def on_host(self, dtype: Any) -> np.ndarray:
        return self.stack_tiles(lambda tile: tile, dtype)

    def compute(self) -> Matrix:
        """All values, where the input lives. If zeros stay zero, they are in its format."""
        with if_too_large(self.transform.remedy):
            return self.matrix.source.computed(*self._writing())

    def blocks(self) -> Iterator[Any]:
        """The same for a streamed matrix, as consecutive blocks in host memory."""
        return self.matrix.source.blocks(*self._writing())

    def _writing(self) -> tuple[RowFunction, int | None, CellArrays]:
        transform, write, width = self.transform, self.transform.fill, self.shape[1]
        if isinstance(transform, SparseTransform) and np.array_equal(
            transform.genes, np.arange(self.matrix.n_genes)
        ):
            write, width = transform.rewrite, 0
        function, per_cell = self.matrix.bound(
            wraps(write)(lambda rows, *arrays: write(rows, arrays[:-1], arrays[-1])), self.per_cell
        )
        return function, width or None, per_cell
