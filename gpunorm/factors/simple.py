"""Size factors that are totals, of genes or of spike-ins; means, of antibodies; or the user's own.

The checks of `spike_ins` and `spike_concentration` also serve the other methods that use spike-ins.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import (
    CellOption,
    GeneOption,
    SpikeInOption,
    as_gene_indices,
    require_choice,
)
from gpunorm.device import Array
from gpunorm.matrix import Chunk, Counts, Entries, Entrywise, View, divided
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.stats.fit import (
    FactorFit,
    InObs,
    ValueFit,
    cell_sizes,
    cells_with_counts,
    centred,
    in_genes,
    require_any_counts,
)
from gpunorm.stats.moments import as_batches, group_sums

WITHOUT_SPIKE_INS = 'use method="pooled", which needs no spike-ins'
#: Divided by its own mean, one antibody would be constant, and two would keep only their ratio.
FEWEST_ANTIBODIES = 3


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


def clr(
    counts: Counts, *, across: str = "antibodies", batch: CellOption = None, log: bool = True
) -> ValueFit:
    """Divides by exp(mean of log(1 + count)), across a cell's antibodies or an antibody's cells."""
    require_choice(across, ("antibodies", "cells"), "across")
    require_any_counts(counts)
    if across == "antibodies":
        return ValueFit(divided(counts, np.exp(_mean_logs(counts, batch)), log=log))
    samples = as_batches(batch, counts.n_cells)
    sums = group_sums(_logs(counts), samples)
    n_measured = np.bincount(samples.codes) @ (sums > 0)
    means = counts.device.asarray(np.exp(sums.sum(axis=0) / np.maximum(n_measured, 1)))

    def ratios(entries: Entries) -> Array:
        return entries.values / means[entries.genes]

    return ValueFit(View.sparse(counts, Entrywise, ratios, log))


def clrm1(counts: Counts, *, batch: CellOption = None) -> FactorFit:
    """Factors in proportion to exp(mean of log(1 + count)) - 1, over the antibodies with counts."""
    require_any_counts(counts)
    seen = replace(counts, genes=counts.genes & (counts.gene_totals > 0))
    return FactorFit(centred(np.expm1(_mean_logs(seen, batch))))


@dataclass(frozen=True)
class DefaultFactors(FactorFit):
    method: str
    reason: str

    def chosen_options(self) -> dict[str, Any]:
        return {"method": self.method}

    def notes(self) -> dict[str, str]:
        return {"requested": "auto", "reason": self.reason}


def default_factors(counts: Counts, batch: Any) -> DefaultFactors:
    """What `method="auto"` does for any other type of feature than genes."""
    kind, ones = counts.feature_type, np.ones(counts.n_cells)
    if kind == "peaks":
        refuse_empty_droplets(counts, batch)
        factors = centred(counts.totals) if counts.totals.any() else counts.totals
        return DefaultFactors(factors, "library", "each cell's total of peaks is its depth")
    if kind not in ("antibodies", "hashtags"):
        return DefaultFactors(ones, "none", "no size factor describes them")
    if counts.genes.sum() < FEWEST_ANTIBODIES:
        return DefaultFactors(ones, "none", f"so few {kind} cannot tell depth from biology")
    batch = batch if counts.samples is None else counts.samples
    factors = np.exp(_mean_logs(counts, batch, FEWEST_ANTIBODIES))
    return DefaultFactors(factors, "clr", f"each cell's geometric mean of {kind} is its depth")


def _mean_logs(counts: Counts, batch: Any, fewest: int = 1) -> np.ndarray:
    """Each cell's mean of log(1 + count) over its sample's panel; 0 if that has under `fewest`."""
    columns, samples = np.flatnonzero(counts.genes), as_batches(batch, counts.n_cells)
    logs, panels = _logs(counts).taking(columns), np.ones((1, len(columns)), bool)
    if len(samples.names) > 1:
        # A sample's zeros for an antibody that it lacks are no counts. The shared antibodies put
        # all samples on one scale, and without enough of them each sample has its own.
        panels = group_sums(logs, samples) > 0
        shared = panels[panels.sum(axis=1) >= FEWEST_ANTIBODIES].all(axis=0)
        panels &= shared | (shared.sum() < FEWEST_ANTIBODIES)
    sizes = panels.sum(axis=1, keepdims=True)
    weights = counts.device.asarray(panels * (sizes >= fewest) / np.maximum(sizes, 1))

    def means(chunk: Chunk, codes: Array) -> Array:
        def of_part(part: slice) -> Array:
            return (chunk[part].tile(np.float64) * weights[codes[part]]).sum(axis=1)

        device = chunk.rows.device
        return device.xp.concatenate(device.map(of_part, chunk.parts(np.float64)))

    return counts.stack(logs.on_rows(means), *logs.per_cell, samples.codes)


def _logs(counts: Counts) -> View:
    return divided(counts, np.ones(counts.n_cells), log=True)
