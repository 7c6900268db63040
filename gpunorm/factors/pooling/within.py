"""Pooling within the groups: what is known before they are put on one scale."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from gpunorm.factors.pooling.batches import (
    Parts,
    divide_by_batch,
    least_stable_size,
    whole_clusters,
)
from gpunorm.factors.pooling.design import Design
from gpunorm.factors.pooling.groups import Groups, split_into_groups
from gpunorm.factors.pooling.noise import foreseen_noise
from gpunorm.factors.pooling.pools import measure_pools
from gpunorm.factors.pooling.solver import deconvolve

# From this standard error on, as a share of the factor, chance alone gives estimates below zero.
OVERWHELMING_NOISE = 0.5


@dataclass(frozen=True)
class WithinGroups:
    design: Design
    parts: Parts
    groups: Groups
    #: The first group of the user's reference cluster.
    reference: int | None
    #: Groups x genes: the counts of a cell with the group's mean scale.
    profiles: scipy.sparse.csr_array
    mean_scales: np.ndarray
    #: For each group, the root mean square of its cells' `errors`.
    noise: np.ndarray
    #: For each of `groups.cells`: its scale; its factor in units of scale / mean scale; whether
    #: that comes from its own pools; and the error that pooling would give it, as a share of it.
    scales: np.ndarray
    ratios: np.ndarray
    estimated: np.ndarray
    errors: np.ndarray

    @property
    def n_genes(self) -> int:
        """Those that count, and have any counts."""
        return int(np.count_nonzero(self.profiles.sum(axis=0)))

    @property
    def overall_noise(self) -> float:
        """Over all cells. A group without any usable gene counts as all noise."""
        return float(np.sqrt(np.average(np.minimum(self.noise, 1) ** 2, weights=self.groups.sizes)))

    @property
    def ill_posed(self) -> np.ndarray:
        """For each group, whether it was pooled although few of the pool sizes fit it."""
        too_small = self.groups.sizes < least_stable_size(self.design.pool_sizes)
        return too_small & np.logical_or.reduceat(self.estimated, self.groups.offsets[:-1])


def pool_within_groups(design: Design) -> WithinGroups:
    counts, sizes = design.counts, design.pool_sizes
    cells = design.cells[counts.totals[design.cells] > 0]  # a random half can leave a cell empty
    scales = counts.totals if design.scaling is None else design.scaling
    if design.batches is None:
        parts = whole_clusters(design.clusters[cells])
    else:
        parts = divide_by_batch(design.clusters[cells], design.batches[cells], sizes)
    groups = split_into_groups(counts.device, cells, parts.codes, scales[cells], design.max_size)
    scales = scales[groups.cells]
    mean_scales = groups.means(scales)
    pooled = parts.pooled[groups.parts]
    pools = measure_pools(counts, groups, pooled, scales, mean_scales, sizes, design.min_mean)
    depths, pool = scales / groups.for_cells(mean_scales), int(np.median(sizes))
    typical, errors = foreseen_noise(pools.profiles, design.min_mean, groups, depths, pool)
    noisy = typical > OVERWHELMING_NOISE
    ratios, on_bound = deconvolve(
        counts.device, pools.excess, groups.offsets, pools.usable, noisy, sizes, design.positive
    )
    _give_bound_cells_the_median(ratios, on_bound, groups)
    estimated = groups.for_cells(pools.usable) & ~on_bound
    reference = _first_group_of(design.in_reference, groups)
    of_groups = pools.profiles, mean_scales, np.sqrt(groups.means(errors**2))
    of_cells = scales, ratios, estimated, errors
    return WithinGroups(design, parts, groups, reference, *of_groups, *of_cells)


def _first_group_of(chosen: np.ndarray | None, groups: Groups) -> int | None:
    if chosen is None:
        return None
    return int(np.searchsorted(groups.offsets, np.argmax(chosen[groups.cells]), "right")) - 1


def _give_bound_cells_the_median(ratios: np.ndarray, on_bound: np.ndarray, groups: Groups) -> None:
    """The bound is no estimate, so such a cell is taken to be typical of its group."""
    for group in np.flatnonzero(np.logical_or.reduceat(on_bound, groups.offsets[:-1])):
        members = slice(groups.offsets[group], groups.offsets[group + 1])
        free = ratios[members][~on_bound[members]]
        ratios[members][on_bound[members]] = np.median(free) if free.size else 1.0
