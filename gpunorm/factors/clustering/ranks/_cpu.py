"""Ranks within dense rows, in Numba."""

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.jit import kernel

# Whole numbers below this are tallied, and only the few others are sorted.
N_TALLIED = 128


def rank_rows(device: Device, counts: Array, out: Array) -> None:
    _rank_rows(counts, out)


@kernel
def _rank_rows(counts: Array, out: Array) -> None:
    width = counts.shape[1]
    tally, ranks, others = np.empty(N_TALLIED, np.int64), np.empty(N_TALLIED), np.empty(width)
    for row in range(len(counts)):
        values, n_others = counts[row], 0
        tally[:] = 0
        for value in values:
            if _is_tallied(value):
                tally[int(value)] += 1
            else:
                others[n_others] = value
                n_others += 1
        ordered, up_to = np.sort(others[:n_others]), np.cumsum(tally)
        for level in range(N_TALLIED):
            n_below = up_to[level] - tally[level] + np.searchsorted(ordered, level)
            ranks[level] = 2 * n_below + tally[level] - width
        for column, value in enumerate(values):
            if _is_tallied(value):
                out[row, column] = ranks[int(value)]
            else:
                first = np.searchsorted(ordered, value)
                stop = np.searchsorted(ordered, value, side="right")
                out[row, column] = 2 * up_to[int(min(value, N_TALLIED - 1))] + first + stop - width


@kernel
def _is_tallied(value: float) -> bool:
    return value < N_TALLIED and value == int(value)
