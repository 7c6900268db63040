"""The passes over the counts and each gene's own fit, in Numba. residuals.py has the formulas."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpunorm.device import Array, Device, slices_of
from gpunorm.device.jit import inlined, inner_kernel, kernel, reordering_kernel
from gpunorm.device.simd import log1p
from gpunorm.embeddings._cpu import ONE, ZERO, at_least, within
from gpunorm.matrix._cpu import for_rows, for_segments
from gpunorm.matrix.rows import RowArrays, Rows

#: The least count at which a gene is detected. Only fractional counts can lie below it.
DETECTED = 0.01
N_SURVEY_SUMS, N_RESIDUAL_SUMS = 5, 3
#: Which form of a zero count's residual is subtracted: none, that without or that with the floor.
WHOLE, SMOOTH, FLOORED = 0, 1, 2
LOGS = np.log1p(np.arange(256.0))


class Parameters(NamedTuple):
    #: Samples x columns: exp(intercept), or 0 for a dropped gene; and 1 / theta.
    rates: Array
    dispersions: Array
    #: Each sample's least variance, and its limit on residuals.
    floors: Array
    clips: Array


class Layout(NamedTuple):
    columns: Array
    #: Samples x columns, and groups x columns: what is subtracted from the residuals.
    centres: Array
    forms: Array


def survey_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(_survey_sums, rows, weights, offsets, LOGS, sums)


def residual_sums(
    rows: Rows, cells: Array, model: Parameters, tight: float, offsets: np.ndarray, sums: Array
) -> None:
    for_segments(_residual_sums, rows, cells, offsets, model, tight, sums)


def zero_sums(
    device: Device, sizes: Array, weights: Array, model: Parameters, tight: float, out: Array
) -> None:
    _zero_sums(sizes, weights, model, tight, out)


def pearson_rows(
    rows: Rows, of_cells: tuple[Array, ...], model: Parameters, layout: Layout, out: Array
) -> None:
    for_rows(_pearson_rows, rows, (*of_cells, out), model, layout)


@kernel
def _survey_sums(rows: RowArrays, weights: Array, logs: Array, sums: Array) -> None:
    for row in range(len(rows.starts)):
        weight = weights[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            gene, count = rows.genes[entry], np.float64(rows.values[entry])
            whole = np.uint8(np.int64(count))
            sums[gene, 0] += weight * count
            sums[gene, 1] += weight * count * count
            sums[gene, 2] += weight * (logs[whole] if whole == count else np.log1p(abs(count)))
            sums[gene, 3] += weight * (count >= DETECTED)
            sums[gene, 4] += weight * (count == 1)


@kernel
def _residual_sums(
    rows: RowArrays, cells: Array, model: Parameters, tight: float, sums: Array
) -> None:
    counts, means, dispersions = np.empty(len(sums)), np.empty(len(sums)), np.empty(len(sums))
    for row in range(len(rows.starts)):
        size, sample = cells[row, 0], np.int64(cells[row, 1])
        own_rates, own_dispersions = model.rates[sample], model.dispersions[sample]
        genes = rows.genes[rows.starts[row] : rows.ends[row]]
        values = rows.values[rows.starts[row] : rows.ends[row]]
        # Gathered first, so that the arithmetic vectorizes.
        for index in range(len(genes)):
            gene = genes[index]
            counts[index], means[index] = values[index], size * own_rates[gene]
            dispersions[index] = own_dispersions[gene]
        floor, clip = model.floors[sample], model.clips[sample]
        _to_changes(len(genes), counts, means, dispersions, floor, clip, tight)
        for index in range(len(genes)):
            gene = genes[index]
            sums[gene, 0] += counts[index]
            sums[gene, 1] += means[index]
            sums[gene, 2] += dispersions[index]


@inner_kernel
def _to_changes(
    n: int, counts: Array, means: Array, dispersions: Array, floor: float, clip: float, tight: float
) -> None:
    """Overwrites the three arrays with what the counts add to the three sums of zeros."""
    for index in range(n):
        mean = means[index]
        scale = _scale(mean, dispersions[index], floor)
        found, zero = (counts[index] - mean) * scale, -mean * scale
        wide, wide_zero = within(found, clip), within(zero, clip)
        counts[index], means[index] = wide - wide_zero, wide * wide - wide_zero * wide_zero
        dispersions[index] = within(found, tight) - within(zero, tight)


@reordering_kernel
def _zero_sums(sizes: Array, weights: Array, model: Parameters, tight: float, out: Array) -> None:
    floor, clip = model.floors[0], model.clips[0]
    for gene in range(len(out)):
        rate, dispersion = model.rates[0, gene], model.dispersions[0, gene]
        total = squares = tight_total = 0.0
        for node in range(len(sizes)):
            mean = sizes[node] * rate
            zero = -mean * _scale(mean, dispersion, floor)
            wide = within(zero, clip)
            total += weights[node] * wide
            squares += weights[node] * wide * wide
            tight_total += weights[node] * within(zero, tight)
        out[gene, 0], out[gene, 1], out[gene, 2] = total, squares, tight_total


@kernel
def _pearson_rows(
    rows: RowArrays,
    sizes: Array,
    samples: Array,
    groups: Array,
    out: Array,
    model: Parameters,
    layout: Layout,
) -> None:
    width = out.shape[1]
    found, means, dispersions = np.empty(width + 1), np.empty(width + 1), np.empty(width + 1)
    places, subtracted = np.empty(width + 1, np.uint32), np.empty(width, out.dtype)
    for row in range(len(rows.starts)):
        size, sample, line = sizes[row], samples[row], out[row]
        if size == 0:
            line[:] = 0
            continue
        rates, own = model.rates[sample], model.dispersions[sample]
        floor, clip = model.floors[sample], model.clips[sample]
        centres, forms = layout.centres[sample], layout.forms[groups[row]]
        _of_zeros(size, rates, own, floor, clip, centres, forms, subtracted, line)

        n_found = np.uint64(0)
        for entry in range(rows.starts[row], rows.ends[row]):  # a branch here would be a coin toss
            column = layout.columns[rows.genes[entry]]
            found[n_found], places[n_found] = rows.values[entry], column
            n_found += np.uint64(column >= 0)
        for index in range(n_found):
            means[index], dispersions[index] = size * rates[places[index]], own[places[index]]
        for index in range(n_found):
            mean = means[index]
            residual = (found[index] - mean) * _scale(mean, dispersions[index], floor)
            found[index] = within(residual, clip) if mean > 0 else 0.0
        for index in range(n_found):
            line[places[index]] = found[index] - subtracted[places[index]]


@inner_kernel
def _of_zeros(
    size: float,
    rates: Array,
    dispersions: Array,
    floor: float,
    clip: float,
    centres: Array,
    forms: Array,
    subtracted: Array,
    line: Array,
) -> None:
    real = line.dtype.type
    slope, lowest = real(-1 / np.sqrt(floor)), real(-clip)
    for column in range(len(line)):
        mean, form = real(size * rates[column]), forms[column]
        smooth, floored = -np.sqrt(mean / (ONE + mean * real(dispersions[column]))), mean * slope
        taken = smooth if form == SMOOTH else floored if form == FLOORED else ZERO
        subtracted[column] = taken = taken + real(centres[column])
        line[column] = at_least(at_least(smooth, floored), lowest) - taken


@inlined
def _scale(mean: float, dispersion: float, floor: float) -> Any:
    return 1 / np.sqrt(at_least(mean + dispersion * mean * mean, floor))


# The fit of each gene alone, in Numba. `a` is the dispersion, 1 / theta.


#: The weight of the Cox-Reid term; and the dispersion at which a falling likelihood means Poisson.
COX_REID, NEAR_POISSON = 0.495, 1e-8
LOG_LIMIT = float(np.log(1e16))
TOLERANCE, MOST_STEPS = 1e-9, 200
SERIES_FROM_THETA, SERIES_BELOW = 10.0, 1e-3
GENES_PER_TASK = 256


class Summaries(NamedTuple):
    """All that the likelihoods need of the drawn cells. See `DepthNodes`."""

    #: The nodes, and their weights in a sum over the cells.
    sizes: Array
    cell_weights: Array
    #: Genes x nodes: their weights in a sum whose terms are multiplied by the gene's counts.
    count_weights: Array
    #: From each gene's offset to the next: its counts other than 0 and 1, and how often each is.
    values: Array
    repeats: Array
    offsets: Array
    n_nodes: int
    n_genes: int


def _for_genes(
    compiled: Callable[..., None], device: Device, genes: Summaries, *arrays: Array
) -> None:
    parts = slices_of(genes.n_genes, GENES_PER_TASK)
    device.map(lambda part: compiled(genes, part.start, part.stop, *arrays), parts)


@kernel
def _fit_intercepts(
    genes: Summaries, first: int, end: int, dispersions: Array, intercepts: Array
) -> None:
    """Newton's method for each intercept at a fixed dispersion, from the value that it holds."""
    for gene in range(first, end):
        a, b, low, high = dispersions[gene], intercepts[gene], -np.inf, np.inf
        for _ in range(MOST_STEPS):
            rate, excess, slope = np.exp(b), 0.0, 0.0
            for node in range(genes.n_nodes):
                mean, cells = rate * genes.sizes[node], genes.cell_weights[node]
                u, counts = 1 / (1 + a * mean), genes.count_weights[gene, node]
                excess += (counts - cells * mean) * u
                slope += (cells + a * counts) * mean * u * u
            step = excess / abs(slope)
            if not abs(step) >= TOLERANCE:
                break
            low, high = (b, high) if step > 0 else (low, b)
            b += max(min(step, 2.0), -2.0)
            if not low < b < high:
                b = (low + high) / 2
        intercepts[gene] = b


