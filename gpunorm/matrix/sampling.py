"""Reads some of the cells, from wherever the counts lie."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.matrix.entries import N_TEMPORARIES, entries_of, tiles_of
from gpunorm.matrix.row_matrix import RowMatrix
from gpunorm.matrix.rows import Rows

CELLS_PER_READ, N_RUNS, RUN_LENGTH = 8, 4, 64


def map_sample(
    counts: RowMatrix, cells: np.ndarray, function: Callable[..., Any], *per_cell: np.ndarray
) -> list[Any]:
    """`function(rows, *per_cell)` for consecutive parts of the given cells."""
    return list(
        counts.map_groups(
            lambda rows, _, *values: function(rows, *values),
            cells,
            np.append(np.arange(0, len(cells), CELLS_PER_READ), len(cells)),
            *(each[cells] for each in per_cell),
        )
    )


def spread_cells(n_cells: int) -> np.ndarray:
    """A few runs of consecutive cells, for which little of a file is read."""
    starts = np.arange(N_RUNS) * n_cells // N_RUNS
    return np.unique(np.minimum(starts[:, None] + np.arange(RUN_LENGTH), n_cells - 1))


def spread_sample(matrix: RowMatrix) -> scipy.sparse.csr_matrix:
    return rows_on_host(matrix, spread_cells(matrix.n_cells))


def rows_on_host(counts: RowMatrix, cells: np.ndarray) -> scipy.sparse.csr_matrix:
    """In float64, without explicit zeros."""

    def in_tiles(rows: Rows) -> list[scipy.sparse.csr_matrix]:
        return [_on_host(rows[tile]) for tile in tiles_of(rows, n_arrays=N_TEMPORARIES)]

    parts = map_sample(counts, cells, in_tiles)
    X = scipy.sparse.vstack([tile for part in parts for tile in part], format="csr")
    X.eliminate_zeros()
    return X


def _on_host(rows: Rows) -> scipy.sparse.csr_matrix:
    entries = entries_of(rows)
    values, *places = map(rows.device.to_host, (entries.values, entries.rows, entries.genes))
    return scipy.sparse.csr_matrix((values, places), (len(rows), rows.n_genes))
