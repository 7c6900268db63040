"""The exact median of one pool's ratios: the hot spot of the CPU path.

Each ratio has a 16-bit key, which lies less than one step from it. Counting passes over the keys
close in on a few genes, and only these are looked up in float64. Taking in one more key on either
side of the middle ones makes the result exact.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, for_range_slice
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from gpunorm.device import Array, inlined_kernel, inner_kernel, kernel
from gpunorm.device.simd import (
    Emitter,
    aligned,
    count_bits,
    everywhere,
    prefetch,
    repeated,
    written_by,
)

FEW_CANDIDATES, MOST_RANKED_DIRECTLY = 12, 32

#: Keys are handled this many at a time, and their arrays are padded to a multiple of it.
KEY_BLOCK = 64
LARGEST_KEY = 2**15 - 1
#: This many keys, or this many exact values, are ranked in one go.
RANKED_KEYS, RANKED_VALUES = 32, 8
# A count that is within this many ranks of the middle foretells the median well enough for a
# window of so many keys to hold it.
NEAR_RANKS, WINDOW_RANKS = 20, 20
MOST_TRIES = 4
_PADDING = np.repeat([0, np.inf], RANKED_VALUES)

_KEYS = ir.VectorType(ir.IntType(16), KEY_BLOCK)
_SUMS = ir.VectorType(ir.IntType(32), KEY_BLOCK)
_FEW_KEYS = ir.VectorType(ir.IntType(16), RANKED_KEYS)
_VALUES = ir.VectorType(ir.DoubleType(), RANKED_VALUES)
_INDEX = types.int64


class Search(NamedTuple):
    keys: Array
    queue: Array
    values: Array
    #: The keys in the window around the median, and their genes.
    near_keys: Array
    near_genes: Array
    #: For each size: the last median's key, and the keys between two ranks there.
    guesses: Array
    spacings: Array
    #: For each size: the genes that may be in the middle; their number, or 0 if nothing is left
    #: to do; and how many genes lie below them.
    undecided: Array
    n_undecided: Array
    n_below: Array


@kernel
def new_search(sizes: Array, width: int, padded: int, ticks: float) -> Search:
    guesses, spacings = np.empty(len(sizes)), np.empty(len(sizes))
    for index, size in enumerate(sizes):
        guesses[index] = size * ticks
        spacings[index] = 4 * np.sqrt(size) * ticks / width  # as is usual in droplet data
    return Search(
        aligned(padded, np.int16),
        np.empty(2 * padded + 2, np.uint64),
        np.empty(max(width, len(sizes) * RANKED_VALUES) + RANKED_VALUES),
        aligned(RANKED_KEYS, np.int16),
        np.zeros(RANKED_KEYS + 1, np.uint32),
        guesses,
        spacings,
        np.zeros(len(sizes) * RANKED_VALUES, np.uint32),
        np.zeros(len(sizes), np.int64),
        np.zeros(len(sizes), np.int64),
    )


@inlined_kernel
def as_pivot(key: float) -> int:
    return int(min(max(key + 0.5, 1.0), LARGEST_KEY))


@inlined_kernel
def narrow(search: Search, index: int, before: Array, width: int, pivot: int, count: int) -> bool:
    """Tries to leave a few genes for `decide`, given the count of the keys below the pivot."""
    keys, near_keys, spacing = search.keys, search.near_keys, search.spacings[index]
    lower_rank, upper_rank = (width - 1) // 2, width // 2
    centre = pivot + (width / 2 - count) * spacing
    for _ in range(MOST_TRIES):
        if centre < 1:
            break
        if abs(width / 2 - count) > NEAR_RANKS:
            pivot = as_pivot(centre)
            count = count_below(keys, len(keys), pivot)
            centre = pivot + (width / 2 - count) * spacing
        reach = WINDOW_RANKS / 2 * spacing + 1
        low, high = as_pivot(centre - reach), as_pivot(centre + reach)
        n_below, n_found, n_blocks = _find_between(keys, low, high, search.queue)
        # The next pool's spacing follows this one's, slowly.
        change = min(n_found / (WINDOW_RANKS + 2 / spacing), 4.0) - 1
        search.spacings[index] = max(min(spacing * (1 - change / 16), LARGEST_KEY), 0.01)
        if n_found > RANKED_KEYS:
            break
        if not (n_below <= lower_rank and upper_rank < n_below + n_found):
            pivot, count = (low, n_below) if lower_rank < n_below else (high, n_below + n_found)
            centre = pivot + (width / 2 - count) * spacing
            continue

        for place in range(RANKED_KEYS):
            near_keys[place] = LARGEST_KEY
        for place in range(n_found):
            gene, n_blocks = _next_gene(search.queue, place, n_blocks)
            search.near_genes[place], near_keys[place] = gene, keys[gene]
        lower, upper = at_ranks(near_keys, 0, lower_rank - n_below, upper_rank - n_below)
        centre, count = lower + 1.0, upper_rank
        if low < lower and upper + 1 < high:
            below = ranked_below(near_keys, 0, np.int16(lower - 1))
            undecided = ranked_below(near_keys, 0, np.int16(upper + 2)) ^ below
            if count_bits(undecided) > RANKED_VALUES:
                break
            search.guesses[index], search.n_undecided[index] = centre, count_bits(undecided)
            search.n_below[index] = n_below + count_bits(below)
            for place in range(RANKED_VALUES):
                gene = search.near_genes[trailing_zeros(undecided | np.uint64(1 << RANKED_KEYS))]
                search.undecided[np.uint64(index * RANKED_VALUES + place)] = gene
                prefetch(before, gene)
                undecided &= undecided - np.uint64(1)
            return True
    search.guesses[index] = centre
    return False


@inlined_kernel
def decide(
    search: Search,
    prefix: Array,
    after: int,
    weights: Array,
    sizes: Array,
    medians: Array,
    column: int,
) -> None:
    """Ranks the undecided genes of all sizes, whose sums have been fetched in the meantime."""
    values, later = search.values, prefix[after]
    for index in range(len(sizes)):
        earlier, n_unused = prefix[after - sizes[index]], RANKED_VALUES - search.n_undecided[index]
        for place in range(RANKED_VALUES):
            gene = search.undecided[np.uint64(index * RANKED_VALUES + place)]
            value = (later[gene] - earlier[gene]) * weights[gene]
            values[index * RANKED_VALUES + place] = value + _PADDING[np.uint64(place + n_unused)]
    lower_rank, upper_rank = (len(weights) - 1) // 2, len(weights) // 2
    for index in range(len(sizes)):
        if search.n_undecided[index]:
            first, n_below = index * RANKED_VALUES, search.n_below[index]
            lower, upper = at_ranks(values, first, lower_rank - n_below, upper_rank - n_below)
            medians[index, column - sizes[index]] = (lower + upper) / 2
            search.n_undecided[index] = 0


@inner_kernel
def searched_median(
    keys: Array,
    pivot: int,
    spacing: float,
    before: Array,
    after: Array,
    weights: Array,
    queue: Array,
    values: Array,
) -> float:
    """The median of `(after - before) * weights`, whatever its ties and however far the pivot."""
    width = len(weights)
    lower_rank, upper_rank = (width - 1) // 2, width // 2
    low, high = _bracket(keys, width, pivot, spacing)
    if low == 0 and _count_zeros(before[:width], after[:width]) > upper_rank:
        return 0.0
    wider = max(low - 1, 0), min(high + 1, LARGEST_KEY)
    n_below, n_found, n_blocks = _find_between(keys, *wider, queue)
    for index in range(n_found):
        gene, n_blocks = _next_gene(queue, index, n_blocks)
        values[index] = (after[gene] - before[gene]) * weights[gene]
    if high >= LARGEST_KEY:
        for gene in range(width):
            values[n_found] = (after[gene] - before[gene]) * weights[gene]
            n_found += keys[gene] == LARGEST_KEY
    return _mean_of_ranks(values, n_found, lower_rank - n_below, upper_rank - n_below)


@inner_kernel
def _bracket(keys: Array, width: int, pivot: int, spacing: float) -> tuple[int, int]:
    """Keys from `low` up to `high` that hold the middle ranks, which are about `spacing` apart."""
    lower_rank, upper_rank = (width - 1) // 2, width // 2
    low, high, below_low, below_high = 0, LARGEST_KEY + 1, 0, width
    for n_passes in range(64):
        pivot = min(max(pivot, low + 1), high - 1)
        count = count_below(keys, len(keys), pivot)
        if count <= lower_rank:
            low, below_low = pivot, count
        elif count > upper_rank:
            high, below_high = pivot, count
        else:
            return _around_gap(keys, pivot)
        if high - low <= 1 or below_high - below_low <= FEW_CANDIDATES:
            break
        # Aim a little past the middle, on the side where the bracket is loose.
        loose_above = below_high - upper_rank > lower_rank - below_low
        target = width / 2 + (FEW_CANDIDATES / 4 if loose_above else -FEW_CANDIDATES / 4)
        if low == 0 or high > LARGEST_KEY:
            step = min(max((target - count) * spacing, -LARGEST_KEY), LARGEST_KEY)
            pivot += int(step + math.copysign(1.0, step))
            spacing *= 2
        elif n_passes < 8:
            pivot = low + int((high - low) * (target - below_low) / (below_high - below_low) + 0.5)
        else:
            pivot = (low + high) // 2
    return low, high


@inner_kernel
def _around_gap(keys: Array, pivot: int) -> tuple[int, int]:
    """The bracket where the pivot lies between the two middle ranks."""
    narrow_pivot, below, above = np.int16(pivot), np.int16(0), np.int16(LARGEST_KEY)
    for gene in range(len(keys)):
        key = keys[gene]
        below = max(below, key if key < narrow_pivot else np.int16(0))
        above = min(above, key if key >= narrow_pivot else np.int16(LARGEST_KEY))
    return int(below), int(above) + 1


@inner_kernel
def _count_zeros(before: Array, after: Array) -> int:
    count = 0
    for gene in range(len(after)):
        count += after[gene] == before[gene]
    return count


@inlined_kernel
def _find_between(keys: Array, low: int, high: int, queue: Array) -> tuple[int, int, int]:
    """Counts the keys below `low`, those from there up to `high`, and the blocks of the latter.

    For each of these blocks, `queue` gets a bit for each such key, and then the first gene.
    """
    n_below = mark_between(keys, len(keys), low, high, queue)
    n_found, filled = 0, np.uint64(0)
    for block in range(len(keys) // KEY_BLOCK):
        found = queue[2 * block]
        queue[filled], queue[filled + np.uint64(1)] = found, block * KEY_BLOCK
        filled += np.uint64(2 * (found != 0))
        n_found += count_bits(found)
    return n_below, n_found, int(np.int64(filled)) // 2


@inlined_kernel
def _next_gene(queue: Array, index: int, n_blocks: int) -> tuple[np.uint64, int]:
    """Takes a gene from a block and queues the rest behind the others, so that nothing branches."""
    found, first = queue[np.uint64(2 * index)], queue[np.uint64(2 * index + 1)]
    rest = found & (found - np.uint64(1))
    queue[np.uint64(2 * n_blocks)], queue[np.uint64(2 * n_blocks + 1)] = rest, first
    return first + trailing_zeros(found), n_blocks + (rest != 0)


@inner_kernel
def _mean_of_ranks(values: Array, n_values: int, lower_rank: int, upper_rank: int) -> float:
    """The mean of the values at two ranks that are equal or neighbours. Overwrites the values."""
    while n_values > MOST_RANKED_DIRECTLY:
        one, two, three = values[n_values // 4], values[n_values // 2], values[n_values * 3 // 4]
        pivot, n_less, n_more = max(min(one, two), min(max(one, two), three)), 0, 0
        for i in range(n_values):
            n_less += values[i] < pivot
            n_more += values[i] > pivot
        n_rest, filled = n_values - n_more, np.uint64(0)
        if upper_rank < n_less:
            for i in range(n_values):
                values[filled] = value = values[i]
                filled += np.uint64(value < pivot)
            n_values = n_less
        elif lower_rank >= n_rest:
            for i in range(n_values):
                values[filled] = value = values[i]
                filled += np.uint64(value > pivot)
            n_values, lower_rank, upper_rank = n_more, lower_rank - n_rest, upper_rank - n_rest
        else:
            return _mean_beside(values[:n_values], pivot, lower_rank < n_less, upper_rank >= n_rest)
    for i in range(RANKED_VALUES):
        values[n_values + i] = np.inf
    lower = upper = 0.0
    for i in range(n_values):  # quadratic, but free of branches that mispredict
        value, rank = values[i], 0
        for first in range(0, n_values, RANKED_VALUES):
            rank += count_bits(ranked_below(values, first, value))
        lower = max(lower, value if rank <= lower_rank else 0.0)
        upper = max(upper, value if rank <= upper_rank else 0.0)
    return (lower + upper) / 2


@inner_kernel
def _mean_beside(values: Array, pivot: float, with_lower: bool, with_higher: bool) -> float:
    """The mean of the pivot and the next lower or higher value; or the pivot."""
    if not (with_lower or with_higher):
        return pivot
    lower, higher = 0.0, np.inf
    for i in range(len(values)):
        lower = max(lower, values[i] if values[i] < pivot else 0.0)
        higher = min(higher, values[i] if values[i] > pivot else np.inf)
    return (pivot + (lower if with_lower else higher)) / 2


# The steps below work on whole blocks, in portable vector IR: Numba widens narrow integers, and no
# loop that LLVM vectorizes yields a bit mask.


@intrinsic
def pack_steps(_: Any, sums: Any, before: Any, after: Any, steps: Any, first: Any) -> Any:
    """steps[first + i] = sums[after + i] - sums[before + i], clipped."""

    def write(emit: Emitter, builder: Any, _: Any, before: Any, after: Any, *target: Any) -> None:
        wide = builder.sub(emit.load(0, after, _SUMS), emit.load(0, before, _SUMS))
        # Clipping at both ends is what the processor's saturating pack does.
        for name, limit in ("smin", LARGEST_KEY), ("smax", -LARGEST_KEY - 1):
            wide = emit.call(name, _SUMS, wide, ir.Constant(_SUMS, [limit] * KEY_BLOCK))
        emit.store(builder.trunc(wide, _KEYS), 3, target[1])

    return types.void(sums, _INDEX, _INDEX, steps, _INDEX), written_by(write)


def _count_over_blocks(emit: Emitter, n_keys: Any, flags_from: Callable[[Any], Any]) -> Any:
    """The number of flags that are set. Adding up lanes is cheaper than making bit masks."""
    builder, number = emit.builder, n_keys.type
    counts = alloca_once_value(builder, _KEYS(None))
    with for_range_slice(builder, number(0), n_keys, number(KEY_BLOCK)) as (first, _):
        flags = builder.sext(flags_from(first), _KEYS)
        builder.store(builder.sub(builder.load(counts), flags), counts)
    wide = builder.zext(builder.load(counts), _SUMS)
    return builder.zext(emit.call("vector.reduce.add", _SUMS.element, wide), number)


@intrinsic
def add_steps(_: Any, keys: Any, n_keys: Any, steps: Any, at: Any, pivot: Any) -> Any:
    """keys[i] += steps[at + i], clipped. Returns the number that are then below the pivot."""

    def write(
        emit: Emitter, builder: Any, _: Any, n_keys: Any, __: Any, at: Any, pivot: Any
    ) -> Any:
        def add(first: Any) -> Any:
            terms = emit.load(0, first, _KEYS), emit.load(2, builder.add(at, first), _KEYS)
            emit.store(sums := emit.call("sadd.sat", _KEYS, *terms), 0, first)
            return emit.less(sums, repeated(builder, pivot, _KEYS))

        return _count_over_blocks(emit, n_keys, add)

    return _INDEX(keys, _INDEX, steps, _INDEX, _INDEX), written_by(write)


@intrinsic
def count_below(_: Any, keys: Any, n_keys: Any, pivot: Any) -> Any:
    def write(emit: Emitter, builder: Any, _: Any, n_keys: Any, pivot: Any) -> Any:
        pivots = repeated(builder, pivot, _KEYS)
        return _count_over_blocks(emit, n_keys, lambda i: emit.less(emit.load(0, i, _KEYS), pivots))

    return _INDEX(keys, _INDEX, _INDEX), written_by(write)


@intrinsic
def mark_between(_: Any, keys: Any, n_keys: Any, low: Any, high: Any, marks: Any) -> Any:
    """marks[2 * block] gets a bit for each key from `low` up to `high`, which is not lower.
    Returns the number of keys below `low`."""

    def write(emit: Emitter, builder: Any, _: Any, n_keys: Any, *limits: Any) -> Any:
        def mark(first: Any) -> Any:
            block = emit.load(0, first, _KEYS)
            below = [emit.less(block, repeated(builder, each, _KEYS)) for each in limits[:2]]
            place = builder.udiv(first, first.type(KEY_BLOCK // 2))
            emit.store(emit.bits(builder.xor(*below)), 4, place)
            return below[0]

        return _count_over_blocks(emit, n_keys, mark)

    return _INDEX(keys, _INDEX, _INDEX, _INDEX, marks), written_by(write)


@intrinsic
def ranked_below(_: Any, values: Any, first: Any, pivot: Any) -> Any:
    """Bit i is set where values[first + i] < pivot, for as many as are ranked in one go."""
    kind = _VALUES if values.dtype == types.float64 else _FEW_KEYS

    def write(emit: Emitter, builder: Any, _: Any, first: Any, pivot: Any) -> Any:
        pivots = everywhere(builder, pivot, kind)
        return emit.bits(emit.less(emit.load(0, first, kind), pivots))

    return types.uint64(values, _INDEX, values.dtype), written_by(write)


@intrinsic
def at_ranks(_: Any, values: Any, first: Any, lower_rank: Any, upper_rank: Any) -> Any:
    """The two keys or values of a block that have these ranks. None may be negative."""
    kind = _VALUES if values.dtype == types.float64 else _FEW_KEYS
    # Floats that are not negative order as their bits do.
    whole = ir.VectorType(ir.IntType(values.dtype.bitwidth), kind.count)

    def write(emit: Emitter, builder: Any, _: Any, first: Any, *wanted: Any) -> Any:
        block = emit.load(0, first, whole)
        ranks = _ranks(emit, block, first)
        found = []
        for rank in wanted:
            beyond = emit.less(repeated(builder, rank, whole), ranks)
            within = builder.select(beyond, ir.Constant(whole, None), block)
            largest = emit.call("vector.reduce.umax", whole.element, within)
            found.append(builder.bitcast(largest, kind.element))
        return emit.context.make_tuple(builder, pair, found)

    pair = types.UniTuple(values.dtype, 2)
    return pair(values, _INDEX, _INDEX, _INDEX), written_by(write)


def _ranks(emit: Emitter, block: Any, first: Any) -> Any:
    """For each lane of a block from argument 0, how many are smaller.

    A load can fill a vector with one word at no cost, so keys are taken a pair at a time.
    """
    builder, kind, width = emit.builder, block.type, block.type.element.width
    in_word = max(32 // width, 1)
    words = ir.VectorType(ir.IntType(width * in_word), kind.count // in_word)
    sign, total = kind([width - 1] * kind.count), kind(None)
    loaded = []
    for lane in range(0, kind.count, in_word):
        place = emit.pointer(0, builder.add(first, first.type(lane)), words.element)
        # Or the words would be shuffled out of the block, which is slower than loading them.
        word = builder.load_atomic(place, "monotonic", words.element.width // 8)
        loaded.append(builder.bitcast(everywhere(builder, word, words), kind))
    for swap in range(in_word):
        order = ir.VectorType(ir.IntType(32), kind.count)([i ^ swap for i in range(kind.count)])
        own, counts = builder.shuffle_vector(block, block, order), kind(None)
        for others in loaded:
            counts = builder.add(counts, builder.lshr(builder.sub(others, own), sign))
        total = builder.add(total, builder.shuffle_vector(counts, counts, order))
    return total
