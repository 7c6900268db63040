"""Size factors with pooling's correction for composition, and about the precision of totals.

A factor is a weighted total, times a correction for the cell's cluster, as far as the genes agree
that its totals are off, and times one for the cell itself, from what pooling adds to the total.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.options import takes
from gpunorm.device import Array, CpuDevice, DeviceLike, on_gpu_of_data
from gpunorm.device.jit import inner_kernel, kernel, reordering_kernel
from gpunorm.factors.clustering.kmeans import MIN_SIZE
from gpunorm.factors.pooling.design import Options, combined, renumbered, resolve_design
from gpunorm.factors.pooling.pooled import (
    Estimator,
    PooledFactors,
    WithinGroups,
    as_result,
    gene_dispersions,
    pool_within_groups,
)
from gpunorm.factors.pooling.pools import Profiles
from gpunorm.factors.pooling.rescaling import are_thin, levels_against, most_alike
from gpunorm.factors.pooling.solver import credibility
from gpunorm.matrix import Matrix, Rows, as_counts
from gpunorm.matrix.row_ops import moved

# The weights allow for differences between cells that a gene's own counts are too few to show.
LEAST_DISPERSION = 0.3
# Where pooling is not kept positive, its estimates are raised to this share of the typical one.
LEAST_RATIO = 0.05

# The few genes that reach `min_mean` in shallow cells are mostly the raised ones. So at least this
# many are used, and all that reach this share of the average gene.
LEAST_GENES, LEAST_SHARE_OF_AVERAGE = 1000, 0.3
# On a smaller panel, markers can outnumber the unchanged genes. Corrections grow over this range.
PANEL_SIZES = (100, 200)
# Pooling's level brings its noise along: this share of it brings a ninth of the variance.
POOLED_SHARE = 1 / 3
# A few abundant genes hardly move a weighted total. Genes that ask for more than this are thus the
# stray counts of clusters that have none in common, such as those of two species.
LARGEST_CORRECTION = np.log(8)


@on_gpu_of_data
@takes(Options)
def refined_size_factors(
    X: Matrix, *, device: DeviceLike = "auto", **options: Any
) -> PooledFactors:
    """Size factors with less noise than pooling's, and less bias where most genes change.

    This project's own method. It starts from a total in which abundant and variable genes count
    less, and corrects that by the genes that do not change between clusters.

    Every cell with counts gets a positive factor, also with `positive=False`.

    Parameters
    ----------
    X, clusters, batch, pool_sizes, min_mean, max_cluster_size, reference_cluster
        As for `gpunorm.pooled_size_factors`.
    scaling, genes, positive, standard_errors, rng, device
        Likewise.

    Examples
    --------
    >>> factors = gn.refined_size_factors(counts).size_factors
    """
    counts, given = as_counts(X, device), Options(**options)
    design = resolve_design(counts, given, expects_dispersions=True)
    return as_result(pool_within_groups(design), given, REFINED)


def _corrected_totals(within: WithinGroups) -> Array:
    device, within = within.groups.device, within.on_host()
    groups, dispersions = within.groups, gene_dispersions(within)
    weights = _gene_weights(within, dispersions)
    totals = within.design.counts.weighted_totals(weights)[groups.cells]
    between = groups.for_cells(_group_corrections(within, weights, dispersions))
    return device.asarray(totals * np.exp(between + _cell_corrections(within, weights, totals)))


REFINED = Estimator("refined", ("weighted_total", "refined"), _corrected_totals)


def _gene_weights(within: WithinGroups, dispersions: np.ndarray) -> np.ndarray:
    """Each gene's mean over its variance at average depth, which gives the least noisy total."""
    profiles, sizes = within.profiles, within.groups.sizes
    depths = profiles.totals
    to_average = np.average(depths, weights=sizes) / depths
    means = profiles.gene_sums(sizes * to_average)
    squares = profiles.gene_sums_of_squares(sizes * to_average**2)
    variances = means + np.maximum(dispersions, LEAST_DISPERSION) * squares
    weights = means / np.where(means > 0, variances, 1)
    # In amplified reads, the largest weights go to genes whose few values happen to be small.
    return np.minimum(weights, np.median(weights[means > 0]))


