"""Splits each gene's variance into a technical and a biological part: scran's `modelGeneVar`.

The technical part is a trend on the genes' means, as from scran's `fitTrendVar`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import chdtrc, log_ndtr

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Labels
from gpunorm.matrix import Counts, View, divided
from gpunorm.stats.fit import cell_sizes, centred, require_any_counts
from gpunorm.stats.moments import as_batches, gene_moments
from gpunorm.stats.smoothers import density_weights, lowess, weighted_median

LEAST_MEAN, LEAST_VARIANCE, FEWEST_GENES = 0.1, 1e-8, 4
#: Turns a median absolute deviation into a normal distribution's standard deviation.
MAD_TO_SD = 1.4826
# A trend through a handful of genes can meet most of them exactly.
LEAST_SPREAD = 1e-8
# These tune the fit of the trend's curve.
N_STARTS, MOST_GENES_FOR_SLOPE = 10, 100
MOST_STEPS, SMALLEST_STEP = 500, 1 / 1024
DIFFERENCE_STEP, TOLERANCE, RANK_TOLERANCE = 1.5e-8, 1e-5, 1e-7
#: The running median of `distance_to_median` spans so many genes.
WINDOW = 51


@dataclass(frozen=True)
class GeneVariance:
    """The statistics of each column's log2 values. They are NaN for features that are not genes."""

    mean: np.ndarray
    total: np.ndarray
    tech: np.ndarray
    #: The p-value of lying above the trend. It is NaN also for a gene without counts.
    p: np.ndarray
    distance_to_median: np.ndarray

    @property
    def bio(self) -> np.ndarray:
        return self.total - self.tech

    @property
    def fdr(self) -> np.ndarray:
        """Each gene's false discovery rate, by Benjamini and Hochberg."""
        from scipy.stats import false_discovery_control  # slow to import

        rates, tested = self.p.copy(), ~np.isnan(self.p)
        rates[tested] = false_discovery_control(self.p[tested])
        return rates

    def top(self, n_genes: int) -> np.ndarray:
        """The column numbers of the genes that lie furthest above the trend."""
        above = np.flatnonzero(self.bio > 0)
        return above[np.argsort(-self.bio[above], kind="stable")[:n_genes]]


class _InFloat64(View):
    """Rounding to float32 would reorder genes of like mean, and so change their medians."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)


def gene_variance(counts: Counts, *, size_factors: Any = None, batch: Any = None) -> GeneVariance:
    """The genes' variances. Each batch has a trend of its own, and counts as much as any other."""
    require_any_counts(counts)
    factors = centred(cell_sizes(counts, size_factors) * (counts.totals > 0))
    groups, names = _usable_batches(counts, as_batches(batch, counts.n_cells))

    def moments(log: bool) -> tuple[np.ndarray, np.ndarray]:
        view = divided(counts, factors, log=log).taking(np.flatnonzero(counts.genes))
        found = gene_moments(_InFloat64(counts, view.transform, view.per_cell), groups)
        return found.means[: len(names)], found.sample_variances[: len(names)]

    means, totals = moments(log=True)
    means, totals = means / np.log(2), totals / np.log(2) ** 2
    techs, log_p = np.empty_like(means), np.full_like(means, np.nan)
    for i, name in enumerate(names):
        place = "" if batch is None else f" in batch {name!r}"
        techs[i], spread = fit_trend(means[i], totals[i], place)
        seen = techs[i] > 0
        log_p[i, seen] = log_ndtr((1 - totals[i, seen] / techs[i, seen]) / spread)
    distances = np.ma.masked_invalid(list(map(distance_to_median, *moments(log=False))))

    columns = np.full((5, counts.n_genes), np.nan)
    averages = (each.mean(axis=0) for each in (means, totals, techs))
    columns[:, counts.genes] = *averages, _combined_p(log_p), distances.mean(axis=0).filled(np.nan)
    return GeneVariance(*columns)


def _usable_batches(counts: Counts, batches: Labels) -> tuple[Labels, list[Any]]:
    """The batches that have a variance, with any other cells as a last group; and their names."""
    has_counts = counts.totals > 0
    usable = np.bincount(batches.codes[has_counts], minlength=len(batches.names)) > 1
    if not usable.any():
        raise InputError(
            "A variance needs at least 2 cells with counts"
            f"{' in one batch' * (len(usable) > 1)}. Matrices are cells x genes."
        )
    if n_empty := np.count_nonzero(~has_counts):
        warn(
            f"{n_empty:,} of {counts.n_cells:,} cells are empty, and are left out of the variances."
        )
    if not usable.all():
        warn(
            "Batches with fewer than 2 cells that have counts are left out of the variances: "
            f"{listed(batches.names[~usable].tolist())}."
        )
    used = has_counts & usable[batches.codes]
    codes = np.where(used, (np.cumsum(usable) - 1)[batches.codes], usable.sum()).astype(np.int32)
    return Labels(codes, np.arange(codes.max() + 1)), batches.names[usable].tolist()


def _combined_p(log_p: np.ndarray) -> np.ndarray:
    """Each gene's p-value over the batches in which it has counts, by Fisher's method."""
    n_tests = np.count_nonzero(~np.isnan(log_p), axis=0)
    combined = chdtrc(2 * np.maximum(n_tests, 1), -2 * np.nansum(log_p, axis=0))
    return np.where(n_tests > 0, combined, np.nan)


