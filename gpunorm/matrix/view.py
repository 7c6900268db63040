"""A matrix under a transform, computed a chunk at a time. Statistics and writers take these.

A transform is a normalization as plain host data: the genes' parameters, and a rule that turns rows
into values. So it can be stored as it is. A view holds it with the cells' parameters, and hands
each chunk the transform on the device and its own cells' part of those, as `per_cell`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpunorm.base.errors import if_too_large
from gpunorm.base.progress import step
from gpunorm.device import Array, Device, slices_of, sum_over
from gpunorm.matrix.counts import map_sample, offsets_of_reads
from gpunorm.matrix.row_ops import chosen_entries
from gpunorm.matrix.rows import N_TEMPORARIES, Rows, columns_of, entries_of, tiles_of
from gpunorm.matrix.source import CellArrays, Matrix, RowFunction, RowMatrix


@dataclass(frozen=True)
class Transform(ABC):
    """`fill` and `tile` are for the copy that `on` returns, and all else for that on the host."""

    #: The advice for a user whose memory cannot hold all values.
    remedy = "Choose fewer genes."
    #: Whether zeros stay zero, and no entry's value depends on the cell's other entries.
    is_local = False

    @property
    @abstractmethod
    def width(self) -> int: ...

    def on(self, device: Device) -> Self:
        """A copy with its arrays on the device. Fields that are declared `np.ndarray` stay."""
        moved: dict[str, Any] = {}
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), Transform):
                moved[field.name] = value.on(device)
            elif isinstance(value, np.ndarray) and field.type is not np.ndarray:
                moved[field.name] = device.asarray(value)
        return replace(self, **moved)

    @abstractmethod
    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        """Write the rows' values to a dense array."""

    def tile(self, rows: Rows, per_cell: CellArrays, dtype: Any = np.float32) -> Array:
        self.fill(rows, per_cell, out := rows.device.xp.empty((len(rows), self.width), dtype))
        return out

    def taking(self, order: np.ndarray) -> "Transform":
        """The transform whose column i is this one's column `order[i]`."""
        return _Taken(self, order)

    def split(self, per_cell: CellArrays) -> "Split | None":
        """The values' sparse and low-rank part, if it knows them. `per_cell` is of all cells."""
        return None


@dataclass(frozen=True)
class Split:
    """Values as S + Z. S is about as sparse as the counts, and alone needs large products.

    Z holds what zero counts would give. For a cell, it is `basis @ coefficients[batch]`.
    """

    #: The transform that yields S, with the densest columns first.
    sparse: Transform
    #: For each column of S, the whole transform's column.
    order: np.ndarray
    #: Batches x terms x columns, in float64. Without them, Z is 0.
    coefficients: np.ndarray | None = None
    #: `basis(xp, *per_cell)` gives cells x terms, with ones last; and the cells' batches.
    basis: Callable[..., tuple[Array, Array]] | None = None


@dataclass(frozen=True)
class _Taken(Transform):
    whole: Transform
    order: Array

    @property
    def width(self) -> int:
        return len(self.order)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        out[...] = self.whole.tile(rows, per_cell, out.dtype)[:, self.order]


@dataclass(frozen=True)
class SparseTransform(Transform):
    """A transform under which zeros stay zero."""

    #: The gene of each column; and each gene's column or -1.
    genes: np.ndarray
    columns: Array

    @property
    def width(self) -> int:
        return len(self.genes)

    @abstractmethod
    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        """Write the values of all genes' entries to an array that is laid out like the rows'."""

    def rewritten(self, rows: Rows, per_cell: CellArrays, dtype: Any) -> Rows:
        self.rewrite(rows, per_cell, out := rows.device.xp.empty(len(rows.values), dtype))
        return replace(rows, values=out)

    def taking(self, order: np.ndarray) -> Self:
        genes = self.genes[order]
        return replace(self, genes=genes, columns=columns_of(genes, len(self.columns)))


