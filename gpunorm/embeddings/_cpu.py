"""Saturated values and residuals, in Numba."""

from typing import Any, NamedTuple

import numpy as np

from gpunorm.device import Array, inlined, inner_kernel, kernel
from gpunorm.device.simd import add_pair, exp, log1p, log_ratio
from gpunorm.matrix._cpu import for_rows, for_segments
from gpunorm.matrix.rows import RowArrays, Rows

# As float32 they widen nothing that they are combined with.
ZERO, ONE = np.float32(0), np.float32(1)
LEAST_EXPONENT = np.float32(-80)
# No ceiling lies below one count, so the first always counts in full. As in kernels/embedding.cu.
LEAST_CEILING = np.float32(1.001)


class GeneTerms(NamedTuple):
    columns: Array
    #: These two are batches x columns.
    ceilings: Array
    weights: Array
    offsets: Array


def saturated_rows(rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array) -> None:
    for_rows(_saturated_rows, rows, (*per_cell, out), terms)


@kernel
def _saturated_rows(
    rows: RowArrays, sizes: Array, multipliers: Array, batches: Array, out: Array, terms: GeneTerms
) -> None:
    width = out.shape[1]
    # A cell's counts by column, behind one place for all genes that have none.
    padded = np.zeros(width + 1, np.float32)
    values, places = padded[1:], np.empty(width + 1, np.uint32)
    found, own_ceilings = np.empty(width, np.float32), np.empty(width, np.float32)
    for row in range(len(rows.starts)):
        size, multiplier, line = sizes[row], multipliers[row], out[row]
        ceilings, weights = terms.ceilings[batches[row]], terms.weights[batches[row]]
        n_found, scale = np.uint64(0), ZERO
        if size != ZERO:
            n_found, scale = _spread(rows, row, terms.columns, padded, places), multiplier / size
        # Counts above 1 are gathered, so that their arithmetic vectorizes.
        for index in range(n_found):
            found[index] = values[places[index]]
            own_ceilings[index] = size * ceilings[places[index]]
        for index in range(n_found):
            found[index] = _saturated(found[index], own_ceilings[index])
        for index in range(n_found):
            values[places[index]] = found[index]
        for column in range(width):
            weighted = values[column] * weights[column] * scale
            line[column], values[column] = weighted - multiplier * terms.offsets[column], ZERO


@inner_kernel
def _spread(rows: RowArrays, row: int, columns: Array, padded: Array, places: Array) -> np.uint64:
    """Lists the columns whose counts are above 1, and returns their number."""
    n_found = np.uint64(0)
    for entry in range(rows.starts[row], rows.ends[row]):  # a branch here would be a coin toss
        column, count = columns[rows.genes[entry]], np.float32(rows.values[entry])
        padded[np.uint32(column + 1)], places[n_found] = count, column
        n_found += np.uint64((column >= 0) & (count > ONE))
    return n_found


def saturated_entries(
    rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array
) -> None:
    """The values without multipliers and offsets, laid out like the rows'."""
    for_rows(_saturated_entries, rows, (per_cell[0], per_cell[2]), terms, out)


@kernel
def _saturated_entries(
    rows: RowArrays, sizes: Array, batches: Array, terms: GeneTerms, out: Array
) -> None:
    longest = len(terms.columns) + 1
    found, own_ceilings = np.empty(longest, np.float32), np.empty(longest, np.float32)
    places = np.empty(longest, np.uint64)
    for row in range(len(rows.starts)):
        ceilings, weights = terms.ceilings[batches[row]], terms.weights[batches[row]]
        size, n_found = sizes[row], np.uint64(0)
        scale = ONE / size if size > ZERO else ZERO
        # Counts above 1 are gathered, so that their arithmetic vectorizes.
        for entry in range(rows.starts[row], rows.ends[row]):
            column = np.uint32(max(terms.columns[rows.genes[entry]], 0))  # any, if it has none
            found[n_found] = count = np.float32(rows.values[entry])
            out[entry], places[n_found] = count * weights[column] * scale, entry
            own_ceilings[n_found] = size * ceilings[column]
            n_found += np.uint64(count > ONE)
        for index in range(n_found):
            found[index] = _saturated(found[index], own_ceilings[index]) / found[index]
        for index in range(n_found):
            out[places[index]] *= found[index]


def saturated_powers(
    rows: Rows, sizes: Array, offsets: np.ndarray, ceilings: Array, largest: Any, sums: Array
) -> None:
    """Adds up each gene's values and their squares. A cell weighs its size, up to `largest`."""
    for_segments(_saturated_powers, rows, sizes, offsets, ceilings, largest, sums)