@kernel
def _fit_dispersions(
    genes: Summaries, first: int, end: int, intercepts: Array, dispersions: Array
) -> None:
    """Climbs from the value that each dispersion holds to the nearest maximum."""
    for gene in range(first, end):
        rate, at = np.exp(intercepts[gene]), np.log(dispersions[gene])
        if not _score(genes, gene, rate, NEAR_POISSON) >= 0:
            dispersions[gene] = 0
            continue
        here = _score(genes, gene, rate, np.exp(at))
        before, there, stride = at, here, 1.0 if here > 0 else -1.0
        while here * stride > 0 and abs(at) < LOG_LIMIT:
            before, there = at, here
            at = max(min(at + stride, LOG_LIMIT), -LOG_LIMIT)
            here = _score(genes, gene, rate, np.exp(at))
        # False position, with Anderson and Bjorck's shrinking of the end that stays.
        for _ in range(MOST_STEPS):
            step = (before - at) * here / (here - there)
            if not here * there < 0 or abs(step) < TOLERANCE:
                break
            following = _score(genes, gene, rate, np.exp(at + step))
            if following * here < 0:
                before, there = at, here
            else:
                there *= 1 - following / here if following / here < 1 else 0.5
            at, here = at + step, following
        dispersions[gene] = np.exp(at)


