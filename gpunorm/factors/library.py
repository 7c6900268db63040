"""Library-size factors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.matrix import Counts
from gpunorm.stats.sizes import cells_with_counts, centred, in_genes


@dataclass(frozen=True)
class LibraryFactors:
    size_factors: np.ndarray


def library_size_factors(counts: Counts, *, genes: Any = None) -> LibraryFactors:
    """Factors in proportion to each cell's total over `genes` (a mask or column numbers)."""
    counts = in_genes(counts, genes)
    cells_with_counts(counts)
    return LibraryFactors(centred(counts.totals))
