"""Linnorm's normalization and transformation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, warn
from gpunorm.base.options import as_number, require_choice
from gpunorm.device import Array
from gpunorm.matrix import Counts, View
from gpunorm.matrix.entries import Entries
from gpunorm.matrix.transform import Entrywise
from gpunorm.models.linnorm.running import fixed_order, running_moments
from gpunorm.models.linnorm.scale import best_scale, upper_scale
from gpunorm.models.linnorm.shares import Shares
from gpunorm.models.linnorm.stability import (
    FEWEST_STABLE,
    MOST_LOW_FRACTION,
    lowest_fraction,
    middle_genes,
    score,
)
from gpunorm.stats.fit import InObs, InUns, InVar, ValueFit
from gpunorm.stats.sizes import cells_with_counts, require_any_counts

FEWEST_CELLS = 3
FEWEST_GENES = 500
FEWEST_CANDIDATES = 10
LEAST_TOTAL_TO_TRANSFORM = 100
#: The share of each cell's fitted deviation that is corrected.
STRENGTH = 0.5
#: In what percentage of the cells a gene must be seen, and how many such genes there must be.
DETECTION = {"normalization": (30, 200), "transformation": (75, 500)}
INSTEAD = 'use method="pooled" or method="library"'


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
    """Yip et al. (2017). Fits a power law in each cell, to genes that are stable across cells.

    Parameters
    ----------
    variant
        `"transformation"` is the package's `Linnorm`, which fits the scale for the logarithm.
        `"normalization"` is `Linnorm.Norm`, on the scale of counts per million. By default the
        first if `log`, and otherwise the second.
    scale
        In place of the variant's.
    low_fraction
        The share of the detected genes, from the least expressed, that cannot be stable ones. By
        default it is estimated.
    cell_order
        That estimate depends on an order of the cells. `"fixed"` takes one from their counts.
        `"given"` takes that of the rows, as the package does.
    """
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
    normalized = _corrected(counts, scale * shares.multipliers, slopes, intercepts, log)
    is_stable = np.isin(np.arange(counts.n_genes), stable)
    return LinnormFit(
        normalized, slopes, intercepts, is_stable, scale, detection_fraction, float(low_fraction)
    )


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


def _corrected(
    counts: Counts, multipliers: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray, log: bool
) -> View:
    def corrected(entries: Entries, factors: Array, powers: Array) -> Array:
        return factors[entries.rows] * entries.values ** powers[entries.rows]

    factors = np.exp(intercepts) * multipliers**slopes
    return View.sparse(counts, Entrywise, corrected, log, per_cell=(factors, slopes))
