"""Size factors that are totals, of the genes or of the spike-ins, or that the user gives.

The checks of `spike_ins` and `spike_concentration` also serve the other methods that use spike-ins.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import CellOption, GeneOption, SpikeInOption, as_gene_indices
from gpunorm.matrix import Counts
from gpunorm.stats.fit import (
    FactorFit,
    InObs,
    cell_sizes,
    cells_with_counts,
    centred,
    in_genes,
    require_any_counts,
)

WITHOUT_SPIKE_INS = 'use method="pooled", which needs no spike-ins'


def library_size_factors(counts: Counts, *, genes: GeneOption = None) -> FactorFit:
    """Factors in proportion to each cell's total over `genes` (a mask or column numbers)."""
    counts = in_genes(counts, genes)
    cells_with_counts(counts)
    return FactorFit(centred(counts.totals))


def given_size_factors(counts: Counts, *, size_factors: CellOption = None) -> FactorFit:
    """The user's factors, such as cell areas, scaled to average 1 whatever their unit."""
    require_any_counts(counts)
    return FactorFit(centred(cell_sizes(counts, size_factors)))


@dataclass(frozen=True)
class SpikeInFactors(FactorFit):
    total: InObs


def spike_in_size_factors(counts: Counts, *, spike_ins: SpikeInOption = None) -> SpikeInFactors:
    """Factors in proportion to each cell's total over `spike_ins` (a mask or column numbers)."""
    spikes = as_spike_ins(counts, spike_ins, "spike_in")
    return SpikeInFactors(spikes.size_factors(), spikes.totals)


@dataclass(frozen=True)
class SpikeIns:
    #: The spike-ins' column numbers, in the caller's order.
    columns: np.ndarray
    #: Each cell's total over the spike-ins. It is 0 only where the cell has no counts at all.
    totals: np.ndarray
    #: The counts in which only the cell's own genes count.
    own: Counts

    def cells_with_counts(self, *, get_factors: bool = True) -> np.ndarray:
        """The cells that have any counts, of spike-ins or not. Warns of the others."""
        everything = replace(self.own, genes=np.ones(self.own.n_genes, bool), totals=self.totals)
        return cells_with_counts(everything, get_factors=get_factors)

    def size_factors(self) -> np.ndarray:
        """The spike-ins' totals, scaled to average 1. Warns of empty cells."""
        self.cells_with_counts()
        return centred(self.totals)


def as_spike_ins(counts: Counts, spike_ins: Any, method: str) -> SpikeIns:
    """Checks a mask or column numbers of spike-ins. Every cell with counts must have some."""
    if spike_ins is None:
        raise InputError(
            f"The method {method!r} needs spike-ins, and none were found. Give `spike_ins` "
            "(--spike-ins on the command line): a mask, or for an AnnData their names' prefix. By "
            'default they are var["spike_in"], or else the genes named ERCC-... If the experiment '
            f"has none, {WITHOUT_SPIKE_INS}."
        )
    columns = as_gene_indices(spike_ins, counts.n_genes, "spike_ins")
    mask = np.isin(np.arange(counts.n_genes), columns)
    if mask.all():
        raise InputError(
            f"All {len(mask):,} genes are spike-ins, which leaves the method {method!r} none to "
            'scale. Check `spike_ins`, or use method="library".'
        )
    own = counts.restricted_to(~mask)
    totals = replace(counts, genes=np.ones_like(mask)).restricted_to(mask).totals
    if not totals.any():
        raise InputError(
            f"The {len(columns):,} spike-ins have no counts in any cell, so the method {method!r} "
            f"cannot be used. Check `spike_ins`, or {WITHOUT_SPIKE_INS}."
        )
    if (lacking := (totals == 0) & (own.totals > 0)).any():
        raise InputError(
            f"{lacking.sum():,} of {counts.n_cells:,} cells have no spike-in counts, first cell "
            f"{np.argmax(lacking)}, so the method {method!r} cannot scale them. Drop those cells, "
            f"or {WITHOUT_SPIKE_INS}."
        )
    return SpikeIns(columns, totals, own)


def as_concentrations(concentration: Any, spikes: SpikeIns, method: str) -> np.ndarray:
    """A positive amount for each of `spikes.columns`, given one a spike-in or one a gene."""
    if concentration is None:
        raise InputError(
            f"The method {method!r} needs the spike-ins' concentrations. Put them in "
            'var["spike_concentration"], or give `spike_concentration` (--spike-table on the '
            'command line): an array, or the path of the maker\'s table. Or use method="spike_in", '
            "which needs only their counts."
        )
    try:
        amounts = np.asarray(concentration, np.float64)
    except (TypeError, ValueError):
        raise InputError("`spike_concentration` must be numbers.") from None
    if amounts.shape == (spikes.own.n_genes,):
        amounts = amounts[spikes.columns]
    if amounts.shape != spikes.columns.shape:
        raise InputError(
            f"`spike_concentration` has shape {amounts.shape}. Give one number for each of the "
            f"{len(spikes.columns):,} spike-ins, or for each of the {spikes.own.n_genes:,} genes."
        )
    if (unusable := ~(np.isfinite(amounts) & (amounts > 0))).any():
        first = np.argmax(unusable)
        raise InputError(
            f"`spike_concentration` must be positive for every spike-in, but is {amounts[first]:g} "
            f"for column {spikes.columns[first]}. Correct it, leave such spike-ins "
            f'({unusable.sum():,} in all) out of `spike_ins`, or use method="spike_in".'
        )
    return amounts
