"""The pooling method, and all that the refined method shares with it.

`pool_within_groups` solves each group's pools. An `Estimator` puts the groups on one scale, and
`as_result` adds each cell's status and, from random halves of the counts, its standard error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpunorm.base.errors import warn
from gpunorm.base.options import Seed, as_generator, takes
from gpunorm.base.progress import progress, step
from gpunorm.device import Array, CpuDevice, DeviceLike, on_gpu_of_data
from gpunorm.factors.pooling.design import (
    Design,
    Groups,
    Options,
    Parts,
    divide_by_batch,
    least_stable_size,
    resolve_design,
    split_into_groups,
)
from gpunorm.factors.pooling.pools import Profiles, measure_pools
from gpunorm.factors.pooling.rescaling import group_levels, levels_on_sure_genes
from gpunorm.factors.pooling.solver import deconvolve, foreseen_noise
from gpunorm.matrix import Counts, Matrix, Rows, as_counts
from gpunorm.matrix.counts import split_counts
from gpunorm.matrix.row_ops import gene_totals
from gpunorm.stats.fit import FactorFit, centred

# From this standard error on, as a share of the factor, chance alone gives estimates below zero.
OVERWHELMING_NOISE = 0.5
# Clusters of one tissue are corrected up to about threefold against one another.
SUSPECT_CORRECTION, FEWEST_CELLS_TO_JUDGE = 10, 20
# Standard errors take this many splits, and are steadied by this many cells on each side in a ring.
N_SPLITS, N_NEIGHBOURS = 10, 20


@dataclass(frozen=True)
class PooledFactors(FactorFit):
    """The result of `pooled_size_factors` and `refined_size_factors`."""

    #: One factor a cell. The positive ones average 1.
    size_factors: np.ndarray
    #: Each cell's cluster: the given labels, or numbers from 0 (-1 for an empty cell). No
    #: number is shared by two batches.
    clusters: np.ndarray
    #: "pooled"; "library_size" where pooling gave no usable estimate; or "empty", with factor 0.
    #: The refined method calls the first two "refined" and "weighted_total".
    status: np.ndarray
    #: The `min_mean` that was used.
    min_mean: float
    #: The standard errors of `size_factors`, in the same units, if they were asked for.
    standard_errors: np.ndarray | None = None

    def factor_columns(self) -> dict[str, Any]:
        more = {"size_factor_status": self.status, "size_factor_se": self.standard_errors}
        return super().factor_columns() | more

    def chosen_options(self) -> dict[str, Any]:
        return {"min_mean": self.min_mean}


@on_gpu_of_data
@takes(Options)
def pooled_size_factors(X: Matrix, *, device: DeviceLike = "auto", **options: Any) -> PooledFactors:
    """scran's size factors, which a few abundant genes cannot distort as they do totals.

    One cell has too many zeros to be measured by its typical gene. So overlapping pools of similar
    cells are measured, and each cell's factor is worked out from those. Lun, Bach and Marioni
    (2016), Genome Biology 17:75.

    Parameters
    ----------
    clusters
        `"auto"` clusters the cells; `"ranks"` does so as the paper did, by rank correlation;
        `None` treats them as one cluster; or one label a cell.
    batch
        One label a cell. Clusters are divided by batch, so that no pool mixes batches. The factors
        of all batches are on one scale.
    pool_sizes
        The numbers of cells in a pool.
    min_mean
        Genes with a lower average count are left out. By default 0.1, or 1 where the median total
        is 100,000 or more.
    max_cluster_size
        Larger clusters are dealt into groups of at most this size; `None` for no limit.
    reference_cluster
        The label of the cluster to which the others are scaled. By default the one with the most
        detected genes.
    scaling
        One positive number a cell, by which counts are divided before pooling. By default the
        cell's total.
    genes
        A boolean mask or column numbers: the genes to use.
    positive
        Give every cell with counts a positive factor. `False` gives scran's `positive=FALSE`, in
        which factors can be negative.
    standard_errors
        Also estimate each factor's standard error, by pooling 20 random halves of the counts.
    rng
        The seed of the automatic clustering, and of those halves.

    Examples
    --------
    >>> result = gn.pooled_size_factors(counts)
    >>> values = gn.log_normalize(counts, result.size_factors)
    """
    counts, given = as_counts(X, device), Options(**options)
    return as_result(pool_within_groups(resolve_design(counts, given)), given, POOLED)


@dataclass(frozen=True)
class WithinGroups:
    """What pooling finds within each group, before the groups are put on one scale."""

    design: Design
    parts: Parts
    groups: Groups
    #: The first group of the user's reference cluster.
    reference: int | None
    #: Each gene's sum of count x (count - 1), if the pools' pass took it.
    pairs: np.ndarray | None
    #: Each group's average counts, for a cell with the group's mean scale.
    profiles: Profiles
    mean_scales: np.ndarray
    #: For each group, the root mean square of its cells' `errors`.
    noise: np.ndarray
    #: For each of `groups.cells`: its scale; its factor in units of scale / mean scale; whether
    #: that comes from its own pools; and the error that pooling would give it, as a share of it.
    scales: Array
    ratios: Array
    estimated: Array
    errors: Array

    def on_host(self) -> "WithinGroups":
        """The same results, with the arrays that have an entry a cell on the host."""
        if (device := self.groups.device).kind == "cpu":
            return self
        names = "scales", "ratios", "estimated", "errors"
        arrays: dict[str, Array] = {name: device.to_host(getattr(self, name)) for name in names}
        return replace(self, groups=replace(self.groups, device=CpuDevice()), **arrays)

    @cached_property
    def totals(self) -> Array:
        """The total count of each of `groups.cells`."""
        is_scale = self.design.scaling is None
        return self.scales if is_scale else self.groups.of_members(self.design.counts.totals)

    @cached_property
    def n_genes(self) -> int:
        """The number of genes that are used and have any counts."""
        return int(np.count_nonzero(self.profiles.gene_sums(np.ones(len(self.groups)))))

    @cached_property
    def clusters(self) -> tuple[np.ndarray, Profiles, np.ndarray]:
        """Each group's cluster, numbered from 0; and the clusters' profiles and sizes."""
        sizes = self.groups.sizes
        owners = np.unique(self.parts.clusters[self.groups.parts], return_inverse=True)[1]
        return owners, self.profiles.averaged(sizes, owners), np.bincount(owners, sizes)

    @cached_property
    def levels(self) -> np.ndarray:
        """Each group's multiplier, which puts the groups on one scale.

        With batches, each group is compared with its cluster's average over all batches, and those
        with one another. A small or shallow batch is thus compared only with cells of its own kind.
        """
        design, profiles, sizes = self.design, self.profiles, self.groups.sizes
        if design.batches is None:
            return group_levels(design, profiles, sizes, self.reference)
        owners, averages, cluster_sizes = self.clusters
        reference = None if self.reference is None else int(owners[self.reference])
        between = group_levels(design, averages, cluster_sizes, reference)
        return levels_on_sure_genes(design, profiles, sizes, averages, owners) * between[owners]

    @property
    def overall_noise(self) -> float:
        """The root mean square error of all cells. A group without usable genes is all noise."""
        return float(np.sqrt(np.average(np.minimum(self.noise, 1) ** 2, weights=self.groups.sizes)))

    @property
    def ill_posed(self) -> np.ndarray:
        """For each group, whether it was pooled although few of the pool sizes fit it."""
        too_small = self.groups.sizes < least_stable_size(self.design.pool_sizes)
        return too_small & (self.groups.means(self.estimated) > 0)


@step("Pooling")
def pool_within_groups(design: Design) -> WithinGroups:
    """Lays the groups on rings, measures their pools, and solves for each cell's ratio."""
    counts, sizes = design.counts, design.pool_sizes
    cells, has_counts = design.cells, counts.totals > 0
    if np.count_nonzero(has_counts) < len(cells):  # a random half can leave a cell empty
        cells = cells[has_counts[cells]]
    scales = counts.totals if design.scaling is None else design.scaling
    parts = divide_by_batch(design, cells)
    groups = split_into_groups(counts.device, cells, parts.codes, scales, design.max_size)
    scales = groups.of_members(scales)
    mean_scales = groups.means(scales)
    profiles, pools = measure_pools(design, groups, parts.pooled[groups.parts], scales, mean_scales)
    depths, pool = scales / groups.for_cells(mean_scales), int(np.median(sizes))
    typical, errors = foreseen_noise(pools.kept_sums, groups, depths, pool)
    noisy = typical > OVERWHELMING_NOISE
    ratios, on_bound = deconvolve(
        groups.device, pools.excess, groups.offsets, pools.usable, noisy, sizes, design.positive
    )
    ratios = _with_medians_on_bound(ratios, on_bound, groups)
    estimated = groups.for_cells(pools.usable) & ~on_bound
    reference = None
    if design.in_reference is not None:
        first_cell = np.argmax(design.in_reference[groups.cells])
        reference = int(np.searchsorted(groups.offsets, first_cell, "right")) - 1
    of_groups = profiles, mean_scales, np.sqrt(groups.means(errors**2))
    of_cells = scales, ratios, estimated, errors
    return WithinGroups(design, parts, groups, reference, pools.pairs, *of_groups, *of_cells)