@kernel
def _saturated_powers(
    rows: RowArrays, sizes: Array, ceilings: Array, largest: np.float32, sums: Array
) -> None:
    found, own_ceilings = np.empty(len(sums), np.float32), np.empty(len(sums), np.float32)
    for row in range(len(rows.starts)):
        size = sizes[row]
        if size == ZERO:
            continue
        start, end = np.int64(rows.starts[row]), np.int64(rows.ends[row])
        genes, counts = rows.genes[start:end], rows.values[start:end]
        for index in range(len(genes)):
            own_ceilings[index] = ceilings[genes[index]]
        for index in range(len(genes)):
            count = np.float32(counts[index])
            saturated = _saturated(count, size * own_ceilings[index])
            found[index] = saturated if count > ONE else count
        inverse = 1 / np.float64(size)
        weight = min(size, largest) * inverse
        for index in range(len(genes)):
            value = np.float64(found[index])
            add_pair(sums, genes[index], weight * value, weight * value * (value * inverse))


@inlined
def _saturated(count: np.float32, ceiling: np.float32) -> np.float32:
    ceiling = ceiling if ceiling > LEAST_CEILING else LEAST_CEILING
    exponent = count * log1p(-ONE / ceiling)
    return ceiling * (ONE - exp(exponent if exponent > LEAST_EXPONENT else LEAST_EXPONENT))


class GeneModel(NamedTuple):
    columns: Array
    shares: Array
    zero_factors: Array
    n_whole: int
    separable: bool
    pearson: bool
    clip: float


def residual_rows(
    rows: Rows, of_cells: tuple[Array, ...], model: GeneModel, precision: type, out: Array
) -> None:
    sizes, thetas, batches = of_cells
    for_rows(_residual_rows, rows, (sizes, thetas.astype(precision), batches, out), model)


@kernel
def _residual_rows(
    rows: RowArrays, sizes: Array, thetas: Array, batches: Array, out: Array, model: GeneModel
) -> None:
    columns, shares, zero_factors, n_whole, separable, pearson, clip = model
    width, real = out.shape[1], thetas.dtype.type
    found, means = np.empty(width + 1, thetas.dtype), np.empty(width + 1, thetas.dtype)
    places, limit, spare = np.empty(width + 1, np.uint32), real(clip), np.uint32(width - 1)
    subtracted = np.zeros(width, out.dtype)
    for row in range(len(rows.starts)):
        size, theta, batch, line = sizes[row], thetas[row], batches[row], out[row]
        for target, part in (line, slice(0, n_whole)), (subtracted, slice(n_whole, width)):
            if separable:
                _scale(zero_factors[batch, part], np.sqrt(size), clip, target[part])
            else:
                _of_zeros(shares[batch, part], size, theta, pearson, clip, target[part])
        line[n_whole:] = 0

        # The non-zeros are gathered first, so that their arithmetic vectorizes.
        n_found, own = np.uint64(0), shares[batch]
        for entry in range(rows.starts[row], rows.ends[row]):  # a branch here would be a coin toss
            column = columns[rows.genes[entry]]
            found[n_found], places[n_found] = rows.values[entry], column
            means[n_found] = size * own[min(np.uint32(column), spare)]
            n_found += np.uint64(column >= 0)
        if pearson:
            for index in range(n_found):
                found[index] = within(_pearson(found[index], means[index], theta), limit)
        else:
            for index in range(n_found):
                found[index] = within(_deviance(found[index], means[index], theta), limit)
        for index in range(n_found):
            line[places[index]] = found[index] - subtracted[places[index]]


@inner_kernel
def _scale(factors: Array, multiplier: float, clip: float, line: Array) -> None:
    floor = line.dtype.type(-clip)
    for column in range(len(line)):
        line[column] = at_least(line.dtype.type(factors[column] * multiplier), floor)


@inner_kernel
def _of_zeros(
    shares: Array, size: float, theta: float, pearson: bool, clip: float, line: Array
) -> None:
    real = line.dtype.type
    per_theta, floor = real(1 / theta), real(-clip)
    if pearson:
        for column in range(len(line)):
            mean = real(size * shares[column])
            line[column] = at_least(-np.sqrt(mean / (ONE + mean * per_theta)), floor)
    else:
        for column in range(len(line)):
            mean = real(size * shares[column])
            line[column] = at_least(-np.sqrt(real(2 * theta) * log1p(mean * per_theta)), floor)


@inlined
def _pearson(count: float, mean: float, theta: float) -> Any:
    variance = mean * (mean + theta) * (ONE / theta)
    return (count - mean) / np.sqrt(variance) if variance > ZERO else ZERO


@inlined
def _deviance(count: float, mean: float, theta: float) -> Any:
    excess = count - mean
    seen = count * log_ratio(count, mean, excess)
    unseen = (count + theta) * log_ratio(count + theta, mean + theta, excess)
    half = (seen if count > ZERO else ZERO) - (unseen if (count + theta) * theta > ZERO else ZERO)
    size = np.sqrt(half + half) if half > ZERO else ZERO
    has_variance = mean * (mean + theta) * theta > ZERO
    return (size if excess > ZERO else -size) if has_variance else ZERO


@inlined
def within(value: float, limit: float) -> float:
    return at_least(value if value < limit else limit, -limit)


@inlined
def at_least(value: float, floor: float) -> float:
    return value if value > floor else floor
