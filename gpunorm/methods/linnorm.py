"""Linnorm: a power law for each cell, fitted to stable genes.

Stable genes are those whose spread and skewness are usual for their mean. All statistics are of
shares: a count divided by its cell's total.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, TypeAlias

import numpy as np
from scipy import special

from gpunorm.base.errors import InputError, warn
from gpunorm.base.options import as_number, require_choice
from gpunorm.device import Array, slices_of, sum_over
from gpunorm.matrix import Counts, Entrywise, Rows, View
from gpunorm.matrix.rows import Entries, columns_of, tiles_of
from gpunorm.matrix.scaling import fill_as_stored, stored
from gpunorm.stats.fit import InObs, InUns, InVar, ValueFit, cells_with_counts, require_any_counts
from gpunorm.stats.moments import group_sums
from gpunorm.stats.smoothers import lowess
from gpunorm.stats.tallies import cells_per_gene

FEWEST_CELLS, FEWEST_GENES, FEWEST_CANDIDATES = 3, 500, 10
LEAST_TOTAL_TO_TRANSFORM = 100
#: The share of each cell's fitted deviation that is corrected.
STRENGTH = 0.5
#: In what percentage of the cells a gene must be seen, and how many such genes there must be.
DETECTION = {"normalization": (30, 200), "transformation": (75, 500)}
INSTEAD = 'use method="pooled" or method="library"'
#: The least and the most expressed genes, up to these fractions, cannot be stable ones.
MOST_LOW_FRACTION, HIGH_FRACTION = 0.75, 0.01
#: A stable gene's p-value exceeds the chance of lying more than one standard deviation out.
LEAST_P = 0.3173
FEWEST_STABLE = 100
CELLS_PER_GROUP = 256
#: These bound the search for the best scale.
MOST_WIDENINGS, TRIALS_PER_PASS = 4, 7
#: Takes the array namespace and a dense block of shares, cells x chosen genes.
BlockFunction: TypeAlias = Callable[[Any, Array], Array]
# A dozen arrays of a block's size are alive at once, and a GPU has room for four tiles.
N_BLOCKS_PER_TILE = 6


@dataclass(frozen=True)
class LinnormFit(ValueFit):
    #: exp(intercept) x (scale x count / total)^slope, or the log of 1 plus that.
    normalized: View
    slope: InObs
    intercept: InObs
    stable: InVar
    scale: InUns[float]
    detection_fraction: InUns[float]
    low_fraction: InUns[float]


def linnorm(
    counts: Counts,
    *,
    variant: str | None = None,
    scale: float | None = None,
    low_fraction: float | None = None,
    cell_order: str = "fixed",
    log: bool = True,
) -> LinnormFit:
    """Yip et al. (2017). Fits a power law in each cell, to genes that are stable across cells."""
    if variant is None:
        variant = "transformation" if log else "normalization"
    require_choice(cell_order, ("fixed", "given"), "cell_order")
    require_choice(variant, DETECTION, "variant")
    transforms = variant == "transformation"
    if scale is not None:
        scale = as_number(scale, "scale", zero=False)
    if low_fraction is not None and as_number(low_fraction, "low_fraction") > MOST_LOW_FRACTION:
        raise InputError(f"`low_fraction` must be at most {MOST_LOW_FRACTION}, not {low_fraction}.")
    _check_size(counts, transforms)

    shares = Shares(counts)
    detected, detection_fraction = detected_genes(shares, variant)
    upper = upper_scale(shares) if transforms else 1e6
    if low_fraction is None:
        is_fixed = cell_order == "fixed"
        cells = fixed_order(shares, detected) if is_fixed else np.flatnonzero(counts.totals)
        low_fraction = lowest_fraction(*running_moments(shares, detected, upper, cells))
    moments = shares.log_moments(detected)
    middle = middle_genes(moments, low_fraction)
    if len(middle) < FEWEST_CANDIDATES:
        raise InputError(
            f"Linnorm needs genes whose share varies between cells, but finds only {len(middle)}. "
            f"The cells may be copies of one another. Otherwise {INSTEAD}."
        )
    candidates = score(detected, moments, middle, shares.n_cells)
    stable, means = candidates.genes[candidates.is_stable], candidates.mean[candidates.is_stable]
    if scale is None and transforms:
        typical_total = float(np.median(counts.totals[counts.totals > 0]))
        scale = best_scale(shares, stable, upper) if len(stable) >= FEWEST_STABLE else typical_total
    scale = scale or upper

    slopes, intercepts = _corrections(shares, stable, means, scale)
    per_cell = np.exp(intercepts) * (scale * shares.multipliers) ** slopes, slopes
    normalized = View.sparse(counts, Entrywise, _power_law, log, per_cell=per_cell)
    is_stable = np.isin(np.arange(counts.n_genes), stable)
    settings = scale, detection_fraction, float(low_fraction)
    return LinnormFit(normalized, slopes, intercepts, is_stable, *settings)


def _power_law(entries: Entries, factors: Array, powers: Array) -> Array:
    return factors[entries.rows] * entries.values ** powers[entries.rows]


def _check_size(counts: Counts, transforms: bool) -> None:
    require_any_counts(counts)
    totals, n_genes = counts.totals[counts.totals > 0], counts.genes.sum()
    if len(totals) < FEWEST_CELLS or n_genes < FEWEST_GENES:
        raise InputError(
            f"Linnorm needs at least {FEWEST_CELLS} cells with counts and {FEWEST_GENES} genes, "
            f"but there are {len(totals):,} and {n_genes:,}. Instead {INSTEAD}."
        )
    if transforms and (n_shallow := np.count_nonzero(totals < LEAST_TOTAL_TO_TRANSFORM)):
        raise InputError(
            f"Linnorm's transformation needs {LEAST_TOTAL_TO_TRANSFORM} counts in each cell, but "
            f'{n_shallow:,} cells have fewer. Drop them, give variant="normalization", or '
            f"{INSTEAD}."
        )
    cells_with_counts(counts, get_factors=False)


@dataclass(frozen=True)
class Moments:
    """The moments of each gene's non-zero entries."""

    count: np.ndarray
    mean: np.ndarray
    #: These are the sums of the squared and of the cubed deviations.
    squares: np.ndarray
    cubes: np.ndarray

    def deviation(self, count: Any) -> np.ndarray:
        return np.sqrt(self.squares / (count - 1))

    def skewness(self, count: Any) -> np.ndarray:
        return np.sqrt(count) * self.cubes / np.maximum(self.squares, 1e-200) ** 1.5


