"""Splits each gene's variance into a technical and a biological part: scran's `modelGeneVar`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, log_ndtr

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Labels
from gpunorm.matrix import Counts, View
from gpunorm.matrix.scaling.normalize import divided
from gpunorm.stats.batches import as_batches
from gpunorm.stats.group_sums import gene_moments
from gpunorm.stats.sizes import cell_sizes, centred, require_any_counts
from gpunorm.stats.variance.median_distance import distance_to_median
from gpunorm.stats.variance.trend import fit_trend


@dataclass(frozen=True)
class GeneVariance:
    """One value a column, on the log2 scale. NaN for features that are not genes."""

    mean: np.ndarray
    total: np.ndarray
    tech: np.ndarray
    #: NaN also for a gene without counts.
    p: np.ndarray
    distance_to_median: np.ndarray

    @property
    def bio(self) -> np.ndarray:
        return self.total - self.tech

    @property
    def fdr(self) -> np.ndarray:
        """By Benjamini and Hochberg."""
        from scipy.stats import false_discovery_control  # slow to import

        rates, tested = self.p.copy(), ~np.isnan(self.p)
        rates[tested] = false_discovery_control(self.p[tested])
        return rates

    def top(self, n_genes: int) -> np.ndarray:
        """Of the genes above the trend, those that are furthest."""
        above = np.flatnonzero(self.bio > 0)
        return above[np.argsort(-self.bio[above], kind="stable")[:n_genes]]


class _InFloat64(View):
    """Rounding to float32 would reorder genes of like mean, and so change their medians."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)


def gene_variance(counts: Counts, *, size_factors: Any = None, batch: Any = None) -> GeneVariance:
    """Each batch has a trend of its own, and counts as much as any other."""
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
        trend = fit_trend(means[i], totals[i], "" if batch is None else f" in batch {name!r}")
        techs[i], seen = trend.variances, trend.variances > 0
        log_p[i, seen] = log_ndtr((1 - totals[i, seen] / techs[i, seen]) / trend.spread)
    distances = np.array(list(map(distance_to_median, *moments(log=False))))

    columns = np.full((5, counts.n_genes), np.nan)
    averages = (each.mean(axis=0) for each in (means, totals, techs))
    columns[:, counts.genes] = *averages, _combined_p(log_p), _mean_of_known(distances)
    return GeneVariance(*columns)


def _usable_batches(counts: Counts, batches: Labels) -> tuple[Labels, list[Any]]:
    """Their names; and groups that are those batches, then one of any cells that are left out."""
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
    """By Fisher's method, over the batches in which a gene has counts."""
    n_tests = np.count_nonzero(~np.isnan(log_p), axis=0)
    combined = chdtrc(2 * np.maximum(n_tests, 1), -2 * np.nansum(log_p, axis=0))
    return np.where(n_tests > 0, combined, np.nan)


def _mean_of_known(values: np.ndarray) -> np.ndarray:
    n_known = np.count_nonzero(~np.isnan(values), axis=0)
    return np.nansum(values, axis=0) / np.where(n_known > 0, n_known, np.nan)