def _cell_corrections(within: WithinGroups, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The log multipliers that pooling adds to the weighted `totals`. Each group's average 0."""
    groups = within.groups
    estimated = within.estimated & ~groups.for_cells(within.ill_posed)
    share_estimated = groups.means(estimated.astype(float))

    def mean(values: np.ndarray) -> np.ndarray:
        return groups.for_cells(_quotient(groups.means(values * estimated), share_estimated))

    def centred(values: np.ndarray) -> np.ndarray:
        return (values - mean(values)) * estimated

    gaps = centred(np.log(np.maximum(within.ratios, LEAST_RATIO) * within.scales / totals))

    # In a group of mixed cells, the gaps follow the share of the genes with low weights.
    makeup = centred(np.log(within.totals / totals))
    trend = makeup * _quotient(mean(makeup * gaps), mean(makeup**2))
    trend *= _quotient(mean(trend**2), mean(gaps**2))

    # What is left is mostly pooling's noise, so the two are averaged by their precisions.
    # Pooling has the total's noise and that of the gaps.
    gaps -= trend
    variances, means = (within.profiles.weighted_totals(each) for each in (weights**2, weights))
    noise = groups.for_cells(variances / means**2)
    corrections = trend + gaps * noise / (2 * noise + mean(gaps**2))
    return corrections * groups.for_cells(credibility(within.noise))


def _quotient(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """0 where the denominator is no more than rounding."""
    return numerators / np.where(denominators > 1e-20, denominators, np.inf)


def _group_corrections(
    within: WithinGroups, weights: np.ndarray, dispersions: np.ndarray
) -> np.ndarray:
    """The log of each group's multiplier. Clusters with too few counts take their neighbour's."""
    if (units := _find_units(within)) is None:
        return np.zeros(len(within.groups))
    fullest = np.argmax(units.each(lambda profiles: profiles.lengths))
    reference = int(fullest if within.reference is None else units.of_groups[within.reference])
    design, sizes, shares = within.design, units.sizes, units.sizes / units.sizes.sum()
    levels, errors = np.zeros((2, len(sizes), 2))
    target, depths = units.profile(reference), units.each(lambda profiles: profiles.totals)
    dense_target = target.device.to_host(target.dense())[0]

    def compare(numbers: np.ndarray, rows: Rows, index: int) -> None:
        unit, entries = numbers[index], slice(rows.starts[index], rows.ends[index])
        pair, own = _paired(rows.genes[entries], rows.values[entries], dense_target, dispersions)
        abundant = _abundant(pair, depths[[unit, reference]], design.min_mean)
        levels[unit], errors[unit] = common_ratios(pair, sizes[[unit, reference]], own, abundant)

    for numbers, profiles in units.parts:
        on_host = partial(compare, numbers, moved(profiles.rows, CpuDevice()))
        CpuDevice().map(on_host, np.flatnonzero(numbers != reference).tolist())
    errors[reference] = np.median(np.delete(errors, reference, axis=0), axis=0)

    weighted = np.log(units.each(lambda profiles: profiles.weighted_totals(weights)))
    plain = np.log(units.each(lambda profiles: levels_against(design, profiles, target)))
    estimates = np.column_stack([levels, plain]) - weighted[:, None]
    estimates -= estimates[reference]
    estimates[np.abs(estimates[:, 0]) > LARGEST_CORRECTION] = 0
    pooled_share = POOLED_SHARE * float(credibility(within.overall_noise))
    logs = _restrained(estimates - shares @ estimates, errors.min(axis=1), shares, pooled_share)
    return logs[units.of_groups] * np.interp(within.n_genes, PANEL_SIZES, (0, 1))


def _restrained(
    estimates: np.ndarray, errors: np.ndarray, shares: np.ndarray, pooled_share: float
) -> np.ndarray:
    """Blends the three columns of corrections: by abundant genes, by all genes and by pooling."""
    # The abundant genes can be the raised ones, and the rare ones the silenced. So a correction
    # goes no further than both the abundant genes and all genes ask.
    agreed = np.median(np.column_stack([estimates[:, :2], np.zeros(len(estimates))]), axis=1)
    agreed -= shares @ agreed
    signal = np.maximum(agreed**2, shares @ agreed**2)
    trust = signal / (signal + errors**2)
    # Where the genes leave the level open, it goes partway from the weighted total to pooling's.
    fallback = pooled_share * np.clip(estimates[:, 2], -errors, errors)
    return trust * agreed + (1 - trust) * fallback


@dataclass(frozen=True)
class Units:
    """The sets of cells that share a correction: clusters, or large batches' parts of them."""

    #: Each group's unit, and each unit's number of cells.
    of_groups: np.ndarray
    sizes: np.ndarray
    #: The units' profiles, in one or two lots, each with the numbers of its units.
    parts: list[tuple[np.ndarray, Profiles]]

    def each(self, function: Callable[[Profiles], np.ndarray]) -> np.ndarray:
        """A value for each unit, from a function that gives one for each profile."""
        values = np.empty(len(self.sizes))
        for numbers, profiles in self.parts:
            values[numbers] = function(profiles)
        return values

    def profile(self, unit: int) -> Profiles:
        numbers, profiles = next(part for part in self.parts if unit in part[0])
        return profiles[np.flatnonzero(numbers == unit)]


def _find_units(within: WithinGroups) -> Units | None:
    """Units with too few counts join the one most like them. None unless two or more remain."""
    parts, group_sizes = within.groups.parts, within.groups.sizes
    is_large = np.bincount(parts, group_sizes)[parts] >= MIN_SIZE
    units = combined(within.parts.clusters[parts], np.where(is_large, parts + 1, 0))
    sizes = np.bincount(units, group_sizes)
    found = Units(units, sizes, _profiles(within.profiles, group_sizes, units))
    thin = np.zeros(len(sizes), bool)
    for numbers, profiles in found.parts:
        thin[numbers] = are_thin(within.design, profiles, sizes[numbers])
    if np.count_nonzero(~thin) < 2:
        return None
    if not thin.any():
        return found
    profiles, stand_ins = within.profiles.averaged(group_sizes, units), np.cumsum(~thin) - 1
    small, sound = (profiles[np.flatnonzero(mask)] for mask in (thin, ~thin))
    stand_ins[thin] = most_alike(small, sound)
    return Units(stand_ins[units], sizes[~thin], [(np.arange(len(sound)), sound)])


def _profiles(
    profiles: Profiles, sizes: np.ndarray, units: np.ndarray
) -> list[tuple[np.ndarray, Profiles]]:
    """The units' profiles. With many batches, most units are one group, and need no copy."""
    is_alone = np.bincount(units)[units] == 1
    alone, others = np.flatnonzero(is_alone), np.flatnonzero(~is_alone)
    parts = [(units[alone], profiles[alone])] if alone.size else []
    if others.size:
        numbers, owners = renumbered(units[others])
        parts.append((numbers, profiles[others].averaged(sizes[others], owners)))
    return parts


@kernel
def _paired(
    genes: np.ndarray, values: np.ndarray, target: np.ndarray, dispersions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A sparse and a dense profile as 2 x the genes of either, and those genes' dispersions."""
    profile, n_genes = np.zeros(len(target)), 0
    for entry in range(len(genes)):
        profile[np.uint32(genes[entry])] = values[entry]
    for place in range(len(target)):
        n_genes += profile[place] + target[place] > 0
    pair, own, gene = np.empty((2, n_genes)), np.empty(n_genes), np.uint64(0)
    filled = np.uint64(0)
    while filled < np.uint64(n_genes):  # unwanted genes are overwritten, since a branch is slower
        first, second, dispersion = profile[gene], target[gene], dispersions[gene]
        pair[0, filled], pair[1, filled], own[filled] = first, second, dispersion
        filled += np.uint64(profile[gene] + target[gene] > 0)
        gene += np.uint64(1)
    return pair, own


def _abundant(pair: np.ndarray, depths: np.ndarray, min_mean: float) -> np.ndarray:
    """Marks the genes by which pooling compares two profiles, and more where those are few."""
    shares = depths.mean() / 2 / depths
    average = pair[0] * shares[0] + pair[1] * shares[1]
    abundant = average >= min(min_mean, LEAST_SHARE_OF_AVERAGE * average.mean())
    if np.count_nonzero(abundant) >= LEAST_GENES:
        return abundant
    lowest_rank = max(len(average) - LEAST_GENES, 0)
    return abundant | (average >= np.partition(average, lowest_rank)[lowest_rank])


# Bins of the log ratio around a first guess: fine in the middle, and out to 150-fold.
EDGES = np.sinh(np.linspace(-4, 4, 49)) * 5 / np.sinh(4)
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
N_BINS, BINS_AT_ONCE = len(CENTRES), 8
# A gene that is further out is off in one profile, and says nothing of the scale.
IS_ON_IN_BOTH = np.abs(CENTRES) < np.log(20)
# No log ratio is taken to be more precise than the finest bins can show.
LEAST_ERROR = 0.02
N_OCTAVES = 24
# Genes are fitted in classes by their counts in both profiles. Together, the sharp peaks of raised
# genes would swallow the genes with few counts, which fit many ratios.
CLASS_BORDERS = (8, 16)
# Each class's steps of expectation-maximization, which is stopped before it makes peaks of the
# noise, and is slower where there are few counts.
N_STEPS = (120, 120, 40)
# The peak is the narrowest interval that holds the median and this share of the genes.
PEAK_SHARE = 1 / 3
PEAK_STARTS = np.linspace(0.5 - PEAK_SHARE, 0.5, 50)
# The last median is taken this many of the peak's widths around it: all of a normal distribution.
PEAK_MARGIN = 3


def common_ratios(
    profiles: np.ndarray, sizes: np.ndarray, dispersions: np.ndarray, abundant: np.ndarray
) -> np.ndarray:
    """The log ratio of two profiles that their unchanged genes share, above its standard error.

    The first column is by the `abundant` genes, the second by all. `profiles` is 2 x genes, the
    averages of `sizes` cells, and every gene is in at least one.

    Counting noise spreads the unchanged genes' ratios out, so changed genes on one side pull a
    plain median along. So the distribution of the true ratios is fitted first. In that, the
    unchanged genes are a narrow peak, which holds the median in place.
    """
    first, second = profiles.compress(abundant, axis=1) * sizes[:, None] + 0.5
    ratios = np.sort(first / second)
    guess = np.log(ratios[(len(ratios) - 1) // 2] * ratios[len(ratios) // 2]) / 2
    sums, n_genes = _merged(profiles, sizes.astype(np.float64), dispersions, abundant, guess)

    # Given a gene's total in both, its count in the first is binomial.
    log_chances = -np.logaddexp(0, np.outer([-1, 1], guess + CENTRES))
    likelihoods = sums @ log_chances
    likelihoods = np.exp(likelihoods - likelihoods.max(axis=1, keepdims=True))
    classes = np.searchsorted(CLASS_BORDERS, sums.sum(axis=1))
    found = np.array([_median_and_error(likelihoods, each, classes) for each in n_genes]).T
    found[0] += guess - np.log(sizes[0] / sizes[1])
    return found


@reordering_kernel
def _merged(
    profiles: np.ndarray,
    sizes: np.ndarray,
    dispersions: np.ndarray,
    abundant: np.ndarray,
    guess: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Merges genes whose totals are within a factor of 2, and whose ratios differ by less than
    their noise. Returns each kind's mean counts, and its numbers of abundant and of all genes."""
    firsts, seconds = np.empty(len(abundant)), np.empty(len(abundant))
    keys, top = np.empty(len(abundant), np.int64), 0
    per_count, per_cell = 1 / (2 + 2 * np.cosh(guess)), 1 / sizes[0] + 1 / sizes[1]
    for gene in range(len(keys)):
        first, second = profiles[0, gene] * sizes[0], profiles[1, gene] * sizes[1]
        # Overdispersed counts tell as much as fewer Poisson counts would.
        excess = (first + second) * per_count * (dispersions[gene] * per_cell + LEAST_ERROR**2)
        firsts[gene], seconds[gene] = first / (1 + excess), second / (1 + excess)
    for gene in range(len(keys)):
        total = firsts[gene] + seconds[gene]
        exponent = int(np.float64(total).view(np.int64) >> 52) - 1022  # as from frexp
        octave = min(max(exponent, 0), N_OCTAVES - 1)
        # The noise of this contrast, which lies in 0 to 2, is about 1 / (2 sqrt(total)).
        contrast = 1 + (np.sqrt(firsts[gene]) - np.sqrt(seconds[gene])) / np.sqrt(total)
        keys[gene] = int(contrast * np.sqrt(6.0 * (1 << octave)) + 0.3) * N_OCTAVES + octave
        top = max(top, keys[gene])
    kind_of_key, n_kinds = np.full(top + 1, -1, np.int32), 0
    tallies = np.empty((len(keys), 4))
    for gene in range(len(keys)):
        key = np.uint64(keys[gene])
        if kind_of_key[key] < 0:
            kind_of_key[key], tallies[n_kinds], n_kinds = n_kinds, 0, n_kinds + 1
        kind = np.uint64(kind_of_key[key])
        tallies[kind, 0] += firsts[gene]
        tallies[kind, 1] += seconds[gene]
        tallies[kind, 2] += abundant[gene]
        tallies[kind, 3] += 1
    sums, n_genes = np.empty((n_kinds, 2)), np.empty((2, n_kinds))
    for row in range(n_kinds):
        for side in range(2):
            sums[row, side] = tallies[row, side] / tallies[row, 3]
            n_genes[side, row] = tallies[row, 2 + side]
    return sums, n_genes


def _median_and_error(
    likelihoods: np.ndarray, n_genes: np.ndarray, classes: np.ndarray
) -> tuple[float, float]:
    shares, total = np.zeros(N_BINS), n_genes.sum()
    classes = np.where(n_genes > 0, classes, -1)
    for number, n_steps in enumerate(N_STEPS):
        if (kinds := (classes == number).nonzero()[0]).size:
            own = n_genes[kinds]
            shares += own.sum() / total * _fitted_shares(likelihoods[kinds], own, n_steps)
    return _around_peak(shares, total)


@reordering_kernel
def _fitted_shares(likelihoods: np.ndarray, n_genes: np.ndarray, n_steps: int) -> np.ndarray:
    """The share of the genes in each bin, from each kind's likelihood in each."""
    n_kinds = len(n_genes)
    shares, gains, weights = np.ones(N_BINS), np.empty(N_BINS), np.empty(n_kinds)
    by_bin = np.empty((N_BINS, n_kinds))
    for kind in range(n_kinds):
        for place in range(N_BINS):
            by_bin[place, kind] = likelihoods[kind, place]
    for _ in range(n_steps):
        weights[:], gains[:] = 0, 0
        for first in range(0, N_BINS, BINS_AT_ONCE):
            for kind in range(n_kinds):
                chance = weights[kind]
                for step in range(BINS_AT_ONCE):
                    row = np.uint64(first + step)
                    chance += by_bin[row, kind] * shares[row]
                weights[kind] = chance
        for kind in range(n_kinds):
            weights[kind] = n_genes[kind] / weights[kind]
        for kind in range(n_kinds):
            for place in range(N_BINS):
                gains[place] += likelihoods[kind, place] * weights[kind]
        total = 0.0
        for place in range(N_BINS):  # half as far again as a plain step
            shares[place] *= gains[place] * np.sqrt(gains[place])
            total += shares[place]
        for place in range(N_BINS):
            shares[place] /= total
    return shares


@kernel
def _around_peak(shares: np.ndarray, n_genes: float) -> tuple[float, float]:
    below = np.zeros(N_BINS + 1)
    for place in range(N_BINS):  # the small constant keeps the quantiles unique
        below[place + 1] = below[place] + (shares[place] * IS_ON_IN_BOTH[place] + 1e-9)
    for place in range(N_BINS + 1):
        below[place] /= below[N_BINS]

    low, width = 0.0, np.inf
    for start in PEAK_STARTS:
        first = _interpolated(start, below, EDGES)
        span = _interpolated(start + PEAK_SHARE, below, EDGES) - first
        # Rounding must not choose among those within one bin.
        if np.rint(span * 1e9) < np.rint(width * 1e9):
            low, width = first, span
    middle = _interpolated(low - width * PEAK_MARGIN, EDGES, below) / 2
    middle += _interpolated(low + width * (1 + PEAK_MARGIN), EDGES, below) / 2
    spread = _interpolated(0.75, below, EDGES) - _interpolated(0.25, below, EDGES)
    # The unchanged genes may lie anywhere in the peak; and a median of few genes is unsure.
    return _interpolated(middle, below, EDGES), np.hypot(width / 2, spread / np.sqrt(n_genes))


@inner_kernel
def _interpolated(at: float, xs: np.ndarray, ys: np.ndarray) -> float:
    """Does what `np.interp` does, which takes Numba seconds to compile."""
    at, right = min(max(at, xs[0]), xs[N_BINS]), 1
    for place in range(1, N_BINS):
        right += xs[place] <= at
    slope = (ys[right] - ys[right - 1]) / (xs[right] - xs[right - 1])
    return ys[right - 1] + slope * (at - xs[right - 1])