class Shares:
    """Makes passes over the shares that some genes have of each cell's total."""

    def __init__(self, counts: Counts) -> None:
        self.counts, totals = counts, counts.totals
        self.n_cells = int(np.count_nonzero(totals))
        #: These turn each cell's counts into shares. They are 0 for empty cells.
        self.multipliers = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
        #: Each gene's number of non-zeros, and its sum of shares. 0 for genes that do not count.
        self.detections = cells_per_gene(counts)
        self.sums = group_sums(stored(counts), weights=self.multipliers)[0] * counts.genes

    def log_moments(self, genes: np.ndarray) -> Moments:
        """The moments of log(share)."""
        return self._moments(genes, [lambda xp, shares: xp.log(shares)])[0]

    def log1p_moments(self, genes: np.ndarray, scales: Any) -> list[Moments]:
        """The moments of log(1 + scale x share), for several scales in one pass."""
        return self._moments(genes, [partial(_log1p, float(scale)) for scale in scales])

    def by_cell(self, genes: np.ndarray, function: BlockFunction) -> np.ndarray:
        def of_rows(rows: Rows, multipliers: Array) -> Array:
            work, tiles = on_blocks(rows, multipliers, genes, function)
            return rows.device.xp.concatenate(rows.device.map(work, tiles))

        return self.counts.stack(of_rows, self.multipliers)

    def _moments(self, genes: np.ndarray, transforms: list[BlockFunction]) -> list[Moments]:
        count, device = self.detections[genes], self.counts.device
        # Powers are summed about the transform of the mean share, which keeps their digits.
        typical = self.sums[genes] / count
        on_device = device.asarray(typical)

        def power_sums(xp: Any, block: Array) -> Array:
            filled, sums = xp.where(block > 0, block, on_device), []
            for transform in transforms:
                offsets = transform(xp, filled) - transform(xp, on_device)
                squares = offsets * offsets
                sums += [power.sum(axis=0) for power in (offsets, squares, squares * offsets)]
            return xp.stack(sums)

        def of_rows(rows: Rows, multipliers: Array) -> Array:
            return sum_over(rows.device, *on_blocks(rows, multipliers, genes, power_sums))

        sums = device.to_host(self.counts.sum(of_rows, self.multipliers))
        moments, sums = [], sums.reshape(len(transforms), 3, -1)
        for transform, (first, second, third) in zip(transforms, sums, strict=True):
            shift = first / count
            squares = np.maximum(second - shift * first, 0)
            cubes = third - 3 * shift * second + 2 * shift**2 * first
            moments.append(Moments(count, transform(np, typical) + shift, squares, cubes))
        return moments


