"""Centred log ratios of antibodies or hashtags, and the default factors of all that is no gene."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.options import CellOption, require_choice
from gpunorm.device import Array
from gpunorm.matrix import Counts, View
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.matrix.rows import Entries
from gpunorm.matrix.scaling import divided
from gpunorm.matrix.view import Chunk, Entrywise
from gpunorm.stats.fit import FactorFit, ValueFit, centred, require_any_counts
from gpunorm.stats.moments import as_batches, group_sums

#: Divided by its own mean, one antibody would be constant, and two would keep only their ratio.
FEWEST_ANTIBODIES = 3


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
