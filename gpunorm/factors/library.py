"""Library-size factors."""

from gpunorm.base.options import GeneOption
from gpunorm.matrix import Counts
from gpunorm.stats.fit import FactorFit
from gpunorm.stats.sizes import cells_with_counts, centred, in_genes


def library_size_factors(counts: Counts, *, genes: GeneOption = None) -> FactorFit:
    """Factors in proportion to each cell's total over `genes` (a mask or column numbers)."""
    counts = in_genes(counts, genes)
    cells_with_counts(counts)
    return FactorFit(centred(counts.totals))
