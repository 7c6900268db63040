"""Saturated values as dense rows, in Numba."""

from typing import NamedTuple

import numpy as np

from gpunorm.device import Array
from gpunorm.device.elementary import exp, log1p
from gpunorm.device.jit import kernel
from gpunorm.matrix._cpu import for_rows
from gpunorm.matrix._cpu_gather import gather_chosen
from gpunorm.matrix.rows import RowArrays, Rows

ZERO, ONE, LEAST_EXPONENT = np.float32(0), np.float32(1), np.float32(-80)
# No ceiling lies below one count, so the first always counts in full. As in kernels/embedding.cu.
LEAST_CEILING = np.float32(1.001)


class GeneTerms(NamedTuple):
    columns: Array
    ceilings: Array
    weights: Array
    offsets: Array


def saturated_rows(rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array) -> None:
    for_rows(_saturated_rows, rows, (*per_cell, out), terms)


@kernel
def _saturated_rows(
    rows: RowArrays, sizes: Array, multipliers: Array, out: Array, terms: GeneTerms
) -> None:
    width = out.shape[1]
    found, own_ceilings = np.empty(width + 1, np.float32), np.empty(width, np.float32)
    places = np.empty(width + 1, np.uint32)
    for row in range(len(rows.starts)):
        size, multiplier, line = sizes[row], multipliers[row], out[row]
        for column in range(width):
            line[column] = -multiplier * terms.offsets[column]
        if size == ZERO:
            continue
        # The non-zeros are gathered first, so that their arithmetic vectorizes.
        n_found = gather_chosen(rows, row, terms.columns, found, places)
        for index in range(n_found):
            own_ceilings[index] = size * terms.ceilings[places[index]]
        for index in range(n_found):
            count, ceiling = found[index], own_ceilings[index]
            ceiling = ceiling if ceiling > LEAST_CEILING else LEAST_CEILING
            exponent = count * log1p(-ONE / ceiling)
            exponent = exponent if exponent > LEAST_EXPONENT else LEAST_EXPONENT
            saturated = ceiling * (ONE - exp(exponent))
            found[index] = saturated if count > ONE else count
        scale = multiplier / size
        for index in range(n_found):
            line[places[index]] += found[index] * terms.weights[places[index]] * scale
