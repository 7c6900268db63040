"""The number of components, and their signs."""

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import as_count


def as_n_comps(n_comps: int | None, n_cells: int, n_genes: int, default: int) -> int:
    """The default gives way to a small gene panel, or to few cells."""
    most = min(n_cells - 1, n_genes)
    if n_comps is None and most < 1:
        raise InputError("An embedding needs at least two cells, and a chosen gene with counts.")
    if n_comps is None:
        return max(min(default, n_cells - 1, n_genes - 1), 1)
    if as_count(n_comps, "n_comps") > most:
        raise InputError(
            f"`n_comps` is {n_comps}, but {n_cells:,} cells and {n_genes:,} usable genes have at "
            f"most {most:,} components. Ask for fewer."
        )
    return int(n_comps)


def with_fixed_signs(loadings: np.ndarray) -> np.ndarray:
    """Columns flipped so that each one's largest entry is positive."""
    largest = loadings[np.abs(loadings).argmax(axis=0), np.arange(loadings.shape[1])]
    return loadings * np.where(largest < 0, -1, 1)
