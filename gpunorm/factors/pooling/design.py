"""Pooling's plan: its options, the groups and their rings, and what the kernels take and give.

Clusters are divided by batch into parts, which are dealt into groups of bounded size. A group's
cells lie on a ring, on which a pool is a run of neighbours. Rings are cut into independent arcs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import (
    CellOption,
    GeneOption,
    Labels,
    Seed,
    as_cell_values,
    as_count,
    as_labels,
    as_number,
    as_switch,
    require_positive,
)
from gpunorm.device import Array, CpuDevice, Device, offsets_of
from gpunorm.factors.clustering.kmeans import rough_clusters
from gpunorm.factors.clustering.ranks import rank_clusters
from gpunorm.matrix import Counts, Rows, _cpu, _cuda
from gpunorm.stats.fit import cells_with_counts, in_genes

DEFAULT_POOL_SIZES = tuple(range(21, 102, 5))
# From this median total on, counts are taken to be reads rather than molecules.
DEEP_TOTAL = 100_000
SMALLEST_MIN_MEAN = 1e-8
# The few pool sizes that fit a smaller part leave the system so nearly singular that its solution
# is several times noisier than library sizes are among cells of one kind.
LEAST_POOL_SIZES = 5
# The memory of all the arrays with an entry a cell that exist at a time.
BYTES_PER_CELL = 160
#: The columns of the table of arcs; `Arc` in kernels/pooling.cu has the same.
GROUP, FIRST_ROW, RING_LENGTH, FIRST_PLACE, N_STARTS, N_CELLS, WIDTH = range(7)
# The most pools of a size in an arc. Arcs overlap by a pool, so shorter ones repeat more work.
MOST_STARTS = 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of all methods that pool. `pooled_size_factors` documents them."""

    clusters: CellOption = "auto"
    batch: CellOption = None
    pool_sizes: Sequence[int] = DEFAULT_POOL_SIZES
    min_mean: float | None = None
    max_cluster_size: int | None = 3000
    reference_cluster: Any = None
    scaling: CellOption = None
    genes: GeneOption = None
    positive: bool = True
    standard_errors: bool = False
    rng: Seed = 0


@dataclass(frozen=True)
class Design:
    """The options, checked and resolved against the counts, in which only the `genes` count."""

    counts: Counts
    pool_sizes: np.ndarray
    min_mean: float
    max_size: int
    positive: bool
    #: The cells with counts, by their batch's name, so that the order of samples does not matter.
    cells: np.ndarray
    #: Each cell's cluster as a number, and as the user is told it.
    clusters: np.ndarray
    reported_clusters: np.ndarray
    #: These three have an entry a cell, or are None where their option is not in use.
    batches: np.ndarray | None
    scaling: np.ndarray | None
    in_reference: np.ndarray | None
    #: Whether the genes' dispersions will probably be asked for, which can then spare a pass.
    expects_dispersions: bool


def resolve_design(counts: Counts, options: Options, expects_dispersions: bool = False) -> Design:
    """Checks the options, and clusters the cells unless the user has."""
    sizes = _as_pool_sizes(options.pool_sizes)
    min_mean = _resolve_min_mean(options.min_mean, counts.totals)
    max_size = counts.n_cells if options.max_cluster_size is None else options.max_cluster_size
    max_size = as_count(max_size, "max_cluster_size")
    counts = in_genes(counts, options.genes)
    if (scales := options.scaling) is not None:
        scales = as_cell_values(scales, counts.n_cells, "scaling")
        require_positive(scales, counts.totals > 0, "scaling")
    batches, cells = _resolve_batches(options.batch, counts)
    labels = _resolve_clusters(options, counts, cells, batches, min_mean)
    reported = labels.names[labels.codes]
    if batches is not None and (options.clusters is None or isinstance(options.clusters, str)):
        reported[cells] = combined(reported[cells], batches[cells])
    return Design(
        counts=counts,
        pool_sizes=sizes,
        min_mean=min_mean,
        max_size=max_size,
        positive=as_switch(options.positive, "positive"),
        cells=cells,
        clusters=labels.codes,
        reported_clusters=reported,
        batches=batches,
        scaling=scales,
        in_reference=_cells_of(options.reference_cluster, reported, cells),
        expects_dispersions=expects_dispersions,
    )


def _as_pool_sizes(pool_sizes: Sequence[int]) -> np.ndarray:
    given = np.ravel(np.array(pool_sizes, object)).tolist()
    sizes = sorted(as_count(size, "pool_sizes") for size in given)
    if not sizes or len(set(sizes)) < len(sizes):
        raise InputError("`pool_sizes` must be one or more distinct sizes.")
    return np.array(sizes, np.int64)