def _with_medians_on_bound(ratios: Array, on_bound: Array, groups: Groups) -> Array:
    """The lower bound is no estimate, so a cell on it gets the median ratio of its group."""
    shares = groups.means(on_bound)
    if not shares.any():
        return ratios
    xp, n_free = groups.device.xp, np.rint((1 - shares) * groups.sizes).astype(np.int64)
    keys = xp.stack([xp.where(on_bound, np.inf, ratios), groups.for_cells(np.arange(len(groups)))])
    middles = groups.offsets[:-1] + np.stack([np.maximum(n_free - 1, 0), n_free]) // 2
    medians = groups.device.to_host(ratios[xp.lexsort(keys)[groups.device.asarray(middles)]])
    typical = np.where(n_free > 0, medians.mean(axis=0), 1)
    return xp.where(on_bound, groups.for_cells(typical), ratios)


@dataclass(frozen=True)
class Estimator:
    name: str
    #: The status of a cell without an estimate from its own pools, and of a cell with one.
    statuses: tuple[str, str]
    #: Gives the factors of `Groups.cells`, up to a constant, on their device.
    factors: Callable[[WithinGroups], Array]


def _on_one_scale(within: WithinGroups) -> Array:
    multipliers = within.groups.for_cells(within.levels / within.mean_scales)
    return within.ratios * within.scales * multipliers


