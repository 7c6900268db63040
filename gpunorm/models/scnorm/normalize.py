"""SCnorm: fits each condition, and brings the conditions to one scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.errors import ConvergenceError, InputError, warn
from gpunorm.base.options import (
    CellOption,
    Labels,
    as_count,
    as_labels,
    as_number,
)
from gpunorm.device import Array
from gpunorm.matrix import Counts, View
from gpunorm.matrix.entries import Entries
from gpunorm.matrix.transform import Entrywise
from gpunorm.models.scnorm.columns import Columns, read_columns
from gpunorm.models.scnorm.condition import BYTES_FOR_CURVES, MOST_K, Condition, ConditionFit
from gpunorm.models.scnorm.grouping import SMALLEST_GROUP
from gpunorm.stats.fit import InObs, InUns, InVar, ValueFit
from gpunorm.stats.sizes import require_any_counts, warn_if_depth_is_left

FEWEST_CELLS = 10
N_SCALING_BINS = 4


@dataclass(frozen=True)
class ScnormFit(ValueFit):
    """Gene g of cell j in condition c is divided by factors[j, group[g, c]] x rescaling[g, c]."""

    normalized: View
    #: Cells x groups. The last column, that of group -1, holds ones.
    factors: InObs
    #: Genes x conditions, like the next two. -1 for genes that were not fitted.
    group: InVar
    #: Of log count on log depth, before normalization. NaN for genes that were not fitted.
    slope: InVar
    rescaling: InVar
    #: The names of those that have cells with counts.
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
    """Bacher et al. (2017). Gives each cell a factor for each group of genes.

    Parameters
    ----------
    conditions
        One label a cell. Each condition is fitted alone, and all are then brought to one scale.
    k
        The number of clusters of genes. By default, the least that meets `threshold`.
    threshold
        The largest modal slope on depth that may be left in any tenth of the genes.
    """
    threshold = as_number(threshold, "threshold", zero=False)
    if k is not None and as_count(k, "k") > MOST_K:
        raise InputError(f"`k` must be at most {MOST_K}, not {k}.")
    labels = _conditions(counts, conditions)
    cells = np.argsort(counts.totals, kind="stable")[np.count_nonzero(counts.totals == 0) :]
    codes, log_depths = labels.codes[cells], np.log(counts.totals[cells])
    most_k = min(k or MOST_K, int(counts.genes.sum()) // SMALLEST_GROUP)
    columns = read_columns(counts, cells, BYTES_FOR_CURVES * most_k * int(np.bincount(codes).max()))
    places = [
        f" in condition {name!r}" * (conditions is not None) for name in labels.names.tolist()
    ]
    eligible = [
        _eligible(columns, codes == code, log_depths, place) for code, place in enumerate(places)
    ]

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
    """Only those that have cells with counts. Empty cells may get any of them."""
    require_any_counts(counts)
    has_counts = counts.totals > 0
    if n_empty := np.count_nonzero(~has_counts):
        warn(f"{n_empty:,} of {counts.n_cells:,} cells are empty. They get normalized values of 0.")
    if conditions is None:
        return Labels(np.zeros(counts.n_cells, np.intp), np.array(["all"]))
    labels = as_labels(conditions, counts.n_cells, "conditions")
    used = np.unique(labels.codes[has_counts])
    return Labels(np.searchsorted(used, labels.codes) * has_counts, labels.names[used])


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


def _converged(
    condition: Condition, totals: np.ndarray, threshold: float, place: str
) -> ConditionFit:
    fit, n_genes = condition.search(threshold), condition.columns.n_genes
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
