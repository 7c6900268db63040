"""GLM-PCA's work on a tile of cells x genes, in Numba. `model.py` has the formulas."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunorm.device import Array, Device, inlined, kernel, reordering_kernel, slices_of
from gpunorm.device.simd import add_in_any_order, exp, log1p

if TYPE_CHECKING:
    from gpunorm.embeddings.glmpca.model import Tile

# As float32 they widen nothing that they are combined with.
ZERO, ONE, LIMIT, SHIFT = np.float32(0), np.float32(1), np.float32(50), np.float32(3 / 8)
# Whole counts below this get their constant terms from a table made for the gene.
TABLE_LENGTH = 4
# Losses are added up in float32 for this long, and then in float64.
ROWS_PER_SUM, COLUMNS_PER_SUM = 8, 1024
# The information matrices of so many genes stay in the cache while the batches pass.
GENES_AT_ONCE = 128


def likelihood_terms(
    tile: "Tile", log_means: Array, derivatives: bool, residuals: Array
) -> tuple[Array, Array]:
    """The loss by row and by column, where each row's log means lack its batch's intercepts.

    With `derivatives` it also writes the residuals, and the weights in place of the log means.
    No thetas means Poisson.
    """
    by_row, by_column = map(np.zeros, tile.counts.shape)
    arrays = log_means, tile.intercepts, tile.codes, tile.counts, tile.thetas
    _likelihood_terms(*arrays, derivatives, LIMIT, residuals, by_row, by_column)
    return by_row, by_column


def root_excess(device: Device, counts: Array, sizes: Array, shares: Array, codes: Array) -> None:
    """In place: sqrt(count + 3/8) - sqrt(mean + 3/8), where a row's means are its size times
    `shares[its code]`."""
    _root_excess(counts, sizes, shares, codes)


def batch_sums(
    device: Device, residuals: Array, weights: Array, design: Array, offsets: np.ndarray
) -> tuple[Array, Array]:
    """For the rows from each offset to the next: their residuals' sum, and `design @ weights`."""
    n_runs, width = len(offsets) - 1, weights.shape[1]
    gradients = np.empty((n_runs, width), np.float32)
    information = np.empty((n_runs, len(design), width), np.float32)
    for index, run in enumerate(map(slice, offsets[:-1], offsets[1:])):
        np.matmul(design[0, run], residuals[run], out=gradients[index])
        np.matmul(design[:, run], weights[run], out=information[index])
    return gradients.astype(np.float64), information


def eliminate(
    device: Device,
    of_batch: Array,
    own_gradients: Array,
    inverses: Array,
    information: Array,
    gradients: Array,
) -> None:
    """In place, takes each batch's intercept out of the packed information and the gradients.

    `of_batch[batch, 1:]` is its information with each term, and `inverses` one over its own.
    """
    arrays = of_batch, own_gradients, inverses, information, gradients
    parts = slices_of(gradients.shape[1], GENES_AT_ONCE)
    device.map(lambda part: _eliminate(arrays, part.start, part.stop), parts)


def substitute(device: Device, of_batch: Array, steps: Array) -> Array:
    """Batches x genes: how far the terms' steps lower each intercept's gradient."""
    _substitute(of_batch, steps, sums := np.zeros((len(of_batch), steps.shape[1])))
    return sums


def constant_terms(tile: "Tile") -> Array:
    """By column: the loss at means equal to the counts, and the normalizer."""
    _constant_terms(tile.counts, tile.thetas, sums := np.zeros((2, tile.counts.shape[1])))
    return sums


def solve_systems(device: Device, matrices: Array, vectors: Array, smallest_pivot: float) -> None:
    """Cholesky, in place. Entry (i, j <= i) of system s is `matrices[i * (i + 1) // 2 + j, s]`."""
    _solve_systems(matrices, vectors, matrices.dtype.type(smallest_pivot))


@reordering_kernel
def _likelihood_terms(
    log_means: Array,
    intercepts: Array,
    codes: Array,
    counts: Array,
    thetas: Array,
    derivatives: bool,
    limit: float,
    residuals: Array,
    by_row: Array,
    by_column: Array,
) -> None:
    """`limit` is an argument because LLVM turns a clamp between constants into slower code."""
    n_rows, width = counts.shape
    log_thetas, partial = np.log(thetas), np.zeros(width, np.float32)
    for row in range(n_rows):
        for first in range(0, width, COLUMNS_PER_SUM):
            part = slice(first, first + COLUMNS_PER_SUM)
            own = intercepts[codes[row], part]
            out = residuals[row if derivatives else 0, part]
            run = log_means[row, part], own, counts[row, part], partial[part], out
            if len(thetas):
                by_row[row] += _negative_binomial_run(run, thetas[part], log_thetas[part])
            elif derivatives:
                by_row[row] += _poisson_run(run, limit, True)
            else:
                by_row[row] += _poisson_run(run, limit, False)
        if (row + 1) % ROWS_PER_SUM == 0 or row + 1 == n_rows:
            for column in range(width):
                by_column[column] += partial[column]
                partial[column] = 0


@inlined
def _poisson_run(run: tuple[Array, ...], limit: float, derivatives: bool) -> Any:
    log_means, own, counts, sums, residuals = run
    total = ZERO
    for column in range(len(counts)):
        log_mean, count = log_means[column] + own[column], counts[column]
        log_mean = log_mean if log_mean < limit else limit
        mean = exp(log_mean if log_mean > -limit else -limit)
        loss = mean - count * log_mean
        total = add_in_any_order(total, loss)
        sums[column] += loss
        if derivatives:
            residuals[column], log_means[column] = count - mean, mean
    return total