def _resolve_min_mean(min_mean: float | None, totals: np.ndarray) -> float:
    if min_mean is not None:
        return max(as_number(min_mean, "min_mean"), SMALLEST_MIN_MEAN)
    # Counting settles nearly every case, and is much faster than a median.
    may_be_deep = 0 < np.count_nonzero(totals > 0) <= 2 * np.count_nonzero(totals >= DEEP_TOTAL)
    return 1.0 if may_be_deep and np.median(totals[totals > 0]) >= DEEP_TOTAL else 0.1


def _resolve_batches(batch: Any, counts: Counts) -> tuple[np.ndarray | None, np.ndarray]:
    """Each cell's batch as a number from 0, or None unless there are several; and the cells."""
    cells = cells_with_counts(counts)
    if batch is None:
        return None, cells
    labels = as_labels(batch, counts.n_cells, "batch")
    present, codes = renumbered(labels.codes)
    if len(present) < 2:
        return None, cells
    names = labels.names[present]
    codes = np.argsort(np.argsort(names.astype(str) if names.dtype == object else names))[codes]
    narrow_codes = codes[cells].astype(np.min_scalar_type(len(names)))  # which sort faster
    return codes, cells[np.argsort(narrow_codes, kind="stable")]


def _resolve_clusters(
    options: Options, counts: Counts, cells: np.ndarray, batches: np.ndarray | None, min_mean: float
) -> Labels:
    clusters, rng = options.clusters, options.rng
    if not (clusters is None or isinstance(clusters, str)):
        return as_labels(clusters, counts.n_cells, "clusters")
    if clusters not in (None, "auto", "ranks"):
        raise InputError(
            f'`clusters` must be "auto", "ranks", None or one label a cell, not {clusters!r}. '
            "Column names work in gpunorm.pp."
        )
    if clusters is None:
        numbers = np.where(counts.totals > 0, 0, -1)
    elif clusters == "ranks":
        numbers = rank_clusters(counts, min_mean, rng, cells)
    else:
        numbers = rough_clusters(counts, rng, 1 if batches is None else batches.max() + 1, cells)
    return Labels(numbers + 1, np.arange(-1, numbers.max() + 1))


def _cells_of(cluster: Any, cluster_of_cell: np.ndarray, cells: np.ndarray) -> np.ndarray | None:
    if cluster is None:
        return None
    labels = cluster_of_cell[cells].tolist()
    if cluster not in labels:
        raise InputError(
            f"`reference_cluster` is {cluster!r}, but the clusters with counts are "
            f"{listed(sorted(set(labels), key=lambda name: (isinstance(name, str), name)))}."
        )
    return cluster_of_cell == labels[labels.index(cluster)]


@dataclass(frozen=True)
class Parts:
    """A part is the cells of one cluster in one batch, so that no pool mixes batches.

    Parts that are too small for any pool are also too noisy to be given a level of their own. Each
    cluster's are kept together as one more part, which is not pooled.
    """

    #: Each cell's part.
    codes: np.ndarray
    #: Each part's cluster.
    clusters: np.ndarray
    #: Whether each part is to be pooled.
    pooled: np.ndarray


def divide_by_batch(design: Design, cells: np.ndarray) -> Parts:
    clusters, pool_sizes = design.clusters[cells], design.pool_sizes
    if design.batches is None:
        return Parts(clusters, np.arange(clusters.max() + 1), np.ones(clusters.max() + 1, bool))
    batches = design.batches[cells]
    codes = combined(clusters, batches)
    too_small = np.bincount(codes)[codes] < pool_sizes[0]
    codes = combined(clusters, np.where(too_small, 0, batches + 1))
    pooled = np.bincount(codes) >= least_stable_size(pool_sizes)
    pooled[codes[too_small]] = False
    part_clusters = np.empty(len(pooled), np.intp)
    part_clusters[codes] = clusters
    return Parts(codes, part_clusters, pooled)


def least_stable_size(pool_sizes: np.ndarray) -> int:
    """The fewest cells that enough of the pool sizes fit for a stable solution."""
    return int(pool_sizes[:LEAST_POOL_SIZES][-1])


