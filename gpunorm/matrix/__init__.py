"""One validated source of CSR row chunks, whatever form the counts came in."""

from gpunorm.matrix.counts import Counts, Matrix
from gpunorm.matrix.opening import as_counts
from gpunorm.matrix.rows import Rows

__all__ = ["Counts", "Matrix", "Rows", "as_counts"]
