"""A few of the cells, with only the genes that count."""

import numpy as np
import scipy.sparse

from gpunorm.matrix.counts import Counts
from gpunorm.matrix.sampling import rows_on_host


def evenly(cells: np.ndarray, most: int) -> np.ndarray:
    """At most this many, from all parts of the list."""
    return cells[np.linspace(0, len(cells) - 1, min(most, len(cells))).round().astype(int)]


def sample_of_genes(counts: Counts, cells: np.ndarray, most: int) -> scipy.sparse.csr_matrix:
    sample = rows_on_host(counts, evenly(cells, most))
    return sample if counts.genes.all() else sample[:, counts.genes]