POOLED = Estimator("pooled", ("library_size", "pooled"), _on_one_scale)


def as_result(within: WithinGroups, options: Options, estimator: Estimator) -> PooledFactors:
    """The estimator's factors for all cells, with their statuses and any standard errors."""
    design, device, members = within.design, within.groups.device, within.groups.members
    n_cells, found = design.counts.n_cells, estimator.factors(within)
    factors, status = device.xp.zeros(n_cells), device.xp.zeros(n_cells, np.int8)
    factors[members], status[members] = found, within.estimated.astype(np.int8) + 1
    factors, errors = centred(device.to_host(factors)), None
    _warn_of_large_corrections(found, within, estimator)
    if options.standard_errors:
        errors = _resampled_errors(within, estimator, factors, options.rng)
    names = np.array(["empty", *estimator.statuses]).take(device.to_host(status))
    return PooledFactors(factors, design.reported_clusters, names, design.min_mean, errors)


def _warn_of_large_corrections(factors: Array, within: WithinGroups, estimator: Estimator) -> None:
    groups = within.groups
    levels = groups.means(factors) / groups.means(within.totals)
    levels = levels[(groups.sizes >= FEWEST_CELLS_TO_JUDGE) & (levels > 0)]
    if levels.size and (spread := levels.max() / levels.min()) > SUSPECT_CORRECTION:
        others = '"refined" or "library"' if estimator is POOLED else '"library"'
        warn(
            f"For equal totals, two clusters' size factors differ {spread:,.0f}-fold. That is "
            "right if a few genes fill one of them, as haemoglobin does. If they share few genes, "
            f"as two species do, normalize them apart, or use method={others}."
        )


def _resampled_errors(
    within: WithinGroups, estimator: Estimator, factors: np.ndarray, rng: Seed
) -> np.ndarray:
    """The standard errors of `factors`, from random halves of the counts in the same clusters.

    Each half has twice the variance of the whole, so their difference has four times.
    """
    # In half of the counts, half of the threshold keeps the same genes.
    design, rng = replace(within.design, min_mean=within.design.min_mean / 2), as_generator(rng)
    within = within.on_host()
    dispersions = gene_dispersions(within)

    def factors_of(half: Counts) -> np.ndarray:
        found = np.zeros(half.n_cells)
        if half.totals.any():
            pooled = pool_within_groups(replace(design, counts=half))
            found[pooled.groups.cells] = pooled.groups.device.to_host(estimator.factors(pooled))
        return found * np.abs(factors).sum() / (np.abs(found).sum() or 1)

    variances = np.zeros(len(factors))
    with progress("Standard errors", N_SPLITS, "splits") as advance:
        for _ in range(N_SPLITS):
            first, second = map(factors_of, split_counts(design.counts, rng, dispersions))
            variances += (first - second) ** 2 / (4 * N_SPLITS)
            advance(1)
    cells = within.groups.cells
    variances[cells] = within.scales * _steadied(variances[cells] / within.scales, within.groups)
    return np.sqrt(variances)


def _steadied(variances: np.ndarray, groups: Groups) -> np.ndarray:
    """Each variance is drawn to its neighbours', as far as chance explains their differences."""
    places, sums = np.arange(len(variances)), np.append(0, np.cumsum(variances))
    low = np.maximum(places - N_NEIGHBOURS, groups.for_cells(groups.offsets[:-1]))
    high = np.minimum(places + N_NEIGHBOURS + 1, groups.for_cells(groups.offsets[1:]))
    trend = (sums[high] - sums[low]) / (high - low)
    deviations = variances / np.where(trend > 0, trend, 1) - 1
    by_chance = 2 / N_SPLITS
    real = 1 - by_chance / np.maximum(groups.means(deviations**2), by_chance)
    return trend * (1 + groups.for_cells(real) * deviations)


def gene_dispersions(within: WithinGroups) -> np.ndarray:
    """Each gene's dispersion within the groups, from E[y (y - 1)] = (1 + dispersion) mean^2."""
    counts, groups = within.design.counts, within.groups
    pairs = within.pairs
    if pairs is None:
        pairs = counts.device.to_host(counts.sum(_pairs_of_molecules))
    squared_scales = groups.sizes * groups.means(within.scales**2) / within.mean_scales**2
    expected = within.profiles.gene_sums_of_squares(squared_scales)
    return np.maximum(pairs / np.where(expected > 0, expected, np.inf) - 1, 0)


def _pairs_of_molecules(rows: Rows) -> Array:
    pairs = rows.values.astype(np.float64)
    pairs -= 1
    pairs *= rows.values
    return gene_totals(replace(rows, values=pairs))
