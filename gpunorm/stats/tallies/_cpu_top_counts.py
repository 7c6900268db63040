"""The sums of a row's largest values, where all are small whole numbers.

In 16 bits, counting those above a level is so quick that bisection beats any rearranging.
"""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel

LARGEST = 2**15 - 1
#: Rows are padded to this with zeros, so that no loop has a slow remainder.
PADDING = 128


@inner_kernel
def sum_largest_counts(values: Array, ranks: Array, scratch: Array, out: Array) -> bool:
    """For descending ranks. Returns whether the row is of that kind, and so was done."""
    if len(values) >= 2**16 or not _narrowed(values, scratch):
        return False
    counts = scratch[: -(-len(values) // PADDING) * PADDING]
    counts[len(values) :] = 0
    # The least level that no more than `rank` counts exceed. It rises as the rank falls.
    low = 0
    for index in range(len(ranks)):
        rank, high, step = ranks[index], low, 1
        while _n_above(counts, high) > rank:
            low, high, step = high + 1, min(high + step, LARGEST), 2 * step
        while low < high:
            middle = (low + high) // 2
            if _n_above(counts, middle) > rank:
                low = middle + 1
            else:
                high = middle
        out[index] = _excess(counts, low) + rank * low
    return True


@inner_kernel
def _narrowed(values: Array, counts: Array) -> bool:
    n_unlike, zero, top = np.int32(0), np.float32(0), np.float32(LARGEST)
    for entry in range(len(values)):
        value = np.float32(values[entry])
        bounded = value if value > zero else zero
        count = np.int32(bounded if bounded < top else top)
        counts[entry] = count
        n_unlike = np.int32(n_unlike + (np.float32(count) != values[entry]))
    return bool(n_unlike == 0)


@inner_kernel
def _n_above(counts: Array, level: int) -> np.int64:
    n_above, narrow = np.uint16(0), np.int16(level)
    for entry in range(len(counts)):
        n_above = np.uint16(n_above + np.uint16(counts[entry] > narrow))
    return np.int64(n_above)


@inner_kernel
def _excess(counts: Array, level: int) -> np.int64:
    total, narrow = np.int32(0), np.int16(level)
    for entry in range(len(counts)):
        total = np.int32(total + np.int16(max(counts[entry], narrow) - narrow))
    return np.int64(total)
