"""Picks a row's entries of the chosen genes, for Numba kernels."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel
from gpunorm.matrix.rows import RowArrays


@inner_kernel
def gather_chosen(
    rows: RowArrays, row: int, columns: Array, found: Array, places: Array
) -> np.uint64:
    """List the values and columns of the genes whose column is not -1, and return their number.

    Both lists need room for one more than that.
    """
    n_found = np.uint64(0)
    for entry in range(rows.starts[row], rows.ends[row]):  # a branch here would be a coin toss
        column = columns[rows.genes[entry]]
        found[n_found], places[n_found] = rows.values[entry], column
        n_found += np.uint64(column >= 0)
    return n_found
