"""The fit of each gene alone, in Numba. `a` is the dispersion, 1 / theta."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.device.elementary import log1p
from gpunorm.device.jit import inlined, kernel, reordering_kernel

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


def fit_intercepts(device: Device, genes: Summaries, dispersions: Array, intercepts: Array) -> None:
    """Newton's method for each intercept at a fixed dispersion, from the value that it holds."""
    _for_genes(device, _fit_intercepts, genes, dispersions, intercepts)


def fit_dispersions(
    device: Device, genes: Summaries, intercepts: Array, dispersions: Array
) -> None:
    """Climbs from the value that each dispersion holds to the nearest maximum."""
    _for_genes(device, _fit_dispersions, genes, intercepts, dispersions)


def _for_genes(
    device: Device, compiled: Callable[..., None], genes: Summaries, *arrays: Array
) -> None:
    parts = slices_of(genes.n_genes, GENES_PER_TASK)
    device.map(lambda part: compiled(genes, part.start, part.stop, *arrays), parts)


@kernel
def _fit_intercepts(
    genes: Summaries, first: int, end: int, dispersions: Array, intercepts: Array
) -> None:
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