def _log1p(scale: float, xp: Any, shares: Array) -> Array:
    return xp.log1p(scale * shares)


def on_blocks(
    rows: Rows, multipliers: Array, genes: np.ndarray, function: BlockFunction
) -> tuple[Callable[[slice], Array], list[slice]]:
    """A function that applies `function` to the shares of a slice of rows; and those slices."""
    xp, columns = rows.device.xp, rows.device.asarray(columns_of(genes, rows.n_genes))

    def of_tile(tile: slice) -> Array:
        fill_as_stored(rows[tile], columns, block := xp.empty((tile.stop - tile.start, len(genes))))
        return function(xp, block * multipliers[tile, None])

    return of_tile, tiles_of(rows, len(genes), N_BLOCKS_PER_TILE)


def detected_genes(shares: Shares, variant: str) -> tuple[np.ndarray, float]:
    """The genes that are seen in more than some fraction of the cells, and that fraction."""
    wanted, fewest = DETECTION[variant]
    detections = shares.detections
    for percent in wanted, *range(wanted - 2, -1, -1):
        often = (100 * detections > percent * shares.n_cells) & (detections >= FEWEST_CELLS)
        if often.sum() >= fewest:
            return np.flatnonzero(often), percent / 100
    raise InputError(
        f"Linnorm's {variant} needs {fewest} genes that are seen in at least {FEWEST_CELLS} cells, "
        f"but there are {often.sum()}. Instead {INSTEAD}."
    )


