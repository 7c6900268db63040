"""The exact median of one pool's ratios: the hot spot of the CPU path.

The ratios are differences of float64 prefix sums. Beside those lie coarse int32 copies, from which
one pass makes 16-bit keys. Counting passes over the keys, 16 to an instruction, close in on a few
genes, and only these are looked up in float64. A ratio lies less than one key step from its key,
so taking in one more key on either side makes the result exact.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel, kernel
from gpunorm.factors.pooling._cpu_vectors import (
    KEY_BLOCK,
    LARGEST_KEY,
    RANK_BLOCK,
    count_smaller,
    keys_between,
    pack_keys,
)

# The guess gets a key of this many bits, which leaves room for a median twice as large.
GUESS_BITS = 14
FEW_CANDIDATES = 12
MOST_RANKED_DIRECTLY = 64


@kernel
def median_scratch(width: int) -> tuple[Array, Array, Array]:
    """The last three arguments of `pool_median`."""
    n_blocks = -(-width // KEY_BLOCK)
    keys = np.empty(n_blocks * KEY_BLOCK, np.int16)
    return keys, np.empty((n_blocks, 2), np.uint64), np.empty(width + RANK_BLOCK)


@inner_kernel
def pool_median(
    prefix: Array,
    coarse: Array,
    before: int,
    after: int,
    ticks: float,
    guess: float,
    keys: Array,
    blocks: Array,
    candidates: Array,
) -> float:
    """The median of `prefix[after] - prefix[before]`, where `coarse` is `int(prefix * ticks)`."""
    width = prefix.shape[1]
    lower_rank, upper_rank = (width - 1) // 2, width // 2
    if guess == 0 and _count_zeros(prefix[before], prefix[after]) > upper_rank:
        return 0.0

    guess_ticks = int(max(guess, 1.0) * ticks)
    shift = max(math.frexp(guess_ticks)[1] - GUESS_BITS, 0)
    while True:
        _make_keys(coarse, before, after, shift, keys, width)
        low, high, below_low = _bracket(keys, width, guess_ticks >> shift)
        if high < LARGEST_KEY:
            break
        shift += 1  # the median may be among the clipped keys

    # List the blocks that have candidates, then the candidates, with no branch on either.
    n_blocks = 0
    for first in range(0, len(keys), KEY_BLOCK):
        found = keys_between(keys, first, low - 1, high)
        blocks[n_blocks, 0], blocks[n_blocks, 1] = first, found
        n_blocks += found != 0
    n_found = block = 0
    while block < n_blocks:
        found = blocks[block, 1]
        gene = blocks[block, 0] + trailing_zeros(found)
        candidates[n_found] = prefix[after, gene] - prefix[before, gene]
        n_found += 1
        below_low -= keys[gene] < low
        blocks[block, 1] = found = found & (found - np.uint64(1))
        block += found == 0
    return _mean_of_ranks(candidates, n_found, lower_rank - below_low, upper_rank - below_low)


@inner_kernel
def _count_zeros(before: Array, after: Array) -> int:
    count = 0
    for gene in range(len(after)):
        count += after[gene] == before[gene]
    return count


@inner_kernel
def _make_keys(coarse: Array, before: int, after: int, shift: int, keys: Array, width: int) -> None:
    padded = len(keys)
    for first in range(0, padded, KEY_BLOCK):
        pack_keys(coarse, before * padded + first, after * padded + first, shift, keys, first)
    keys[width:] = LARGEST_KEY


@inner_kernel
def _count_below(keys: Array, pivot: int) -> int:
    count, narrow_pivot, run = 0, np.int16(pivot), np.uint64(2**15)
    for first in range(np.uint64(0), np.uint64(len(keys)), run):
        in_run = np.uint16(0)  # as narrow as the keys, to fill the vector lanes
        for gene in range(first, min(first + run, np.uint64(len(keys)))):
            in_run = np.uint16(in_run + (keys[gene] < narrow_pivot))
        count += int(in_run)
    return count


@inner_kernel
def _bracket(keys: Array, width: int, pivot: int) -> tuple[int, int, int]:
    """Keys from `low` up to `high` that hold the middle ranks, and the count below `low`."""
    lower_rank, upper_rank = (width - 1) // 2, width // 2
    low, high, below_low, below_high = 0, LARGEST_KEY + 1, 0, width
    # The keys between two neighbouring ranks, for the spread usual in droplet data.
    spacing = 0.8 * pivot / width
    for n_passes in range(64):
        pivot = min(max(pivot, low + 1), high - 1)
        count = _count_below(keys, pivot)
        if count <= lower_rank:
            low, below_low = pivot, count
        elif count > upper_rank:
            high, below_high = pivot, count
        else:
            return _around_gap(keys, pivot, lower_rank)
        if high - low <= 2 or (below_high - below_low <= FEW_CANDIDATES and high <= LARGEST_KEY):
            break
        # Aim a little past the middle, on the side where the bracket is loose.
        loose_above = below_high - upper_rank > lower_rank - below_low
        target = width / 2 + (FEW_CANDIDATES / 4 if loose_above else -FEW_CANDIDATES / 4)
        if low == 0 or high > LARGEST_KEY:
            step = (target - count) * spacing
            pivot += int(step + math.copysign(1.0, step))
            spacing *= 1.5
        elif n_passes < 8:
            pivot = low + int((high - low) * (target - below_low) / (below_high - below_low) + 0.5)
        else:
            pivot = (low + high) // 2
    return low, high, below_low


@inner_kernel
def _around_gap(keys: Array, pivot: int, lower_rank: int) -> tuple[int, int, int]:
    """The bracket where the pivot lies between the two middle ranks."""
    narrow_pivot, below, above = np.int16(pivot), np.int16(0), np.int16(LARGEST_KEY)
    for gene in range(len(keys)):
        key = keys[gene]
        below = max(below, key if key < narrow_pivot else np.int16(0))
        above = min(above, key if key >= narrow_pivot else np.int16(LARGEST_KEY))
    low, high = int(below), int(above) + 1
    return low, high, _count_below(keys, low)


@inner_kernel
def _mean_of_ranks(values: Array, n_values: int, lower_rank: int, upper_rank: int) -> float:
    if n_values > MOST_RANKED_DIRECTLY:
        return (_select(values[:n_values], lower_rank) + _select(values[:n_values], upper_rank)) / 2
    for i in range(RANK_BLOCK):
        values[n_values + i] = np.inf
    lower = upper = 0.0
    for i in range(n_values):  # quadratic, but free of branches that mispredict
        value, rank = values[i], 0
        for first in range(0, n_values, RANK_BLOCK):
            rank += count_smaller(values, first, value)
        lower = max(lower, value if rank <= lower_rank else 0.0)
        upper = max(upper, value if rank <= upper_rank else 0.0)
    return (lower + upper) / 2


@inner_kernel
def _select(values: Array, rank: int) -> float:
    """Hoare's selection, which splits ties evenly. Reorders the values."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, left, right = values[rank], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while values[right] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if right < rank:
            low = left
        if rank < left:
            high = right
    return values[rank]
