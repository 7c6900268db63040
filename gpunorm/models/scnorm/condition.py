"""SCnorm within one condition: more and more groups, until no dependence on depth is left."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpunorm.base.errors import ConvergenceError
from gpunorm.base.progress import progress
from gpunorm.base.slices import offsets_of
from gpunorm.device import Array
from gpunorm.models.scnorm.columns import Columns
from gpunorm.models.scnorm.grouping import SMALLEST_GROUP, slope_groups, typical_genes
from gpunorm.models.scnorm.regression import median_slopes, polynomial_fits
from gpunorm.models.scnorm.samples import Samples
from gpunorm.stats.density import density_mode

N_DEGREES = 6
TAUS = [step / 20 for step in range(1, 20)]
MOST_K = 25
N_BINS = 10
FLAT_SLOPE = 0.1
#: A curve may not exceed the largest count this many times. Only wild extrapolation does.
MOST_OVERSHOOT = 100
# Slopes are compared at this many decimals, so that a device's rounding breaks no tie.
DECIMALS = 9
#: For each cell and cluster: all trial curves, and the arrays of the regressions that score them.
BYTES_FOR_CURVES = 6 * 8 * N_DEGREES * len(TAUS)


@dataclass(frozen=True)
class Curves:
    """For each group, the quantile polynomial whose slope is nearest to the group's."""

    degrees: np.ndarray
    taus: np.ndarray
    #: Groups x cells.
    log_factors: np.ndarray
    #: Groups x (degrees x taus): the slopes of all that were tried. NaN for the unusable ones.
    scores: np.ndarray


@dataclass(frozen=True)
class ConditionFit:
    k: int
    #: For each gene.
    groups: np.ndarray
    curves: Curves
    #: The modal slope that is left in each bin of expression.
    modes: np.ndarray

    @property
    def worst_mode(self) -> float:
        return float(np.abs(self.modes).max())

    def meets(self, threshold: float) -> bool:
        """Factors that are the same in all cells normalize nothing, whatever the modes say."""
        varies = np.ptp(self.curves.log_factors, axis=1).max() > 1e-6
        return bool(varies and self.worst_mode <= threshold)


