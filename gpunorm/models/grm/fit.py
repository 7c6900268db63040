"""GRM, step by step."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpunorm.base.errors import ConvergenceError, InputError
from gpunorm.base.options import (
    ConcentrationOption,
    SpikeInOption,
    as_count,
    require_choice,
)
from gpunorm.factors.spike_ins import as_concentrations, as_spike_ins
from gpunorm.matrix import Counts, View
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.models.grm.curves import Curves, amounts_of, fit_curves
from gpunorm.models.grm.regression import Family, IdentityLink, LogLink, in_powers_of_the_original
from gpunorm.stats.fit import InObs, InUns, ValueFit

#: Each variant's family, and the degrees from which it chooses.
VARIANTS: dict[str, tuple[Family, tuple[int, ...]]] = {
    "released": (LogLink(), (2,)),
    "survey": (IdentityLink(), (1, 2, 3, 4)),
}
LARGEST_DEGREE = 4
INSTEAD = 'use method="spike_in", which needs only their total'


@dataclass(frozen=True)
class GrmFit(ValueFit):
    #: Amounts, in the unit of the concentrations.
    normalized: View
    #: Of the log amount, in powers of the log count from the 0th up. NaN for an empty cell.
    coefficients: InObs
    #: The spike-ins that the cell's fit used.
    n_spike_ins: InObs
    degree: InUns[int]
    #: By degree tried: the deviation of a spike-in's fitted log amount across cells, on average.
    noise: InUns[dict[int, float]]


def grm(
    counts: Counts,
    *,
    spike_ins: SpikeInOption = None,
    spike_concentration: ConcentrationOption = None,
    variant: Literal["released", "survey"] = "released",
    degree: int | None = None,
    extrapolate: bool = False,
    log: bool = True,
) -> GrmFit:
    """Turns counts into amounts by a curve through each cell's spike-ins.

    Ding et al. (2015), Bioinformatics 31:2225.

    Parameters
    ----------
    spike_ins
        A mask or column numbers.
    spike_concentration
        Each spike-in's amount. Those of 1 or less are not used, so the unit matters.
    variant
        `"released"` takes the amount to be gamma distributed, with a log link. `"survey"` takes
        the log amount to be, with the identity link, as Lytal, Ran and An (2020) describe it.
    degree
        Of the polynomial in the log count, from 1 to 4. By default 2 for `"released"`, and for
        `"survey"` the least noisy of those that every cell has enough spike-ins for.
    extrapolate
        Follow the polynomial beyond a cell's spike-ins, as the original does. By default amounts
        there are proportional to counts.
    log
        Give log(1 + amount).
    """
    require_choice(variant, VARIANTS, "variant")
    family, degrees = VARIANTS[variant]
    if degree is not None:
        degrees = (as_count(degree, "degree"),)
        if degree > LARGEST_DEGREE:
            raise InputError(f"`degree` must be from 1 to {LARGEST_DEGREE}, not {degree}.")
    spikes = as_spike_ins(counts, spike_ins, "grm")
    amounts = as_concentrations(spike_concentration, spikes, "grm")
    usable = _usable(amounts, degrees[0])
    log_amounts = np.log(amounts[usable])
    cells = spikes.cells_with_counts(get_factors=False)
    spike_counts = stored(counts).taking(spikes.columns[usable]).on_host(np.float64)[cells]

    supported = _highest_degree(spike_counts, cells, degrees[0])
    candidates = {
        each: fit_curves(counts.device, family, spike_counts, log_amounts, each)
        for each in degrees
        if each <= supported
    }
    noise = {each: curves.noise() for each, curves in _converged(candidates, cells).items()}
    degree = min(noise, key=noise.__getitem__)
    curves = candidates[degree]

    coefficients = np.full((counts.n_cells, degree + 1), np.nan)
    coefficients[cells] = in_powers_of_the_original(
        curves.coefficients, curves.centres, curves.radii
    )
    n_used = np.zeros(counts.n_cells, np.int64)
    n_used[cells] = np.count_nonzero(spike_counts, axis=1)
    normalized = amounts_of(counts, cells, curves, log_amounts, extrapolate=extrapolate, log=log)
    return GrmFit(normalized, coefficients, n_used, degree, noise)


def _usable(amounts: np.ndarray, degree: int) -> np.ndarray:
    usable = amounts > 1
    if usable.sum() <= degree or np.ptp(amounts[usable]) == 0:
        raise InputError(
            f"The method 'grm' needs at least {degree + 1} spike-ins with a concentration above 1, "
            f"not all the same, but has {usable.sum():,}, with {np.unique(amounts[usable]).size} "
            f"distinct. Give `spike_concentration` in a smaller unit, such as molecules, or "
            f"{INSTEAD}."
        )
    return usable


def _highest_degree(spike_counts: np.ndarray, cells: np.ndarray, needed: int) -> int:
    """That every cell has enough distinct counts of spike-ins for."""
    rises = np.diff(np.sort(spike_counts, axis=1), axis=1, prepend=0)
    n_distinct = np.count_nonzero(rises, axis=1)
    if (short := n_distinct <= needed).any():
        raise InputError(
            f"The method 'grm' needs {needed + 1} different positive counts among a cell's "
            f"spike-ins with a concentration above 1. {short.sum():,} of {len(cells):,} cells have "
            f"fewer, first cell {cells[np.argmax(short)]}. Drop those cells, or {INSTEAD}."
        )
    return int(n_distinct.min()) - 1


def _converged(candidates: dict[int, Curves], cells: np.ndarray) -> dict[int, Curves]:
    converged = {degree: each for degree, each in candidates.items() if each.converged.all()}
    if not converged:
        failed = cells[~candidates[min(candidates)].converged]
        raise ConvergenceError(
            f"The regression of 'grm' on the spike-ins did not converge in {len(failed):,} of "
            f"{len(cells):,} cells, first cell {failed[0]}. Drop those cells, or {INSTEAD}."
        )
    return converged