@inlined
def _negative_binomial_run(run: tuple[Array, ...], thetas: Array, log_thetas: Array) -> Any:
    log_means, own, counts, sums, residuals = run
    total = ZERO
    for column in range(len(counts)):
        count, theta = counts[column], thetas[column]
        log_odds = log_means[column] + own[column] - log_thetas[column]
        odds = exp(-abs(log_odds) if abs(log_odds) < LIMIT else -LIMIT)
        larger = ONE / (ONE + odds)
        p = larger if log_odds > ZERO else odds * larger
        q = odds * larger if log_odds > ZERO else larger
        linear = (theta if log_odds > ZERO else -count) * log_odds
        loss = (theta + count) * log1p(odds) + linear
        total = add_in_any_order(total, loss)
        sums[column] += loss
        residuals[column], log_means[column] = count * q - theta * p, theta * p
    return total


@kernel
def _root_excess(counts: Array, sizes: Array, shares: Array, codes: Array) -> None:
    for row in range(len(counts)):
        line, size, of_columns = counts[row], sizes[row], shares[codes[row]]
        for column in range(len(line)):
            mean = size * of_columns[column]
            line[column] = np.sqrt(line[column] + SHIFT) - np.sqrt(mean + SHIFT)


@kernel
def _constant_terms(counts: Array, thetas: Array, sums: Array) -> None:
    n_rows, width = counts.shape
    seen, others = np.zeros((TABLE_LENGTH, width), np.int32), np.empty(width + 1, np.int64)
    for row in range(n_rows):
        values, n_others = counts[row], 0
        for small in range(1, TABLE_LENGTH):
            tally = seen[small]
            for column in range(width):
                tally[column] += values[column] == np.float32(small)
        for column in range(width):
            others[n_others] = column
            value = values[column]
            n_others += (value >= TABLE_LENGTH) | (value != np.floor(value))
        for column in others[:n_others]:
            _add_constants(values[column], 1, thetas, column, sums)
    for small in range(1, TABLE_LENGTH):
        for column in range(width):
            if seen[small, column]:
                _add_constants(np.float32(small), seen[small, column], thetas, column, sums)


@inlined
def _add_constants(value: float, times: Any, thetas: Array, column: int, sums: Array) -> None:
    count = np.float64(value)
    if len(thetas) == 0:
        sums[0, column] += times * (count - count * math.log(count))
    else:
        theta = np.float64(thetas[column])
        sums[0, column] += times * (theta * log1p(count / theta) + count * log1p(theta / count))
        sums[1, column] += times * (math.lgamma(theta) - math.lgamma(count + theta))


@kernel
def _eliminate(arrays: tuple[Array, ...], first: int, stop: int) -> None:
    of_batch, own_gradients, inverses, information, gradients = arrays
    packed, cross = information[:, first:stop].copy(), np.empty((len(gradients), stop - first))
    scaled = np.empty(stop - first)
    for batch in range(len(of_batch)):
        for i in range(len(gradients)):
            given, inverse = of_batch[batch, i + 1, first:stop], inverses[batch, first:stop]
            for gene in range(stop - first):
                cross[i, gene] = given[gene]
                scaled[gene] = given[gene] * inverse[gene]
            _subtract_product(gradients[i, first:stop], scaled, own_gradients[batch, first:stop])
            for j in range(i + 1):
                _subtract_product(packed[i * (i + 1) // 2 + j], scaled, cross[j])
    information[:, first:stop] = packed


@kernel
def _substitute(of_batch: Array, steps: Array, sums: Array) -> None:
    for batch in range(len(of_batch)):
        for i in range(len(steps)):
            total, cross, step = sums[batch], of_batch[batch, i + 1], steps[i]
            for gene in range(len(total)):
                total[gene] += cross[gene] * step[gene]


@kernel
def _solve_systems(matrices: Array, vectors: Array, smallest_pivot: float) -> None:
    """The loops run over the systems innermost, and so vectorize."""
    size, n_systems = vectors.shape
    original = np.empty(n_systems, matrices.dtype)
    for i in range(size):
        row_i = i * (i + 1) // 2
        original[:] = matrices[row_i + i]
        for j in range(i + 1):
            row_j = j * (j + 1) // 2
            for k in range(j):
                _subtract_product(matrices[row_i + j], matrices[row_i + k], matrices[row_j + k])
            if j < i:
                _multiply(matrices[row_i + j], matrices[row_j + j])
                _subtract_product(vectors[i], matrices[row_i + j], vectors[j])
        pivots = matrices[row_i + i]  # which keep their reciprocals
        for system in range(n_systems):
            pivots[system] = ONE / np.sqrt(max(pivots[system], smallest_pivot * original[system]))
        _multiply(vectors[i], pivots)
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            _subtract_product(vectors[i], matrices[k * (k + 1) // 2 + i], vectors[k])
        _multiply(vectors[i], matrices[i * (i + 1) // 2 + i])


@inlined
def _subtract_product(target: Array, a: Array, b: Array) -> None:
    for system in range(len(target)):
        target[system] -= a[system] * b[system]


@inlined
def _multiply(target: Array, factor: Array) -> None:
    for system in range(len(target)):
        target[system] *= factor[system]
