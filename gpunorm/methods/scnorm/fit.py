"""SCnorm: fits each condition, and brings the conditions to one scale.

Genes are grouped by the slope of log count on log depth, and a quantile polynomial gives each
group's factors. The groups grow in number until no dependence on depth is left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gpunorm.base.errors import ConvergenceError, InputError, warn
from gpunorm.base.options import CellOption, Labels, as_count, as_labels, as_number
from gpunorm.base.progress import progress
from gpunorm.base.settings import in_words
from gpunorm.device import Array, Device, offsets_of
from gpunorm.matrix import Counts, Entrywise, Rows, View
from gpunorm.matrix import _cpu as matrix_cpu
from gpunorm.matrix import _cuda as matrix_cuda
from gpunorm.matrix.rows import Entries, entries_of
from gpunorm.methods.scnorm import _cpu, _cuda
from gpunorm.methods.scnorm._cpu import Samples
from gpunorm.stats.fit import (
    InObs,
    InUns,
    InVar,
    ValueFit,
    require_any_counts,
    warn_if_depth_is_left,
)
from gpunorm.stats.smoothers import density_mode

FEWEST_CELLS, SMALLEST_GROUP, MOST_K = 10, 100, 25
# Genes are binned by expression: to judge a fit, and to bring conditions to one scale.
N_BINS, N_SCALING_BINS = 10, 4
# CLARA draws this many samples. A group with more skewed slopes is described by their mode.
N_ROUNDS, MOST_SKEWNESS = 5, 0.5

# A polynomial of each degree up to this is tried at each of these quantiles.
N_DEGREES, TAUS = 6, [step / 20 for step in range(1, 20)]
FLAT_SLOPE = 0.1
#: A curve may not exceed the largest count this many times. Only wild extrapolation does.
MOST_OVERSHOOT = 100
# Slopes are compared at this many decimals, so that a device's rounding breaks no tie.
DECIMALS = 9
#: For each cell and cluster: all trial curves, and the arrays of the regressions that score them.
BYTES_FOR_CURVES = 6 * 8 * N_DEGREES * len(TAUS)
#: The lists of all counts and of one condition's, and the sorts' and regressions' working arrays.
BYTES_PER_NONZERO = 160

# Counts put many points on one curve, where the simplex method can stall. So each run is shifted
# by up to this much while the nodes are chosen; the polynomial goes through their true values.
JITTER = 1e-9


@dataclass(frozen=True)
class ScnormFit(ValueFit):
    """Gene g of cell j in condition c is divided by factors[j, group[g, c]] x rescaling[g, c]."""

    normalized: View
    #: Cells x groups. The last column, that of group -1, holds ones.
    factors: InObs
    #: Genes x conditions, like the next two. -1 for genes that were not fitted.
    group: InVar
    #: The slope of log count on log depth, before normalization. NaN for genes not fitted.
    slope: InVar
    rescaling: InVar
    #: The names of the conditions that have cells with counts.
    conditions: InUns[np.ndarray]
    #: For each condition, the number of clusters; small ones are then merged.
    k: InUns[np.ndarray]
    #: Conditions x 10: the modal slope that is left in each tenth of the genes, by expression.
    modes: InUns[np.ndarray]


def scnorm(
    counts: Counts,
    *,
    conditions: CellOption = None,
    k: int | None = None,
    threshold: float = 0.1,
    log: bool = True,
) -> ScnormFit:
    """Bacher et al. (2017). Gives each cell a factor for each group of genes."""
    threshold = as_number(threshold, "threshold", zero=False)
    if k is not None and as_count(k, "k") > MOST_K:
        raise InputError(f"`k` must be at most {MOST_K}, not {k}.")
    labels = _conditions(counts, conditions)
    cells = np.argsort(counts.totals, kind="stable")[np.count_nonzero(counts.totals == 0) :]
    codes, log_depths = labels.codes[cells], np.log(counts.totals[cells])
    most_k = min(k or MOST_K, int(counts.genes.sum()) // SMALLEST_GROUP)
    columns = read_columns(counts, cells, BYTES_FOR_CURVES * most_k * int(np.bincount(codes).max()))
    names = labels.names.tolist()
    places = [f" in condition {name!r}" * (conditions is not None) for name in names]
    eligible = [_eligible(columns, codes == i, log_depths, place) for i, place in enumerate(places)]

    shape = counts.n_genes, len(places)
    group, slope, fits = np.full(shape, -1, np.int32), np.full(shape, np.nan), []
    factors = np.ones((counts.n_cells, MOST_K + 1))
    for code, (genes, place) in enumerate(zip(eligible, places, strict=True)):
        own = codes == code
        condition = Condition(columns.part(own, genes), log_depths[own])
        totals = counts.totals[cells[own]]
        fit = _converged(condition, totals, threshold, place) if k is None else condition.fit(k)
        group[genes, code], slope[genes, code] = fit.groups, condition.slopes
        factors[cells[own], : len(fit.curves.taus)] = np.exp(fit.curves.log_factors.T)
        fits.append(fit)
    factors = factors[:, : group.max() + 2].copy()

    rescaling = between_conditions(columns, codes, group, factors[cells])
    normalized = divided(counts, labels.codes, group, factors, rescaling, log)
    ks, modes = np.array([fit.k for fit in fits]), np.array([fit.modes for fit in fits])
    return ScnormFit(normalized, factors, group, slope, rescaling, labels.names, ks, modes)


def _conditions(counts: Counts, conditions: Any) -> Labels:
    """The conditions that have cells with counts. Empty cells may get any of them."""
    require_any_counts(counts)
    has_counts = counts.totals > 0
    if n_empty := np.count_nonzero(~has_counts):
        warn(f"{n_empty:,} of {counts.n_cells:,} cells are empty. They get normalized values of 0.")
    if conditions is None:
        return Labels(np.zeros(counts.n_cells, np.intp), np.array(["all"]))
    labels = as_labels(conditions, counts.n_cells, "conditions")
    used = np.unique(labels.codes[has_counts])
    return Labels(np.searchsorted(used, labels.codes) * has_counts, labels.names[used])


@dataclass(frozen=True)
class Columns:
    """The non-zero counts in the device's memory, by gene, and within a gene by cell."""

    device: Device
    n_genes: int
    genes: Array
    cells: Array
    values: Array

    @cached_property
    def offsets(self) -> np.ndarray:
        xp = self.device.xp
        return self.device.to_host(xp.searchsorted(self.genes, xp.arange(self.n_genes + 1)))

    def part(self, cells: np.ndarray, genes: np.ndarray) -> "Columns":
        """The masked cells and genes, numbered anew."""
        put = self.device.asarray
        kept = self.device.xp.flatnonzero(put(cells)[self.cells] & put(genes)[self.genes])
        new_genes = put(np.cumsum(genes) - 1, np.int32)[self.genes[kept]]
        new_cells = put(np.cumsum(cells) - 1, np.int32)[self.cells[kept]]
        return Columns(self.device, int(genes.sum()), new_genes, new_cells, self.values[kept])

    def sums(self, per_entry: Array) -> np.ndarray:
        device, offsets = self.device, self.device.asarray(self.offsets)
        sum_runs = device.kernels(matrix_cpu, matrix_cuda).sum_runs
        return device.to_host(sum_runs(device, per_entry, offsets[:-1], offsets[1:]))

    def order_within(self, keys: Array) -> Array:
        """The order of the entries by key, and then by value."""
        xp = self.device.xp
        by_value = xp.argsort(self.values, kind="stable")
        return by_value[xp.argsort(keys[by_value], kind="stable")]

    def expression_bins(self, n_bins: int) -> np.ndarray:
        """Equal bins of genes, by the median of their non-zero values. -1 for those without."""
        device, ordered = self.device, self.values[self.order_within(self.genes)]
        genes = np.flatnonzero(np.diff(self.offsets))
        middles = device.asarray(self.offsets[genes] + self.offsets[genes + 1])
        medians = device.to_host(ordered[(middles - 1) // 2] + ordered[middles // 2])
        bins = np.full(self.n_genes, -1)
        ranks = np.arange(1, len(genes) + 1)
        bins[genes[np.argsort(medians, kind="stable")]] = (ranks * n_bins - 1) // len(genes)
        return bins


def read_columns(counts: Counts, cells: np.ndarray, reserved_bytes: int = 0) -> Columns:
    """Reads the genes that count, with `cells[i]` as cell i. The other cells must be empty."""
    device, xp = counts.device, counts.device.xp
    lengths = counts.stack(lambda rows: rows.ends - rows.starts)
    needed, free = BYTES_PER_NONZERO * int(lengths.sum()) + reserved_bytes, device.free_bytes()
    if needed > free:
        raise InputError(
            f"SCnorm holds all {lengths.sum():,} non-zero counts in memory, and needs "
            f"{in_words(needed)} for its fit, but only {in_words(free)} is free. Use "
            'method="pooled" or method="linnorm", which stream.'
        )
    numbers = np.zeros(counts.n_cells, np.int32)
    numbers[cells] = np.arange(len(cells))
    used = device.asarray(counts.genes)

    def nonzeros(rows: Rows, numbers: Array) -> tuple[Array, Array, Array]:
        entries = entries_of(rows)
        kept = (entries.values > 0) & used[entries.genes]
        return entries.genes[kept], numbers[entries.rows[kept]], entries.values[kept]

    parts = counts.map(nonzeros, numbers)
    genes, owners, values = (xp.concatenate(list(each)) for each in zip(*parts, strict=True))
    order = xp.argsort(genes.astype(np.int64) * len(cells) + owners)
    return Columns(device, counts.n_genes, genes[order], owners[order], values[order])


def _eligible(columns: Columns, own: np.ndarray, log_depths: np.ndarray, place: str) -> np.ndarray:
    """The genes for which a condition has enough cells, of more than one depth, for a slope."""
    instead = 'Use method="pooled" or method="library"' + ", or merge conditions" * bool(place)
    depths = log_depths[own]
    if len(depths) < FEWEST_CELLS:
        raise InputError(
            f"SCnorm needs {FEWEST_CELLS} cells with counts, but there are {len(depths)}{place}. "
            f"{instead}."
        )
    if depths[0] == depths[-1]:
        raise InputError(
            f"SCnorm regresses on depth, but all cells{place} have the same total. {instead}."
        )
    part = columns.part(own, np.ones(columns.n_genes, bool))
    eligible = np.diff(part.offsets) >= FEWEST_CELLS
    ends = np.stack([part.offsets[:-1][eligible], part.offsets[1:][eligible] - 1])
    least, most = depths[part.device.to_host(part.cells[part.device.asarray(ends)])]
    eligible[eligible] = least < most
    if eligible.sum() < SMALLEST_GROUP:
        raise InputError(
            f"SCnorm needs {SMALLEST_GROUP} genes that are seen in at least {FEWEST_CELLS} cells, "
            f"but there are {eligible.sum()}{place}. {instead}."
        )
    return eligible


@dataclass(frozen=True)
class Curves:
    """For each group, the quantile polynomial whose slope is nearest to the group's."""

    degrees: np.ndarray
    taus: np.ndarray
    #: Groups x cells.
    log_factors: np.ndarray


@dataclass(frozen=True)
class ConditionFit:
    k: int
    #: Each gene's group.
    groups: np.ndarray
    curves: Curves
    #: The modal slope that is left in each bin of expression.
    modes: np.ndarray

    @property
    def worst_mode(self) -> float:
        return float(np.abs(self.modes).max())

    def meets(self, threshold: float) -> bool:
        """Whether no slope is left. Factors that are equal in all cells never count as that."""
        varies = np.ptp(self.curves.log_factors, axis=1).max() > 1e-6
        return bool(varies and self.worst_mode <= threshold)


class Condition:
    """Fits one condition's eligible genes. Its cells must come by ascending depth."""

    def __init__(self, columns: Columns, log_depths: np.ndarray) -> None:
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

    def fit(self, k: int) -> ConditionFit:
        """Clusters the genes into at most k groups, and finds each group's factors."""
        members = slope_groups(self.slopes, k)
        targets, typical = zip(*(typical_genes(self.slopes, each) for each in members), strict=True)
        curves = self.curves(list(typical), np.array(targets))
        groups = self._numbered(members)
        return ConditionFit(k, groups, curves, self.modes(groups, curves.log_factors))

    def curves(self, pools: list[np.ndarray], targets: np.ndarray) -> Curves:
        """For each pool of genes, the quantile polynomial whose slope is nearest to its target."""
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
        return Curves(degrees, taus, device.to_host(xp.stack(log_factors)))

    def modes(self, groups: np.ndarray, log_factors: np.ndarray) -> np.ndarray:
        """The modal slope that these factors leave in each bin of expression."""
        put, columns = self.device.asarray, self.columns
        normalized = self._logs - put(log_factors)[put(groups)[columns.genes], columns.cells]
        left = self._slopes_of(normalized)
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


def _converged(
    condition: Condition, totals: np.ndarray, threshold: float, place: str
) -> ConditionFit:
    """The fit with the first K that meets the threshold. If none does, warns or raises."""
    n_genes = condition.columns.n_genes
    last = min(n_genes // SMALLEST_GROUP, MOST_K)
    with progress("SCnorm", last, "groupings") as advance:
        for k in range(1, last + 1):
            if (fit := condition.fit(k)).meets(threshold):
                break
            advance(1)
    shallow = f"The counts{place} are too shallow for SCnorm: most non-zeros do not grow with depth"
    if fit.meets(threshold):
        if condition.is_shallow:
            warn(f'{shallow}, so only the highest genes are scaled. method="pooled" scales all.')
        else:
            warn_if_depth_is_left(condition.typical_factors(fit), totals, "scnorm", place)
        return fit
    if fit.worst_mode <= threshold:
        raise InputError(f'{shallow}, so no gene would be scaled. Use method="pooled".')
    left = (
        f"With {fit.k} clusters of genes{place}, SCnorm leaves a slope on depth of "
        f"{fit.worst_mode:.2f}, above the threshold of {threshold}"
    )
    if fit.k < n_genes // SMALLEST_GROUP:
        raise ConvergenceError(f'{left}. Raise `threshold`, give `k`, or use method="pooled".')
    warn(f'{left}; {n_genes:,} genes are too few for more. method="pooled" has no such limit.')
    return fit


def between_conditions(
    columns: Columns, codes: np.ndarray, group: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    """Genes x conditions: how much higher the gene's quartile is there than in all cells."""
    rescaling, put = np.ones(group.shape), columns.device.asarray
    if group.shape[1] == 1:
        return rescaling
    owners = put(codes)[columns.cells]
    values = columns.values / put(factors)[columns.cells, put(group)[columns.genes, owners]]
    overall = columns.sums(values) / np.maximum(np.diff(columns.offsets), 1)
    bins = columns.expression_bins(N_SCALING_BINS)
    for code in range(group.shape[1]):
        own = (owners == code).astype(np.float64)
        sums, sizes = columns.sums(own * values), columns.sums(own)
        for each in range(N_SCALING_BINS):
            if (seen := (bins == each) & (sizes > 0)).any():
                rescaling[bins == each, code] = np.median(sums[seen] / sizes[seen] / overall[seen])
    return rescaling


def divided(
    counts: Counts,
    codes: np.ndarray,
    group: np.ndarray,
    factors: np.ndarray,
    rescaling: np.ndarray,
    log: bool,
) -> View:
    groups, divisors = counts.device.asarray(group), counts.device.asarray(rescaling)

    def quotients(entries: Entries, codes: Array, factors: Array, has_counts: Array) -> Array:
        cells = entries.rows
        slots = entries.genes, codes[cells]
        values = entries.values * has_counts[cells] / factors[cells, groups[slots]]
        # The R package rounds when, and only when, it has rescaled.
        return values if groups.shape[1] == 1 else (values / divisors[slots]).round(2)

    per_cell = codes, factors, counts.totals > 0
    return View.sparse(counts, Entrywise, quotients, log, per_cell=per_cell)


def slope_groups(slopes: np.ndarray, k: int) -> list[np.ndarray]:
    """The genes of at most k groups, by their slopes. Small groups join their neighbour."""
    medoids = clara(slopes, k)
    nearest = np.abs(slopes[:, None] - medoids).argmin(axis=1)
    in_order = list(dict.fromkeys(nearest.tolist()))
    groups = [np.flatnonzero(nearest == medoid) for medoid in in_order]
    medoids = medoids[in_order]
    while len(groups[smallest := np.argmin([len(group) for group in groups])]) < SMALLEST_GROUP:
        members, medoid = groups.pop(smallest), medoids[smallest]
        medoids = np.delete(medoids, smallest)
        host = np.abs(medoids - medoid).argmin()
        groups[host] = np.concatenate([groups[host], members])
    return groups


def typical_genes(slopes: np.ndarray, group: np.ndarray) -> tuple[float, np.ndarray]:
    """A group's typical slope, and the quarter of its genes that are nearest to it."""
    own = slopes[group]
    deviations = own - own.mean()
    is_skewed = abs(np.mean(deviations**3)) > MOST_SKEWNESS * np.mean(deviations**2) ** 1.5
    target = density_mode(own, 0) if is_skewed else float(own.mean())
    return target, group[np.argsort(np.abs(own - target), kind="stable")[: -(-len(group) // 4)]]


def clara(slopes: np.ndarray, k: int) -> np.ndarray:
    """The slopes of the best medoids of several samples (Kaufman and Rousseeuw 1990).

    Clusters of even size have two equally good medoids, and rounding decides. Sums therefore run
    along the first axis, which NumPy adds in order.
    """
    draws = _draws(len(slopes))
    best, least = np.empty(0, np.intp), np.inf
    for _ in range(N_ROUNDS):
        drawn = set(best.tolist())
        while len(drawn) < min(40 + 2 * k, len(slopes)):
            drawn.add(next(draws))
        sample = np.array(sorted(drawn))
        distances = np.abs(slopes[sample, None] - slopes[sample])
        medoids = sample[_swapped(distances, _built(distances, k))]
        total = np.abs(slopes[medoids, None] - slopes).min(axis=0).cumsum()[-1]
        if total < least:
            best, least = medoids, total
    return slopes[best]


def _draws(n_genes: int) -> Iterator[int]:
    state = 0
    while True:
        state = (5761 * state + 999) % 65536
        yield n_genes * state // 65536


def _built(distances: np.ndarray, k: int) -> np.ndarray:
    is_medoid = np.zeros(len(distances), bool)
    current = np.full(len(distances), 1.1 * distances.max() + 1)
    for _ in range(k):
        gains = np.where(is_medoid, -1, np.maximum(current[:, None] - distances, 0).sum(axis=0))
        chosen = np.flatnonzero(gains == gains.max())[-1]
        is_medoid[chosen] = True
        current = np.minimum(current, distances[chosen])
    return is_medoid


def _swapped(distances: np.ndarray, is_medoid: np.ndarray) -> np.ndarray:
    seen = set()  # rounding could make a tie look like a gain in both directions
    while is_medoid.sum() > 1 and is_medoid.tobytes() not in seen:
        seen.add(is_medoid.tobytes())
        medoids, others = np.flatnonzero(is_medoid), np.flatnonzero(~is_medoid)
        current = distances[:, medoids].min(axis=1, keepdims=True)
        is_nearest = distances[:, medoids] == current
        is_alone = is_nearest.sum(axis=1, keepdims=True) == 1
        changes = (distances[:, others] - current)[:, :, None]
        terms = np.where(is_nearest[:, None], changes * is_alone[:, None], np.minimum(changes, 0))
        scores = np.ascontiguousarray(terms).sum(axis=0)
        if scores.min() >= 0:
            break
        entering, leaving = divmod(int(scores.argmin()), len(medoids))
        is_medoid[others[entering]], is_medoid[medoids[leaving]] = True, False
    return is_medoid


def polynomial_fits(samples: Samples, at: Array, n_degrees: int, taus: Sequence[float]) -> Array:
    """Exact quantile fits' values: samples x degrees from 1 x taus x `at`. NaN without a fit."""
    xp = samples.device.xp
    node_x, node_y = _nodes(samples, n_degrees, taus)
    fits = xp.empty((*node_x.shape[:3], len(at)))
    for degree in range(1, n_degrees + 1):
        x, y = (nodes[:, degree - 1, :, : degree + 1, None] for nodes in (node_x, node_y))
        # Heights above the first node, so that a constant is reproduced exactly.
        fit = y[:, :, 0]
        for node in range(1, degree + 1):
            term = y[:, :, node] - y[:, :, 0]
            for other in range(degree + 1):
                if other != node:
                    term = term * ((at - x[:, :, other]) / (x[:, :, node] - x[:, :, other]))
            fit = fit + term
        fits[:, degree - 1] = fit
    return fits


def median_slopes(device: Device, x: Array, y: Array, offsets: np.ndarray) -> np.ndarray:
    """The slope of the median regression on the points between each two offsets, where x ascends.

    NaN where x does not vary.
    """
    each = device.xp.arange(len(x) + 1, dtype=np.int64)
    nodes = _nodes(Samples(device, offsets, x, each, y, each), 1, [0.5])
    node_x, node_y = (device.to_host(part)[:, 0, 0] for part in nodes)
    return (node_y[:, 1] - node_y[:, 0]) / (node_x[:, 1] - node_x[:, 0])


def _nodes(samples: Samples, n_degrees: int, taus: Sequence[float]) -> tuple[Array, Array]:
    device = samples.device
    shape = len(samples.offsets) - 1, n_degrees, len(taus), n_degrees + 1
    node_x, node_y = device.xp.full(shape, np.nan), device.xp.full(shape, np.nan)
    shifts = JITTER * np.random.default_rng(0).random(np.diff(samples.offsets).max())
    choose_nodes = device.kernels(_cpu, _cuda).choose_nodes
    choose_nodes(samples, device.asarray(shifts), device.asarray(np.array(taus)), node_x, node_y)
    return node_x, node_y
