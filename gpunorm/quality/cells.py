"""Tells cells from empty droplets in each sample, by EmptyDrops (Lun et al. 2019)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Labels, Seed, as_count, as_generator, as_share
from gpunorm.base.progress import step
from gpunorm.matrix import Counts
from gpunorm.matrix.ambient.model import Ambient
from gpunorm.matrix.checks import droplets
from gpunorm.matrix.counts import groups_on_host

FEWEST_SIMULATIONS, MOST_SIMULATIONS = 10_000, 100_000
# Without a clear cliff, only barcodes this far above the ambient ones are cells untested.
LEAST_KNEE_OVER_LIMIT = 10


@dataclass(frozen=True)
class CellCalls:
    #: In a sample that is already filtered, every barcode with counts is a cell.
    is_cell: np.ndarray
    #: The adjusted p-value: 0 above the knee, and NaN where a barcode was not tested.
    fdr: np.ndarray
    #: Samples x genes: the ambient shares, or zeros if the sample is filtered. None if all are.
    ambient: np.ndarray | None
    #: Columns with an entry for each sample.
    samples: dict[str, np.ndarray]


@step("Calling cells")
def call_cells(
    counts: Counts,
    *,
    batch: Any = None,
    fdr: float = 0.001,
    ambient_total: int | None = None,
    rng: Seed = 0,
) -> CellCalls:
    """Tests the unfiltered samples or, given `ambient_total`, all that have barcodes so small."""
    fdr = as_share(fdr, "fdr", zero=False)
    samples, totals = droplets.as_samples(batch, counts.n_cells), counts.totals
    # One seed serves all samples, so that a sample's calls do not depend on the others.
    seed, n_samples = int(as_generator(rng).integers(1 << 62)), len(samples.names)
    (limits, knees), doubtful = _limits_and_knees(counts, samples, ambient_total)
    concentrations, raw = np.full(n_samples, np.nan), np.flatnonzero(~np.isnan(limits))
    is_cell, adjusted = totals > 0, np.full(counts.n_cells, np.nan)
    ambient = np.zeros((n_samples, counts.n_genes), np.float32)
    members = samples.members(is_cell & ~np.isnan(limits)[samples.codes])
    below_knees = [members[each][totals[members[each]] < knees[each]] for each in raw]
    read = groups_on_host(counts, below_knees)
    for sample, below, X in zip(raw, below_knees, read, strict=False):
        is_tested = totals[below] > limits[sample]
        if (empties := X[~is_tested]).nnz == 0:
            raise InputError("The empty droplets hold no whole counts. Use the uncorrected counts.")
        model = Ambient.of(empties, X.getnnz(axis=0) > 0)
        large = members[sample][totals[members[sample]] > limits[sample]]
        adjusted[large] = 0
        if is_tested.any():
            # Enough for the least p-value to be significant beside the barcodes above the knee.
            needed = 2 * len(large) / fdr / max(len(large) - is_tested.sum(), 1)
            n_simulations = int(np.clip(needed, FEWEST_SIMULATIONS, MOST_SIMULATIONS))
            p_values = model.p_values(X[is_tested], counts.device, n_simulations, seed)
            adjusted[below[is_tested]] = p_values
            adjusted[large] = _benjamini_hochberg(adjusted[large])
        is_cell[members[sample]] = adjusted[members[sample]] <= fdr
        ambient[sample, counts.genes], concentrations[sample] = model.shares, model.concentration
        # Without cells, the empty droplets are the highest cliff, above the stray barcodes.
        if len(called := totals[large[is_cell[large]]]) >= droplets.FEWEST_DROPLETS:
            doubtful[sample] = np.median(called) <= droplets.HIGHEST_PLATEAU
    if doubtful.any():
        where = f" of {listed(samples.names[doubtful].tolist(), 5)}" * (n_samples > 1)
        usual = np.median(totals[is_cell & doubtful[samples.codes]])
        limit = max(int(usual), droplets.AMBIENT_TOTAL)
        warn(
            f"Most barcodes{where} that are kept are as shallow as empty droplets, and no cells "
            "stand apart from them. That is right for spatial data. If these are droplets, the "
            f"sample may have failed: gn.pp.call_cells(adata, ambient_total={limit}) tests them."
        )
    table = {
        "sample": samples.names.astype(str).astype(object),
        "n_barcodes": np.bincount(samples.codes, minlength=n_samples),
        "n_cells": samples.number_in(is_cell),
        "filtered": np.isnan(limits),
        "doubtful": doubtful,
        "ambient_limit": limits,
        "knee": knees,
        "concentration": concentrations,
    }
    return CellCalls(is_cell, adjusted, ambient if len(raw) else None, table)


def _limits_and_knees(
    counts: Counts, samples: Labels, ambient_total: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's largest ambient total and its knee, or NaN where it passes through; and
    whether it does so although nearly all its barcodes are that small."""
    found, totals = np.full((2, len(samples.names)), np.nan), counts.totals
    is_given = ambient_total is not None
    limit = as_count(ambient_total, "ambient_total") if is_given else droplets.AMBIENT_TOTAL
    cliffs = {} if is_given else droplets.unfiltered_samples(counts, samples)
    for sample, cliff in cliffs.items():
        own_limit = max(limit, cliff.plateau)
        found[:, sample] = own_limit, max(cliff.knee, own_limit + 1)
    n_small = samples.number_in((totals > 0) & (totals <= limit))
    least = 0 if is_given else droplets.EMPTY_PER_CELL * samples.number_in(totals > limit)
    doubtful = np.isnan(found[0]) & (n_small > least)
    if is_given or cliffs:  # beside raw samples of droplets, these are failed ones
        members = samples.members(doubtful[samples.codes] & (totals > 0))
        for sample in np.flatnonzero(doubtful).tolist():
            knees = [knee for _, knee in droplets.cliffs_of(np.sort(totals[members[sample]]))]
            found[:, sample] = limit, max([LEAST_KNEE_OVER_LIMIT * limit, *knees])
    return found, doubtful & np.isnan(found[0])


def _benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(-p_values)
    scaled = p_values[order] * len(order) / np.arange(len(order), 0, -1)
    return np.minimum.accumulate(scaled)[np.argsort(order)]
