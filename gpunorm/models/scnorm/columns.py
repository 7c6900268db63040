"""The non-zero counts in the device's memory, gene by gene."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.settings import in_words
from gpunorm.device import Array, Device
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.entries import entries_of
from gpunorm.matrix.scaling import _cpu, _cuda

#: The lists of all counts and of one condition's, and the sorts' and regressions' working arrays.
BYTES_PER_NONZERO = 160


@dataclass(frozen=True)
class Columns:
    """Entries by gene, and within a gene by cell."""

    device: Device
    n_genes: int
    genes: Array
    cells: Array
    values: Array

    @cached_property
    def offsets(self) -> np.ndarray:
        xp = self.device.xp
        return self.device.to_host(xp.searchsorted(self.genes, xp.arange(self.n_genes + 1)))

    def part(self, cells: np.ndarray, genes: np.ndarray) -> "Columns":
        """The masked cells and genes, numbered anew."""
        put = self.device.asarray
        kept = self.device.xp.flatnonzero(put(cells)[self.cells] & put(genes)[self.genes])
        return Columns(
            self.device,
            int(genes.sum()),
            put(np.cumsum(genes) - 1, np.int32)[self.genes[kept]],
            put(np.cumsum(cells) - 1, np.int32)[self.cells[kept]],
            self.values[kept],
        )

    def sums(self, per_entry: Array) -> np.ndarray:
        device, offsets = self.device, self.device.asarray(self.offsets)
        sum_runs = device.kernels(_cpu, _cuda).sum_runs
        return device.to_host(sum_runs(device, per_entry, offsets[:-1], offsets[1:]))

    def order_within(self, keys: Array) -> Array:
        """The order of the entries by key, and then by value."""
        xp = self.device.xp
        by_value = xp.argsort(self.values, kind="stable")
        return by_value[xp.argsort(keys[by_value], kind="stable")]

    def expression_bins(self, n_bins: int) -> np.ndarray:
        """Equal bins of genes, by the median of their non-zero values. -1 for those without."""
        device, ordered = self.device, self.values[self.order_within(self.genes)]
        genes = np.flatnonzero(np.diff(self.offsets))
        middles = device.asarray(self.offsets[genes] + self.offsets[genes + 1])
        medians = device.to_host(ordered[(middles - 1) // 2] + ordered[middles // 2])
        bins = np.full(self.n_genes, -1)
        ranks = np.arange(1, len(genes) + 1)
        bins[genes[np.argsort(medians, kind="stable")]] = (ranks * n_bins - 1) // len(genes)
        return bins


def read_columns(counts: Counts, cells: np.ndarray, reserved_bytes: int = 0) -> Columns:
    """The genes that count, with `cells[i]` as cell i. The other cells must be empty."""
    device, xp = counts.device, counts.device.xp
    lengths = counts.stack(lambda rows: rows.ends - rows.starts)
    needed, free = BYTES_PER_NONZERO * int(lengths.sum()) + reserved_bytes, device.free_bytes()
    if needed > free:
        raise InputError(
            f"SCnorm holds all {lengths.sum():,} non-zero counts in memory, and needs "
            f"{in_words(needed)} for its fit, but only {in_words(free)} is free. Use "
            'method="pooled" or method="linnorm", which stream.'
        )
    numbers = np.zeros(counts.n_cells, np.int32)
    numbers[cells] = np.arange(len(cells))
    used = device.asarray(counts.genes)

    def nonzeros(rows: Rows, numbers: Array) -> tuple[Array, Array, Array]:
        entries = entries_of(rows)
        kept = (entries.values > 0) & used[entries.genes]
        return entries.genes[kept], numbers[entries.rows[kept]], entries.values[kept]

    parts = counts.map(nonzeros, numbers)
    genes, owners, values = (xp.concatenate(list(each)) for each in zip(*parts, strict=True))
    order = xp.argsort(genes.astype(np.int64) * len(cells) + owners)
    return Columns(device, counts.n_genes, genes[order], owners[order], values[order])
