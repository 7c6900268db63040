"""Picks a row's entries of the chosen genes, for Numba kernels."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel


@inner_kernel
def gather_chosen(
    values: Array, genes: Array, start: int, end: int, columns: Array, found: Array, places: Array
) -> np.uint64:
    """List the values and columns of the genes whose column is not -1, and return their number.

    Both lists need room for one more than that.
    """
    n_found = np.uint64(0)
    for entry in range(start, end):  # a branch here would be a coin toss
        column = columns[genes[entry]]
        found[n_found], places[n_found] = values[entry], column
        n_found += np.uint64(column >= 0)
    return n_found
