"""What is to be added up. Whatever is left out saves time."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Request:
    cell_totals: bool = False
    cell_detections: bool = False
    gene_totals: bool = False
    gene_detections: bool = False
    #: Whether any value but zero counts as detected, or only one above zero.
    any_sign: bool = False
    #: Descending, from the number of genes down to 1: for the sum of so many largest values.
    ranks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    #: Sets x genes, true for members: for each cell's total over each set.
    sets: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), bool))

    @classmethod
    def everything(cls, ranks: np.ndarray, sets: np.ndarray) -> "Request":
        return cls(True, True, True, True, any_sign=True, ranks=ranks, sets=sets)

    @property
    def cells(self) -> bool:
        """Sets and ranks need this."""
        return self.cell_totals or self.cell_detections

    @property
    def needs_genes(self) -> bool:
        """A cell's total is the same whichever genes its entries are of, and however often."""
        return bool(self.cell_detections or self.gene_columns or self.cell_columns > 2)

    @property
    def cell_columns(self) -> int:
        """Total, detections, the sets, and then the ranks."""
        return (2 + len(self.sets) + len(self.ranks)) * self.cells

    @property
    def gene_columns(self) -> int:
        """Totals come first."""
        return self.gene_totals + self.gene_detections
