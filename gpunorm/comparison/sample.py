"""Copies a random sample of the cells into memory, from wherever the counts lie."""

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.matrix import Counts
from gpunorm.matrix.sampling import rows_on_host
from gpunorm.pp.tables import in_memory

FEWEST_CELLS = 10


def choose_cells(counts: Counts, max_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Row numbers of cells with counts, in order."""
    cells = np.flatnonzero(counts.totals > 0)
    if len(cells) < FEWEST_CELLS:
        raise InputError(
            f"A comparison needs at least {FEWEST_CELLS} cells with counts, and there are "
            f"{len(cells)}. Matrices are cells x genes."
        )
    return np.sort(rng.choice(cells, min(max_cells, len(cells)), replace=False))


def copy_of_cells(adata: AnnData, counts: Counts, cells: np.ndarray) -> AnnData:
    """Their counts as CSR, with the tables, whose columns the methods' options may name."""
    X = rows_on_host(counts, cells).astype(counts.source.float_dtype)
    obs, var = in_memory(adata.obs).iloc[cells].copy(), in_memory(adata.var).copy()
    return AnnData(X, obs=obs, var=var)