def fit_trend(
    means: np.ndarray, variances: np.ndarray, place: str = ""
) -> tuple[np.ndarray, float]:
    """Each gene's variance without any biology, and the robust deviation of the ratios to it.

    The trend is a curve, times a lowess of what the curve leaves. `place` is for the message.
    """
    used = np.flatnonzero((means >= LEAST_MEAN) & (variances > LEAST_VARIANCE))
    if len(used) < FEWEST_GENES:
        raise InputError(
            f"A trend needs at least {FEWEST_GENES} genes that vary and have a mean log2 value of "
            f"{LEAST_MEAN} or more, and there are {len(used)}{place}. For so few genes or counts, "
            "choose genes with gpunorm.pp.highly_deviant_genes."
        )
    used = used[np.argsort(means[used], kind="stable")]
    x, y = means[used], variances[used]
    weights = density_weights(x)
    shape = curve(means, fit_curve(x, y, weights))
    if shape[used].min() < LEAST_VARIANCE**2:  # a curve that has fallen to 0 cannot be corrected
        shape = np.minimum(means / x[0], 1)
    corrections = lowess(x, np.log(y / shape[used]), weights)
    unscaled = shape * np.exp(np.interp(means, x, corrections))
    ratios = y / unscaled[used]
    scale = weighted_median(ratios, weights)
    spread = MAD_TO_SD * weighted_median(np.abs(ratios / scale - 1), weights)
    return scale * unscaled, max(spread, LEAST_SPREAD)


def curve(means: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """The variance of log counts at a mean m: a m / (m^p + b), from log a, log b and log(p - 1)."""
    with np.errstate(over="ignore", invalid="ignore"):  # a steep curve is 0 at large means
        a, b, excess = np.exp(parameters)
        return a * means / (means ** (1 + excess) + b)


def fit_curve(means: np.ndarray, variances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The curve of weighted least squares; or failing that its start, since a lowess follows."""
    start, roots = starting_curve(means, variances), np.sqrt(weights)
    fitted = _gauss_newton(lambda each: roots * curve(means, each), roots * variances, start)
    return start if fitted is None else fitted


def starting_curve(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The best curve on a grid, among those that leave the origin as the lowest genes do."""
    n_lowest = max(1, min(MOST_GENES_FOR_SLOPE, len(means) // 10))
    lowest = np.argsort(means, kind="stable")[:n_lowest]
    slope = means[lowest] @ variances[lowest] / (means[lowest] @ means[lowest])
    grid = [
        np.log([slope * b, b, max(p - 1, 1e-8)])
        for b in np.logspace(-5, 5, N_STARTS, base=2)
        for p in np.logspace(0, 10, N_STARTS, base=2)
    ]
    return min(grid, key=lambda each: np.sum((variances - curve(means, each)) ** 2))


def _gauss_newton(
    model: Callable[[np.ndarray], np.ndarray], observed: np.ndarray, parameters: np.ndarray
) -> np.ndarray | None:
    """Least squares that gives up where R's does: a better one would not give scran's trend."""
    factor, fitted = 1.0, model(parameters)
    for _ in range(MOST_STEPS):
        shifts = DIFFERENCE_STEP * np.where(parameters == 0, 1, np.abs(parameters))
        jacobian = np.transpose([model(parameters + each) - fitted for each in np.diag(shifts)])
        if not np.isfinite(jacobian := jacobian / shifts).all():
            return None
        basis, triangle = np.linalg.qr(jacobian)
        if (np.abs(np.diag(triangle)) <= RANK_TOLERANCE * np.linalg.norm(jacobian, axis=0)).any():
            return None
        residuals = observed - fitted
        within = basis.T @ residuals
        if np.linalg.norm(within) <= TOLERANCE * np.linalg.norm(residuals - basis @ within):
            return parameters
        step = np.linalg.solve(triangle, within)
        while True:
            fitted = model(parameters + factor * step)
            if factor < SMALLEST_STEP or not np.isfinite(fitted).all():
                return None
            if np.linalg.norm(observed - fitted) <= np.linalg.norm(residuals):
                break
            factor /= 2
        parameters, factor = parameters + factor * step, min(2 * factor, 1)
    return None


def distance_to_median(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """log10 of each gene's squared coefficient of variation, less the median of those of like
    mean (Kolodziejczyk et al. 2015; scran's `DM`). It is NaN for a gene that does not vary."""
    used = np.flatnonzero((means > 0) & (variances > 0))
    used = used[np.argsort(means[used], kind="stable")]
    logs = np.log10(variances[used] / means[used] ** 2)
    distances = np.full(len(means), np.nan)
    distances[used] = logs - _running_median(logs)
    return distances


def _running_median(values: np.ndarray) -> np.ndarray:
    """A running median whose window shrinks towards either end, with Tukey's rule at the ends."""
    half = min(WINDOW, len(values) - 1) // 2
    if half < 1:
        return values
    inner = values.copy()
    inner[half:-half] = np.partition(sliding_window_view(values, 2 * half + 1), half)[:, half]
    smooth = inner.copy()
    ends = (inner, smooth), (inner[::-1], smooth[::-1])
    for source, target in ends:
        target[1:half] = [np.median(source[: 2 * place + 1]) for place in range(1, half)]
    for source, target in ends:
        target[0] = np.median([source[0], target[1], 3 * target[1] - 2 * target[2]])
    return smooth