fit_intercepts = partial(_for_genes, _fit_intercepts)
fit_dispersions = partial(_for_genes, _fit_dispersions)


@reordering_kernel
def _score(genes: Summaries, gene: int, rate: float, a: float) -> Any:
    """The derivative of the adjusted log-likelihood in log a."""
    own = slice(genes.offsets[gene], genes.offsets[gene + 1])
    total = _rising_sums(genes.values[own], genes.repeats[own], a)
    weights, squares, counts = 0.0, 0.0, genes.count_weights[gene]
    for node in range(len(counts)):
        mean, cells = rate * genes.sizes[node], genes.cell_weights[node]
        x = a * mean
        w = mean / (1 + x)
        bend = mean * (w - mean * _log_remainder(x)) if x < 1 else (log1p(x) / a - w) / a
        total += cells * bend - counts[node] * w
        weights += cells * w
        squares += cells * w * w
    return a * (total + COX_REID * squares / weights)


@reordering_kernel
def _rising_sums(counts: Array, repeats: Array, a: float) -> Any:
    """The sum of k / (1 + a k) over k < count, added up over the counts.

    By the digamma function, which also serves fractional counts and takes no longer for large ones.
    """
    theta = shifted = 1 / a
    digammas = series = total = 0.0
    while shifted < SERIES_FROM_THETA:
        for index in range(len(counts)):
            digammas += repeats[index] * counts[index] / (shifted * (shifted + counts[index]))
        shifted += 1
    for index in range(len(counts)):
        series += repeats[index] * _rising_series(counts[index], 1 / shifted)
        total += repeats[index] * counts[index]
    if shifted == theta:
        return series
    return theta * (total - theta * (digammas + (total - series / shifted) / shifted))


@inlined
def _rising_series(count: float, a: float) -> Any:
    """From the digamma function's asymptotic series, arranged so that nothing cancels at a = 0."""
    u = 1 / (1 + a * count)
    u2, a2 = u * u, a * a
    u4 = u2 * u2
    tail = (1 - u4) / 120 - a2 * ((1 - u4 * u2) / 252 - a2 * (1 - u4 * u4) / 240)
    return count * (count * _log_remainder(a * count) - u / 2) - (1 - u2) / 12 + a2 * tail


@inlined
def _log_remainder(x: float) -> Any:
    """(x - log(1 + x)) / x^2"""
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6)))
    return (x - log1p(x)) / (x * x) if x >= SERIES_BELOW else series
