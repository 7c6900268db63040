"""Size factors that the user has, such as cell areas."""

from gpunorm.base.options import CellOption
from gpunorm.matrix import Counts
from gpunorm.stats.fit import FactorFit
from gpunorm.stats.sizes import cell_sizes, centred, require_any_counts


def given_size_factors(counts: Counts, *, size_factors: CellOption = None) -> FactorFit:
    """Scaled to average 1, like all others, so that their unit does not matter."""
    require_any_counts(counts)
    return FactorFit(centred(cell_sizes(counts, size_factors)))
