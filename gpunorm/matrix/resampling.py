"""Deals every count at random into two halves, which are made a chunk at a time when used.

A draw depends on the seed, the cell and the gene alone: not on the chunks, the form of the
matrix or the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array
from gpunorm.matrix import _cpu_split, _cuda_split
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.source import CellArrays, RowFunction, Source


def split_counts(
    counts: Counts, rng: Seed, dispersions: np.ndarray | None = None
) -> tuple[Counts, Counts]:
    """Two halves that add up to the counts. A cell can be empty in one of them.

    The split is binomial, so the halves of Poisson counts are independent. Given each gene's
    negative binomial dispersion, it is wider, so that the halves of such counts are uncorrelated.
    The fraction of a count goes whole to one half.
    """
    seed = int(as_generator(rng).integers(1 << 62))
    dispersions = np.zeros(counts.n_genes) if dispersions is None else dispersions
    # The variance of a beta-binomial split, from a coin that is tilted one way or the other.
    tilts = np.sqrt(dispersions / (1 + dispersions)) / 2

    def half(second: bool) -> Counts:
        source = _HalfSource(counts.source, _Half(seed, tilts, second))
        return replace(counts, source=source).summed_over(counts.genes)

    return half(False), half(True)


@dataclass(frozen=True)
class _Half:
    seed: int
    tilts: np.ndarray
    second: bool

    def of(self, rows: Rows, cells: Array) -> Rows:
        """The entries of the result lie in row order, without gaps."""
        device, xp = rows.device, rows.device.xp
        lengths = rows.ends - rows.starts
        ends = xp.cumsum(lengths)
        n_entries = int(ends[-1])  # synchronizes
        values, genes = xp.empty(n_entries, rows.values.dtype), xp.empty(n_entries, np.int32)
        half = Rows(device, rows.n_genes, values, genes, ends - lengths, ends)
        device.kernels(_cpu_split, _cuda_split).split_rows(
            rows, cells, self.seed, device.asarray(self.tilts), self.second, half
        )
        return half

    def run(self, function: RowFunction, rows: Rows, cells: Array, *arguments: Any) -> Any:
        return function(self.of(rows, cells), *arguments)

    def run_on_groups(
        self, function: RowFunction, rows: Rows, groups: slice, cells: Array, *arguments: Any
    ) -> Any:
        return function(self.of(rows, cells), groups, *arguments)


class _HalfSource(Source):
    """Passes the cells' numbers along with every function, which then sees the half."""

    def __init__(self, whole: Source, half: _Half) -> None:
        self.home, self.device, self.shape = whole.home, whole.device, whole.shape
        self.most_cells, self.float_dtype = whole.most_cells, whole.float_dtype
        self._whole, self._half = whole, half
        self._cells = np.arange(self.shape[0], dtype=np.int64)

    def row_bytes(self) -> np.ndarray:
        return self._whole.row_bytes()

    def read(self, cells: slice | np.ndarray) -> Rows:
        return self._half.of(self._whole.read(cells), self.device.asarray(self._cells[cells]))

    def map(self, function: RowFunction, per_cell: CellArrays, description: str) -> Iterator[Any]:
        return self._whole.map(self._on_half(function), (self._cells, *per_cell), description)

    def sum(self, function: RowFunction, per_cell: CellArrays, description: str) -> Any:
        return self._whole.sum(self._on_half(function), (self._cells, *per_cell), description)

    def map_groups(
        self,
        function: RowFunction,
        cells: np.ndarray,
        offsets: np.ndarray,
        per_member: CellArrays,
        description: str,
        bytes_per_group: int,
    ) -> Iterator[Any]:
        on_half = partial(self._half.run_on_groups, function)
        per_member = (self._cells[cells], *per_member)
        return self._whole.map_groups(
            on_half, cells, offsets, per_member, description, bytes_per_group
        )

    def transformed(self, function: RowFunction, per_cell: CellArrays, description: str) -> Any:
        per_cell = (self._cells, *per_cell)
        return self._whole.transformed(self._on_half(function), per_cell, description)

    def dense(
        self,
        function: RowFunction,
        width: int,
        per_cell: CellArrays,
        description: str,
        instead: str,
    ) -> Any:
        per_cell = (self._cells, *per_cell)
        return self._whole.dense(self._on_half(function), width, per_cell, description, instead)

    def _on_half(self, function: RowFunction) -> RowFunction:
        return partial(self._half.run, function)
