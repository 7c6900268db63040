"""Moves the columns of a CSR matrix to the places that their genes have in another list."""

import numpy as np
import scipy.sparse as sp
from numba.cpython.unsafe.numbers import trailing_zeros

from gpunorm.device import Array
from gpunorm.device.jit import kernel


def renumbered(matrix: sp.csr_matrix, places: np.ndarray, width: int) -> sp.csr_matrix:
    """Columns with the same place are added up, and those with -1 are left out."""
    values, genes = np.empty(matrix.nnz, matrix.dtype), np.empty(matrix.nnz, np.int32)
    offsets = np.zeros(matrix.shape[0] + 1, np.int64)
    given = matrix.data, matrix.indices, matrix.indptr
    _renumber(*given, places.astype(np.int32), width, values, genes, offsets)
    arrays = values[: offsets[-1]], genes[: offsets[-1]], offsets
    return sp.csr_matrix(arrays, (matrix.shape[0], width))


@kernel
def _renumber(
    values: Array,
    genes: Array,
    offsets: Array,
    places: Array,
    width: int,
    new_values: Array,
    new_genes: Array,
    new_offsets: Array,
) -> None:
    """A bit for each place puts a row in order, several times faster than sorting it."""
    sums, marks = np.zeros(width, values.dtype), np.zeros(width // 64 + 1, np.int64)
    filled = 0
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            place = places[genes[entry]]
            if place >= 0:
                sums[place] += values[entry]
                marks[place >> 6] |= 1 << (place & 63)
        for word in range(len(marks)):
            bits, marks[word] = marks[word], 0
            while bits:
                place = 64 * word + trailing_zeros(bits)
                new_values[filled], new_genes[filled] = sums[place], place
                sums[place], filled, bits = 0, filled + 1, bits & (bits - 1)
        new_offsets[row + 1] = filled