class Condition:
    def __init__(self, columns: Columns, log_depths: np.ndarray) -> None:
        """Takes the eligible genes, and cells by ascending depth."""
        self.device, self.columns = columns.device, columns
        self._depths = self.device.asarray(log_depths)
        self._entry_depths = self._depths[columns.cells]
        self._logs = self.device.xp.log(columns.values)
        self._bins = columns.expression_bins(N_BINS)
        self._by_cell = columns.order_within(columns.cells)

    @cached_property
    def slopes(self) -> np.ndarray:
        return self._slopes_of(self._logs)

    @property
    def is_shallow(self) -> bool:
        """Whether, even among the highest genes, the usual slope is that of counts stuck at 1."""
        return abs(density_mode(self.slopes[self._bins == N_BINS - 1], 3)) < FLAT_SLOPE

    def typical_factors(self, fit: ConditionFit) -> np.ndarray:
        """Each cell's geometric mean factor, in which groups weigh as their counts."""
        weights = np.bincount(fit.groups, self.columns.sums(self.columns.values))
        return np.exp(weights @ fit.curves.log_factors / weights.sum())

    def search(self, threshold: float) -> ConditionFit:
        """The fit with the first K that meets the threshold, or else that with the last."""
        last = min(self.columns.n_genes // SMALLEST_GROUP, MOST_K)
        with progress("SCnorm", last, "groupings") as advance:
            for k in range(1, last + 1):
                fit = self.fit(k)
                if fit.meets(threshold):
                    break
                advance(1)
        return fit

    def fit(self, k: int) -> ConditionFit:
        members = slope_groups(self.slopes, k)
        targets, typical = zip(*(typical_genes(self.slopes, each) for each in members), strict=True)
        curves = self.curves(list(typical), np.array(targets))
        groups = self._numbered(members)
        return ConditionFit(k, groups, curves, self.modes(groups, curves.log_factors))

    def curves(self, pools: list[np.ndarray], targets: np.ndarray) -> Curves:
        device, xp, n_cells = self.device, self.device.xp, len(self._depths)
        samples, pooled = self._pooled(pools)
        fits = polynomial_fits(samples, self._depths, N_DEGREES, TAUS).reshape(-1, n_cells)
        # Curves that touch log 1 = 0 are kept. In the R package, rounding keeps most of them.
        lowest, highest, zero = fits.min(axis=1), fits.max(axis=1), 10.0**-DECIMALS
        limit = self._logs.max() + float(np.log(MOST_OVERSHOOT))
        usable = xp.flatnonzero((lowest > -zero) & (highest > zero) & (highest < limit))
        scores: np.ndarray = np.full(len(fits), np.nan)
        if len(usable):
            x, offsets = xp.tile(self._depths, len(usable)), np.arange(len(usable) + 1) * n_cells
            scores[device.to_host(usable)] = median_slopes(device, x, fits[usable].ravel(), offsets)
        scores = scores.reshape(len(pools), -1)
        misses = np.abs(scores - targets[:, None]).round(DECIMALS)
        chosen = np.where(np.isnan(misses), np.inf, misses).argmin(axis=1)
        degrees, taus = chosen // len(TAUS) + 1, np.array(TAUS)[chosen % len(TAUS)]
        log_factors = [
            fits[group * scores.shape[1] + int(choice)] - xp.quantile(pooled[group], float(tau))
            for group, (choice, tau) in enumerate(zip(chosen, taus, strict=True))
        ]
        return Curves(degrees, taus, device.to_host(xp.stack(log_factors)), scores)

    def modes(self, groups: np.ndarray, log_factors: np.ndarray) -> np.ndarray:
        put, columns = self.device.asarray, self.columns
        left = self._slopes_of(
            self._logs - put(log_factors)[put(groups)[columns.genes], columns.cells]
        )
        return np.array([density_mode(left[self._bins == each], 3) for each in range(N_BINS)])

    def _slopes_of(self, logs: Array) -> np.ndarray:
        slopes = median_slopes(self.device, self._entry_depths, logs, self.columns.offsets)
        if n_failed := np.count_nonzero(~np.isfinite(slopes)):
            raise ConvergenceError(
                f'SCnorm\'s regression on depth failed for {n_failed:,} genes. Use method="pooled".'
            )
        return slopes.round(DECIMALS)

    def _numbered(self, groups: list[np.ndarray]) -> np.ndarray:
        numbers = np.full(self.columns.n_genes, -1, np.int16)
        for number, genes in enumerate(groups):
            numbers[genes] = number
        return numbers

    def _pooled(self, pools: list[np.ndarray]) -> tuple[Samples, list[Array]]:
        """The log counts of each pool of genes: as a sample, and as a plain list."""
        device, xp, columns = self.device, self.device.xp, self.columns
        owners = device.asarray(self._numbered(pools))[columns.genes][self._by_cell]
        kept = xp.flatnonzero(owners >= 0)
        entries = self._by_cell[kept[xp.argsort(owners[kept], kind="stable")]]
        cells, logs = columns.cells[entries], self._logs[entries]
        bounds = offsets_of(np.array([np.diff(columns.offsets)[genes].sum() for genes in pools]))

        starts_run = xp.ones(len(entries) + 1, bool)
        starts_run[1:-1] = cells[1:] != cells[:-1]
        starts_run[device.asarray(bounds)] = True
        starts_value = starts_run.copy()
        starts_value[1:-1] |= logs[1:] != logs[:-1]
        ranks = xp.flatnonzero(starts_value)
        runs = xp.flatnonzero(starts_run[ranks])
        offsets = device.to_host(xp.searchsorted(ranks[runs], device.asarray(bounds)))
        x = self._depths[cells[ranks[runs[:-1]]]]
        samples = Samples(device, offsets, x, runs, logs[ranks[:-1]], ranks)
        return samples, [logs[start:end] for start, end in pairwise(bounds.tolist())]