def _corrections(
    shares: Shares, stable: np.ndarray, means: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's line of the stable genes' means on its own logs, at part strength."""
    targets = shares.counts.device.asarray(means + np.log(scale))

    def sums(xp: Any, block: Array) -> Array:
        seen = block > 0
        count = xp.maximum(seen.sum(axis=1), 1)
        logs = xp.log(xp.where(seen, scale * block, 1))
        own, target = logs.sum(axis=1) / count, (seen * targets).sum(axis=1) / count
        offsets = seen * (logs - own[:, None])
        products = (offsets * targets).sum(axis=1), (offsets * offsets).sum(axis=1)
        return xp.stack([own, target, *products], axis=1)

    own, target, covariation, variation = shares.by_cell(stable, sums).T
    has_line = variation > 1e-12
    fitted = np.divide(covariation, variation, out=np.ones(len(own)), where=has_line)
    slopes = 1 + STRENGTH * (fitted - 1)
    # A slope that is not positive would turn the order of a cell's genes upside down.
    has_line &= slopes > 0
    slopes[~has_line] = 1
    if n_unfitted := np.count_nonzero(~has_line & (shares.multipliers > 0)):
        warn(
            f"{n_unfitted:,} of {shares.n_cells:,} cells have too few counts in Linnorm's stable "
            "genes for a slope. They are only scaled."
        )
    return slopes, STRENGTH * (target - slopes * own)


@dataclass(frozen=True)
class Candidates:
    """The genes that may be stable, by ascending mean, with their scores."""

    genes: np.ndarray
    #: The mean of the logs of each gene's non-zero shares.
    mean: np.ndarray
    deviation_score: np.ndarray
    skewness_score: np.ndarray
    p: np.ndarray

    @property
    def is_stable(self) -> np.ndarray:
        stable = self.p > LEAST_P
        stable[np.argsort(-self.p, kind="stable")[:FEWEST_STABLE]] = True
        return stable


def fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The slope and the values of the least-squares line."""
    offsets = x - x.mean()
    slope = offsets @ y / (offsets @ offsets) if np.ptp(x) > 0 else 0.0
    return slope, y.mean() + slope * offsets


def lowest_fraction(mean: np.ndarray, deviation: np.ndarray) -> float:
    """The share of the genes, from the least expressed, after which spread falls with the mean."""
    order = np.argsort(mean, kind="stable")
    mean, deviation = mean[order], deviation[order]
    n_falling = 0
    for percent in range(1, round(100 * MOST_LOW_FRACTION) + 2):
        first = len(mean) * percent // 100
        window = slice(first, first + (len(mean) - first) // 3 + 1)
        n_falling = n_falling + 1 if fit_line(mean[window], deviation[window])[0] < 0 else 0
        if n_falling == 3:
            return (percent - 2) / 100
    return MOST_LOW_FRACTION


def middle_genes(moments: Moments, low_fraction: float) -> np.ndarray:
    """The places of the genes that vary, by ascending mean, less the lowest and the highest."""
    order, n_genes = np.argsort(moments.mean, kind="stable"), len(moments.mean)
    order = order[int(n_genes * low_fraction) : n_genes - int(n_genes * HIGH_FRACTION)]
    return order[moments.squares[order] > 1e-20 * moments.count[order]]


def score(genes: np.ndarray, moments: Moments, middle: np.ndarray, n_cells: int) -> Candidates:
    mean, deviation = moments.mean[middle], moments.deviation(n_cells)[middle]
    trend = lowess(mean, deviation, np.clip(deviation**-2, 1e-5, 1e5))
    middle, mean, deviation, trend = (each[trend > 0] for each in (middle, mean, deviation, trend))
    skewness = moments.skewness(n_cells)[middle]

    excess = np.log(deviation / trend)
    scatter = fit_line(mean, np.abs(excess - fit_line(mean, excess)[1]))[1]
    scores = excess * scatter[0] / scatter, skewness - lowess(mean, skewness)
    with np.errstate(divide="ignore"):
        evidence = -np.log(_p_values(scores[0])) - np.log(_p_values(scores[1]))
    # The empirical Brown method (Poole et al. 2016).
    variance = 8 + 2 * max(np.cov(_surprise(deviation), _surprise(skewness))[0, 1], 0)
    p = special.chdtrc(32 / variance, 16 * evidence / variance)
    return Candidates(genes[middle], mean, *scores, p)


def _p_values(scores: np.ndarray) -> np.ndarray:
    """Two-sided p-values, under the distribution of the scores that lie within Tukey's fences."""
    ordered, half = np.sort(scores), (len(scores) + 1) // 2
    lower, upper = np.median(ordered[:half]), np.median(ordered[-half:])
    fence = 1.5 * (upper - lower)
    inliers = scores[(lower - fence <= scores) & (scores <= upper + fence)]
    spread = max(inliers.std(ddof=2), 1e-100)
    return 2 * special.stdtr(len(inliers) - 2, -np.abs(scores - inliers.mean()) / spread)


def _surprise(values: np.ndarray) -> np.ndarray:
    return -2 * np.log(np.searchsorted(np.sort(values), values, "right") / len(values))


@dataclass(frozen=True)
class PartialMoments:
    """What a stretch of cells does to each gene's running mean and sum of squares.

    It turns a mean m into kept m + mean, and adds squares - 2 cross m + weight m^2. So stretches
    are worked out apart, and then chained.
    """

    kept: Array
    mean: Array
    squares: Array
    cross: Array
    weight: Array

    def __add__(self, later: "PartialMoments") -> "PartialMoments":
        """The effect of this stretch, followed by the later one."""
        cross = later.cross - later.weight * self.mean
        return PartialMoments(
            later.kept * self.kept,
            later.kept * self.mean + later.mean,
            self.squares + later.squares - (later.cross + cross) * self.mean,
            self.cross + cross * self.kept,
            self.weight + later.weight * self.kept**2,
        )


def fixed_order(shares: Shares, genes: np.ndarray) -> np.ndarray:
    """A shuffle of the cells with counts that depends only on what they hold."""
    rng, totals = np.random.default_rng(0), shares.counts.totals
    weights = shares.counts.device.asarray(rng.random(len(genes)))
    tie_breakers = shares.by_cell(genes, lambda xp, block: (block * weights).sum(axis=1))
    return rng.permutation(np.lexsort((tie_breakers, totals))[len(totals) - shares.n_cells :])


def running_moments(
    shares: Shares, genes: np.ndarray, scale: float, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The running mean and standard deviation of log(1 + scale x share), for the low fraction.

    A non-zero y in cell number j moves the mean by (y - mean) / j, and a zero leaves it, so the
    result depends on the order of `cells`.
    """

    def of_rows(rows: Rows, _: slice, multipliers: Array, numbers: Array) -> PartialMoments:
        xp = rows.device.xp
        logs_of, tiles = on_blocks(rows, multipliers, genes, lambda xp, block: xp.log1p(block))

        def of_tile(tile: slice) -> PartialMoments:
            logs, number = logs_of(tile), numbers[tile, None]
            # The first cell is handed a mean of 0, so it may as well keep all of it.
            keeps = 1 - (logs > 0) * ((number > 1) / number)
            kept = xp.cumprod(keeps, axis=0)
            mean = kept * xp.cumsum(logs / number / kept, axis=0)
            handed, offsets = kept / keeps, logs - (mean - logs / number) / keeps
            weights = (logs > 0) * (1 - 1 / number)
            terms = offsets * offsets, offsets * handed, handed * handed
            sums = ((weights * term).sum(axis=0) for term in terms)
            return PartialMoments(kept[-1].copy(), mean[-1].copy(), *sums)

        whole = sum_over(rows.device, of_tile, tiles)
        return PartialMoments(*map(rows.device.to_host, vars(whole).values()))

    offsets = np.array([0, *(part.stop for part in slices_of(len(cells), CELLS_PER_GROUP))])
    per_cell = scale * shares.multipliers[cells], np.arange(1.0, len(cells) + 1)
    whole = reduce(add, shares.counts.map_groups(of_rows, cells, offsets, *per_cell))
    return whole.mean, np.sqrt(np.maximum(whole.squares, 0) / (shares.detections[genes] - 1))


def upper_scale(shares: Shares) -> float:
    """The scale at which the non-zeros of the least expressed 5% of the genes average 1."""
    seen = np.flatnonzero(shares.detections)
    sums, detections = shares.sums[seen], shares.detections[seen]
    n_lowest = int(0.05 * shares.counts.genes.sum()) + 1
    lowest = np.argsort(sums / detections, kind="stable")[:n_lowest]
    return float(detections[lowest].sum() / sums[lowest].sum())


def objective(moments: Moments) -> float:
    """How uneven the genes' spread is over their means, and how skewed they are."""
    slope = fit_line(moments.mean, moments.deviation(moments.count))[0]
    first, last = fit_line(moments.mean, moments.skewness(moments.count))[1][[0, -1]]
    height = abs(first + last) / 2
    if first * last < 0:
        height = (first**2 + last**2) / (2 * abs(first) + 2 * abs(last))
    return float((1 + np.log1p(abs(slope))) ** 2 + (1 + np.log1p(height)) ** 2)


def best_scale(shares: Shares, stable: np.ndarray, upper: float) -> float:
    """Lambda: the whole scale that minimizes the objective, or `upper` if that lies at an end."""
    known: dict[int, float] = {}

    def least_of(trials: np.ndarray) -> int:
        new = sorted(set(np.rint(trials).astype(int).tolist()) - known.keys())
        known.update(zip(new, map(objective, shares.log1p_moments(stable, new)), strict=True))
        return min(known, key=known.__getitem__)

    low, high = 1, max(round(upper), 2)
    for _ in range(MOST_WIDENINGS + 1):
        best = least_of(np.geomspace(low, high, TRIALS_PER_PASS + 2))
        while True:
            below = max((trial for trial in known if trial < best), default=best - 1)
            above = min((trial for trial in known if trial > best), default=best + 1)
            if above - below == 2:
                break
            ends = max(below, 1), min(above, high)
            inside = np.geomspace(*ends, TRIALS_PER_PASS + 1)
            beside = np.clip([best - 1, best + 1], *ends)
            best = least_of(np.concatenate([inside, beside]))
        if best < high:
            return float(best) if best > 1 else upper
        low, high = high, 10 * high
    return upper