@dataclass(frozen=True)
class Entrywise(SparseTransform):
    """A sparse transform whose rule is written in array operations."""

    #: `rule(entries, *per_cell)` gives their values, of which `log` takes log(1 + value).
    rule: Callable[..., Array]
    log: bool

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        parts = tiles_of(rows, n_arrays=N_TEMPORARIES)
        rows.device.map(lambda part: self._write(rows, per_cell, part, out), parts)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        out.fill(0)
        for part in tiles_of(rows, n_arrays=N_TEMPORARIES):
            self._write(rows, per_cell, part, out[part])

    def _write(self, rows: Rows, per_cell: CellArrays, part: slice, out: Array) -> None:
        xp, entries = rows.device.xp, entries_of(rows[part])
        values = self.rule(entries, *(each[part] for each in per_cell))
        values = (xp.log1p(values) if self.log else values).astype(out.dtype)
        if out.ndim == 1:
            out[entries.places] = values
            return
        kept = xp.flatnonzero((columns := self.columns[entries.genes]) >= 0)
        out[entries.rows[kept], columns[kept]] = values[kept]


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

    def entries(self, dtype: Any = np.float32) -> Rows:
        """The non-zeros of a local transform's columns. Other genes are dropped first."""
        assert isinstance(self.transform, SparseTransform)
        rows = chosen_entries(self.rows, self.transform.columns)
        return self.transform.rewritten(rows, self.per_cell, dtype)

    def parts(self, dtype: Any = np.float32) -> list[slice]:
        """The slices of cells whose tiles have a handy size, and enough rows to be fast."""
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
        """The view of all genes under a transform of that kind, with these further fields."""
        genes = np.arange(matrix.n_genes)
        return cls(matrix, kind(genes, genes.astype(np.int32), *fields), per_cell)

    @cached_property
    def _on_device(self) -> Transform:
        return self.transform.on(self.device)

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
        return replace(self, transform=self.transform.taking(columns))

    def on_rows(self, function: RowFunction) -> RowFunction:
        """Turns `function(chunk, *more)` into a function of rows, `per_cell` and more arrays."""
        transform, n_own = self._on_device, len(self.per_cell)

        def on_chunk(rows: Rows, *arrays: Array) -> Any:
            return function(Chunk(rows, transform, arrays[:n_own]), *arrays[n_own:])

        return on_chunk

    def sum(self, function: RowFunction, *per_cell: Array, cells: np.ndarray | None = None) -> Any:
        """The sum of `function(chunk, *per_cell)` over the chunks, of all cells or of these."""
        work, per_cell = self.on_rows(function), (*self.per_cell, *per_cell)
        if cells is None:
            return self.matrix.sum(work, *per_cell)
        members = cells, offsets_of_reads(len(cells)), *(each[cells] for each in per_cell)
        return sum(self.matrix.map_groups(lambda rows, _, *own: work(rows, *own), *members))

    def sum_tiles(
        self, function: Callable[..., Array], *per_cell: Array, dtype: Any = np.float32
    ) -> Array:
        """The sum of `function(tile, *per_cell)` over tiles of that type, in float64."""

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

        def of_chunk(chunk: Chunk) -> Array:
            device = chunk.rows.device
            parts = device.map(lambda part: function(chunk[part].tile(dtype)), chunk.parts(dtype))
            return device.xp.concatenate(parts)

        return self.matrix.stack(self.on_rows(of_chunk), *self.per_cell)

    def on_host(self, dtype: Any) -> np.ndarray:
        return self.stack_tiles(lambda tile: tile, dtype)

    def sample(self, cells: np.ndarray) -> np.ndarray:
        """The values of a few cells, as a dense host array in float32."""
        on_host = self.on_rows(lambda chunk: chunk.rows.device.to_host(chunk.tile()))
        return np.concatenate(map_sample(self.matrix, cells, on_host, *self.per_cell))

    @step("Computing the values")
    def compute(self) -> Matrix:
        """All values, where the input lives. If zeros stay zero, they are in its format."""
        with if_too_large(self.transform.remedy):
            return self.matrix.source.computed(*self._writing())

    def blocks(self) -> Iterator[Any]:
        """All values of a streamed matrix, as consecutive blocks in host memory."""
        return self.matrix.source.blocks(*self._writing())

    def _writing(self) -> tuple[RowFunction, int | None, CellArrays]:
        transform, write, width = self._on_device, self._on_device.fill, self.shape[1]
        all_genes = np.arange(self.matrix.n_genes)
        if isinstance(transform, SparseTransform) and np.array_equal(transform.genes, all_genes):
            write, width = transform.rewrite, 0
        function, per_cell = self.matrix.bound(
            lambda rows, *arrays: write(rows, arrays[:-1], arrays[-1]), self.per_cell
        )
        return function, width or None, per_cell