def combined(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """Numbers the distinct pairs of two codes from 0, in order."""
    return renumbered(major.astype(np.int64) * (minor.max() + 1) + minor)[1]


def renumbered(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct codes, and each one's place among them. Small codes need no sorting."""
    if codes.max() > len(codes):
        return np.unique(codes, return_inverse=True)
    present = np.bincount(codes) > 0
    return np.flatnonzero(present), (np.cumsum(present) - 1)[codes]


@dataclass(frozen=True)
class Groups:
    """Arrays with an entry for each of `cells` are on the device, and all others on the host."""

    device: Device
    #: The cells of one group after another, each group in ring order.
    cells: np.ndarray
    #: Group g is `cells[offsets[g]:offsets[g + 1]]`.
    offsets: np.ndarray
    #: What each group was dealt from: a cluster or, with batches, one of its `Parts`.
    parts: np.ndarray

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def members(self) -> Array:
        """The array `cells`, on the device."""
        return self.device.asarray(self.cells)

    @cached_property
    def _offsets(self) -> Array:
        return self.device.asarray(self.offsets)

    @cached_property
    def _numbers(self) -> Array:
        xp = self.device.xp
        return xp.searchsorted(self._offsets[1:], xp.arange(len(self.cells)), "right")

    def of_members(self, of_all_cells: np.ndarray) -> Array:
        """Picks the entries of `cells` from a host array with one for every cell of the matrix."""
        return self.device.asarray(of_all_cells)[self.members]

    def for_cells(self, per_group: np.ndarray) -> Array:
        """Repeats each group's value for each of its `cells`."""
        return self.device.asarray(per_group)[self._numbers]

    def means(self, per_cell: Array) -> np.ndarray:
        """Each group's mean, of one value for each of `cells`."""
        device, values = self.device, self.device.asarray(per_cell, np.float64)
        starts, ends = self._offsets[:-1], self._offsets[1:]
        sums = device.kernels(_cpu, _cuda).sum_runs(device, values, starts, ends)
        return device.to_host(sums) / self.sizes


def split_into_groups(
    device: Device, cells: np.ndarray, clusters: np.ndarray, scales: np.ndarray, max_size: int
) -> Groups:
    """Deals the clusters of `cells` into groups, and orders each ring by the cells' `scales`."""
    device = room_for(device, BYTES_PER_CELL * len(cells))
    xp = device.xp
    members, cluster = device.asarray(cells), device.asarray(clusters)
    order = xp.argsort(cluster, kind="stable")
    members, cluster = members[order], cluster[order]
    ends = xp.searchsorted(cluster, xp.arange(int(cluster[-1]) + 1), "right")
    cluster_sizes = np.diff(device.to_host(ends), prepend=0)
    groups_in_cluster = -(-cluster_sizes // max_size)
    first_group = offsets_of(groups_in_cluster)

    turn = xp.arange(len(cells)) - device.asarray(offsets_of(cluster_sizes))[cluster]
    group = device.asarray(first_group)[cluster] + turn % device.asarray(groups_in_cluster)[cluster]
    by_group_and_scale = xp.lexsort(xp.stack([device.asarray(scales)[members], group]))
    members, group = members[by_group_and_scale], group[by_group_and_scale]

    # Up the even ranks and down the odd ones, so that all neighbours have like scales.
    offsets = xp.searchsorted(group, xp.arange(int(first_group[-1]) + 1))
    start, end = offsets[group], offsets[group + 1]
    rank = xp.arange(len(cells)) - start
    ring = xp.empty_like(members)
    ring[xp.where(rank % 2 == 0, start + rank // 2, end - 1 - rank // 2)] = members
    parts = np.repeat(np.arange(len(cluster_sizes)), groups_in_cluster)
    return Groups(device, device.to_host(ring), device.to_host(offsets).astype(np.int64), parts)


def room_for(device: Device, n_bytes: int) -> Device:
    """Where to keep so many bytes: on the device, unless they would crowd out the counts."""
    return device if device.kind == "cpu" or 8 * n_bytes <= device.free_bytes() else CpuDevice()


def plan_arcs(offsets: np.ndarray, widths: np.ndarray, pool_sizes: np.ndarray) -> np.ndarray:
    """A row for each arc of each group that has pools and genes.

    An arc has the pools that start at N_STARTS ring places from FIRST_PLACE on. They cover N_CELLS
    cells, going round the ring's end where they must. WIDTH is the group's number of kept genes.
    """
    lengths = np.diff(offsets)
    has_pools = (lengths >= pool_sizes[0]) & (widths > 0)
    arcs_in_group = np.where(has_pools, -(-lengths // MOST_STARTS), 0)
    group = np.repeat(np.arange(len(lengths)), arcs_in_group)
    index = np.arange(len(group)) - offsets_of(arcs_in_group)[group]
    length, n_arcs = lengths[group], arcs_in_group[group]
    first_place = index * length // n_arcs
    n_starts = (index + 1) * length // n_arcs - first_place
    largest_pool = pool_sizes[np.searchsorted(pool_sizes, length, "right") - 1]
    n_cells = n_starts + largest_pool - 1
    columns = [group, offsets[group], length, first_place, n_starts, n_cells, widths[group]]
    return np.stack(columns, axis=1).astype(np.int64)


@dataclass(frozen=True)
class Recipe:
    #: The mask of the genes that `measure_profiles` is to count, on the device.
    genes: Array
    min_mean: float
    #: The type in which profiles are stored.
    dtype: np.dtype
    #: Whether `Measured.pairs` will probably be needed.
    with_pairs: bool


@dataclass(frozen=True)
class Measured:
    #: The profiles that `measure_profiles` has found, in parts of consecutive groups.
    profiles: Sequence[Rows]
    #: For each group, the genes that reach `min_mean`, in float64.
    kept: Rows
    #: Each gene's sum of count x (count - 1), if it is wanted and comes cheaply.
    pairs: np.ndarray | None
