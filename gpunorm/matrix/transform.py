"""A normalization as data: the genes' parameters, and a rule that turns rows into values.

The cells' parameters stay in the `View`, which hands each chunk its part as `per_cell`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix.entries import N_TEMPORARIES, entries_of, tiles_of
from gpunorm.matrix.rows import Rows, columns_of
from gpunorm.matrix.source import CellArrays


class Transform(ABC):
    #: For a user whose memory cannot hold all values.
    remedy = "Choose fewer genes."

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        """Write the rows' values to a dense array."""

    def tile(self, rows: Rows, per_cell: CellArrays, dtype: Any = np.float32) -> Array:
        self.fill(rows, per_cell, out := rows.device.xp.empty((len(rows), self.width), dtype))
        return out

    def taking(self, device: Device, order: np.ndarray) -> "Transform":
        """The transform whose column i is this one's column `order[i]`."""
        return _Taken(self, device.asarray(order))

    def split(self, device: Device, per_cell: CellArrays) -> "Split | None":
        """For all cells' arrays: its sparse and its low-rank part, if it knows them."""
        return None


@dataclass(frozen=True)
class Split:
    """Values as S + Z. S is about as sparse as the counts, and alone needs large products.

    Z holds what zero counts would give. For a cell, it is `basis @ coefficients[batch]`.
    """

    #: Yields S, with the densest columns first.
    sparse: Transform
    #: For each of its columns, the whole transform's.
    order: np.ndarray
    #: Batches x terms x columns, in float64 on the device. Without them, Z is 0.
    coefficients: Array | None = None
    #: `basis(device, *per_cell)` gives cells x terms, with ones last; and the cells' batches.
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
    """One under which zeros stay zero."""

    #: The gene of each column, on the host; and on the device, each gene's column or -1.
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

    def taking(self, device: Device, order: np.ndarray) -> Self:
        genes = self.genes[order]
        return replace(
            self, genes=genes, columns=device.asarray(columns_of(genes, len(self.columns)))
        )


@dataclass(frozen=True)
class Entrywise(SparseTransform):
    """For methods that are written in array operations."""

    #: `rule(entries, *per_cell)` gives their values, of which `log` takes log(1 + value).
    rule: Callable[..., Array]
    log: bool

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        rows.device.map(
            lambda part: self._write(rows[part], [each[part] for each in per_cell], out),
            tiles_of(rows, n_arrays=N_TEMPORARIES),
        )

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        out.fill(0)
        for part in tiles_of(rows, n_arrays=N_TEMPORARIES):
            self._write(rows[part], [each[part] for each in per_cell], out[part])

    def _write(self, rows: Rows, per_cell: list[Array], out: Array) -> None:
        xp, entries = rows.device.xp, entries_of(rows)
        values = self.rule(entries, *per_cell)
        values = (xp.log1p(values) if self.log else values).astype(out.dtype)
        if out.ndim == 1:
            out[entries.places] = values
            return
        kept = xp.flatnonzero((columns := self.columns[entries.genes]) >= 0)
        out[entries.rows[kept], columns[kept]] = values[kept]
