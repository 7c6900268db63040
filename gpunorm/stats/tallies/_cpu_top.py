"""The sums of a row's largest values, by a quickselect without branches on the values.

Each step counts the values above and at a pivot, which vectorizes, and copies only the side that
is needed. Ties end the search, so counts take one or two steps.
"""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel, reordering_kernel


@inner_kernel
def sum_largest(
    values: Array, n_positive: int, n_absent: int, ranks: Array, scratch: Array, out: Array
) -> None:
    """For descending ranks, and no NaN. Each of the three rows of `scratch` outsizes the values."""
    # The largest values are those listed, and after them copies of the least one.
    listed, least, spare = values[:], 0.0, 0
    for index in range(len(ranks)):
        # The zeros that are not stored rank between the positive entries and the others.
        rank = max(min(ranks[index], n_positive), ranks[index] - n_absent)
        if rank == 0:
            out[index] = 0.0
            continue
        if rank < len(listed):
            n_listed, least = _select(listed, rank, scratch[spare], scratch[2])
            listed, spare = scratch[spare, :n_listed], 1 - spare
        out[index] = _total(listed) + ((rank - len(listed)) * least if rank > len(listed) else 0.0)


@inner_kernel
def _select(values: Array, rank: int, top: Array, scratch: Array) -> tuple[int, float]:
    """Lists in `top` what is above the rank-th largest value. Returns how many, and that value."""
    open_values, n_top, state = values[:], 0, np.uint32(len(values))
    while True:
        # Scattered places, so that no ordinary order of the values makes this quadratic.
        state = np.uint32(state * np.uint32(1664525) + np.uint32(1013904223))
        n_open = len(open_values)
        place = (np.int64(state) * n_open) >> 32
        a, b, c = open_values[place], open_values[place // 2], open_values[(place + n_open) // 2]
        pivot = max(min(a, b), min(max(a, b), c))
        n_above, n_tied = _compared(open_values, pivot)
        if n_top + n_above >= rank:
            open_values = scratch[: _copy_above(open_values, pivot, scratch)]
            continue
        n_top += _copy_above(open_values, pivot, top[n_top:])
        if n_top + n_tied >= rank:
            return n_top, np.float64(pivot)
        top[n_top : n_top + n_tied] = pivot
        n_top += n_tied
        open_values = scratch[: _copy_below(open_values, pivot, scratch)]


@inner_kernel
def _compared(values: Array, pivot: float) -> tuple[np.int32, np.int32]:
    n_above, n_tied = np.int32(0), np.int32(0)
    for entry in range(len(values)):
        n_above = np.int32(n_above + (values[entry] > pivot))
        n_tied = np.int32(n_tied + (values[entry] == pivot))
    return n_above, n_tied


@inner_kernel
def _copy_above(values: Array, pivot: float, out: Array) -> np.int64:
    filled = np.uint64(0)
    for entry in range(len(values)):
        out[filled] = value = values[entry]
        filled += np.uint64(value > pivot)
    return np.int64(filled)


@inner_kernel
def _copy_below(values: Array, pivot: float, out: Array) -> np.int64:
    filled = np.uint64(0)
    for entry in range(len(values)):
        out[filled] = value = values[entry]
        filled += np.uint64(value < pivot)
    return np.int64(filled)


@reordering_kernel
def _total(values: Array) -> float:
    total = 0.0
    for entry in range(len(values)):
        total += np.float64(values[entry])
    return total
