"""Values that level off at high expression, and whose expectation does not depend on depth.

A log tames high counts, but its expectation falls with depth, which makes like cells of unequal
depth look unlike. For a Poisson count y with mean size * level, on the other hand,

    ceiling * (1 - (1 - 1 / (size * ceiling)) ** y)

has the expectation ceiling * (1 - exp(-level / ceiling)) at every size. Zeros stay zero. Sizes are
relative to the median cell, and levels and ceilings are in counts of that cell.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import Rows
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import Split, Transform
from gpunorm.models.embedding import _cpu, _cuda

# A gene's ceiling is its mean, this many counts, and this many Poisson standard deviations. Higher
# ones let a few bursts decide a cell's place; lower ones blur types that differ in degree.
CEILING_COUNTS, CEILING_DEVIATIONS = 4, 7
# Genes are divided by their noise. The least variance keeps a rare gene's single count from
# weighing too much, and the dispersion does that for the most abundant genes of deep cells.
LEAST_VARIANCE, DISPERSION = 0.1, 1e-3


@dataclass(frozen=True)
class Saturation(Transform):
    """The genes' side of the transform. All but `columns` have an entry a column, in float32."""

    #: For each gene of the matrix, its column or -1.
    columns: Array
    ceilings: Array
    #: One over the gene's noise.
    weights: Array
    #: Subtracted from the weighted values.
    offsets: Array

    @classmethod
    def of(cls, genes: np.ndarray, means: np.ndarray, n_genes: int) -> "Saturation":
        """For the given columns of a matrix, with their mean counts in the median cell."""
        ceilings = means + CEILING_COUNTS + CEILING_DEVIATIONS * np.sqrt(means)
        weights = 1 / np.sqrt(LEAST_VARIANCE + means + DISPERSION * means**2)
        per_gene = (each.astype(np.float32) for each in (ceilings, weights, np.zeros(len(means))))
        return cls(columns_of(genes, n_genes), *per_gene)

    @property
    def width(self) -> int:
        return len(self.ceilings)

    @property
    def arrays(self) -> _cpu.GeneTerms:
        return _cpu.GeneTerms(self.columns, self.ceilings, self.weights, self.offsets)

    def on(self, device: Device) -> "Saturation":
        return Saturation(*map(device.asarray, self.arrays))

    def less(self, offsets: np.ndarray) -> "Saturation":
        """The transform with these offsets. Both are on the host."""
        return replace(self, offsets=offsets.astype(np.float32))

    def split(self, device: Device, per_cell: CellArrays) -> Split:
        """Its genes come in order of abundance, and only the abundant ones have offsets."""
        return Split(self, np.arange(self.width))

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        """The cells have sizes, and multipliers of their values. `out` is in float32."""
        rows.device.kernels(_cpu, _cuda).saturated_rows(rows, per_cell, self.arrays, out)
