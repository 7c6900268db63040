"""Validated counts, and the ways to run a function over them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array, Device
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.source import RowFunction, Source

#: Cells x genes: a NumPy or CuPy array, a SciPy or cupyx sparse matrix or array, or one on disk.
Matrix: TypeAlias = Any
Result = TypeVar("Result")

NO_GENE_LEFT = (
    "No gene is left: all of the chosen genes are spike-ins, or other features such as antibodies. "
    "To work on those, take them out as a matrix of their own."
)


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
class Counts:
    """A function that is run over the counts gets a chunk of `Rows` and, on the device, that
    chunk's part of each `per_cell` array.

    It may run in another process. So it returns what it finds, changes nothing outside itself, and
    refers to no `Counts` and to no array with an entry for every cell.
    """

    source: Source
    #: The genes that count. Methods leave the others out of everything that they estimate.
    genes: np.ndarray
    #: Each cell's total over those genes.
    totals: np.ndarray

    @property
    def device(self) -> Device:
        return self.source.device

    @property
    def n_cells(self) -> int:
        return self.source.shape[0]

    @property
    def n_genes(self) -> int:
        return self.source.shape[1]

    def restricted_to(self, mask: np.ndarray) -> "Counts":
        """The same matrix, in which only the masked ones of the present `genes` count."""
        genes = self.genes & mask
        if (genes == self.genes).all():
            return self
        if not genes.any():
            raise InputError(NO_GENE_LEFT)
        return self.summed_over(genes)

    def summed_over(self, genes: np.ndarray) -> "Counts":
        """The same matrix with these `genes`, and its totals taken afresh."""
        return replace(self, genes=genes, totals=self.weighted_totals(genes))

    def weighted_totals(self, gene_weights: np.ndarray) -> np.ndarray:
        """Each cell's sum of count times weight, over all columns."""
        row_totals = self.device.kernels(_cpu, _cuda).row_totals
        on_device = self.device.asarray(gene_weights)
        return self.stack(lambda rows: row_totals(rows, on_device), description="Totals")

    def map(
        self, function: Callable[..., Result], *per_cell: Array, description: str
    ) -> list[Result]:
        """`function(rows, *per_cell)` for consecutive chunks of all cells."""
        return list(self.source.map(function, per_cell, description))

    def stack(self, function: RowFunction, *per_cell: Array, description: str) -> np.ndarray:
        """The same, for a function that returns a device array with an entry or row a cell."""
        parts = self.source.map(function, per_cell, description)
        return np.concatenate([self.device.to_host(part) for part in parts])

    def sum(self, function: RowFunction, *per_cell: Array, description: str) -> Array:
        """The same, for a function whose results are to be added up."""
        return self.source.sum(function, per_cell, description)

    def map_and_sum(
        self, function: RowFunction, *per_cell: Array, description: str
    ) -> tuple[list[Any], Any]:
        """The same, for a function that returns a pair: a result to keep, and one to add up."""

        def paired(*arguments: Any) -> _KeptAndSum:
            kept, term = function(*arguments)
            return _KeptAndSum([kept], term)

        result = self.sum(paired, *per_cell, description=description)
        return result.kept, result.total

    def map_groups(
        self,
        function: Callable[..., Result],
        cells: np.ndarray,
        offsets: np.ndarray,
        *per_member: Array,
        description: str,
        bytes_per_group: int = 0,
    ) -> list[Result]:
        """`function(rows, groups, *per_member)` for consecutive slices of whole groups.

        Group g is `cells[offsets[g]:offsets[g + 1]]`, in that order, and is not empty.
        `per_member` arrays are in the order of `cells`.
        """
        return list(
            self.source.map_groups(
                function, cells, offsets, per_member, description, bytes_per_group
            )
        )

    def transformed(self, function: RowFunction, *per_cell: Array, description: str) -> Matrix:
        """A matrix like the input, with new non-zeros.

        `function(rows, *per_cell, out)` writes them to an array laid out like `rows.values`.
        """
        return self.source.transformed(function, per_cell, description)

    def dense(
        self, function: RowFunction, width: int, *per_cell: Array, description: str, instead: str
    ) -> Matrix:
        """A cells x width matrix where the input lives, filled by `function(rows, *per_cell, out)`.

        One that cannot fit is refused, with `instead` as the remedy.
        """
        return self.source.dense(function, width, per_cell, description, instead)
