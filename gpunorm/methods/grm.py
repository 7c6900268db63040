"""GRM: gamma regression on spike-ins (Ding et al. 2015).

Each cell gets a polynomial from log count to log amount. Newton's method fits all cells at once.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from gpunorm.base.errors import ConvergenceError, InputError
from gpunorm.base.options import ConcentrationOption, SpikeInOption, as_count, require_choice
from gpunorm.device import Array, Device, slices_of
from gpunorm.factors.simple import as_concentrations, as_spike_ins
from gpunorm.matrix import Counts, Entries, Entrywise, View, stored
from gpunorm.stats.fit import InObs, InUns, ValueFit

LARGEST_DEGREE = 4
INSTEAD = 'use method="spike_in", which needs only their total'
SCRATCH_BYTES_PER_SPIKE_IN = 256
MOST_STEPS, MOST_HALVINGS = 200, 50
#: A fit ends with a step that moves no fitted value by more than this.
SMALL_STEP = 1e-7
# The largest move of a fitted log amount in one step, and the rounding noise of a loss.
LONGEST_STEP, NOISE = 5.0, 1e-13


class LogLink:
    """The amount is gamma distributed, and the polynomial is the log of its mean."""

    def loss(self, xp: Any, log_amounts: Array, fitted: Array) -> Array:
        return xp.exp(log_amounts - fitted) + fitted

    def slope_and_weight(self, xp: Any, log_amounts: Array, fitted: Array) -> tuple[Array, Array]:
        """The loss's negated derivative by the fitted log amount, and its second, kept above 0."""
        ratios = xp.exp(log_amounts - fitted)
        return ratios - 1, xp.maximum(ratios, 1e-3)


class IdentityLink:
    """The log amount is gamma distributed, and the polynomial is its mean."""

    def loss(self, xp: Any, log_amounts: Array, fitted: Array) -> Array:
        means = xp.maximum(fitted, 1e-100)  # a mean that is not positive costs too much to be taken
        return log_amounts / means + xp.log(means)

    def slope_and_weight(self, xp: Any, log_amounts: Array, fitted: Array) -> tuple[Array, Array]:
        ratios = log_amounts / fitted
        return (ratios - 1) / fitted, xp.maximum(2 * ratios - 1, 0.05) / fitted**2


Family = LogLink | IdentityLink
#: Each variant's family, and the degrees from which it chooses.
VARIANTS: dict[str, tuple[Family, tuple[int, ...]]] = {
    "released": (LogLink(), (2,)),
    "survey": (IdentityLink(), (1, 2, 3, 4)),
}


@dataclass(frozen=True)
class Curves:
    #: Each cell's polynomial in (log count - centre) / radius, which spike-ins span from -1 to 1.
    coefficients: np.ndarray
    centres: np.ndarray
    radii: np.ndarray
    #: Cells x spike-ins: the fitted log amounts, NaN for the unused.
    fitted: np.ndarray
    converged: np.ndarray
    #: The spike-ins' known log amounts.
    known: np.ndarray

    def noise(self) -> float:
        """The deviation of a spike-in's fitted value across cells, averaged over spike-ins."""
        repeated = self.fitted[:, np.isfinite(self.fitted).sum(axis=0) > 1]
        return float(np.nanstd(repeated, axis=0, ddof=1).mean()) if repeated.size else np.inf

    def in_powers_of_log_count(self) -> np.ndarray:
        result, centres = np.zeros(self.coefficients.shape), self.centres[:, None]
        for coefficient in self.coefficients.T[::-1]:
            result = (np.roll(result, 1, axis=1) - centres * result) / self.radii[:, None]
            result[:, 0] += coefficient
        return result


@dataclass(frozen=True)
class GrmFit(ValueFit):
    #: Amounts, in the unit of the concentrations.
    normalized: View
    #: The log amount's polynomial in the log count, from the constant up. NaN for an empty cell.
    coefficients: InObs
    #: The number of spike-ins that the cell's fit used.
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
    """
    require_choice(variant, VARIANTS, "variant")
    family, degrees = VARIANTS[variant]
    if degree is not None:
        degrees = (as_count(degree, "degree"),)
        if degree > LARGEST_DEGREE:
            raise InputError(f"`degree` must be from 1 to {LARGEST_DEGREE}, not {degree}.")
    spikes = as_spike_ins(counts, spike_ins, "grm")
    amounts = as_concentrations(spike_concentration, spikes, "grm")
    usable = amounts > 1
    if usable.sum() <= degrees[0] or np.ptp(amounts[usable]) == 0:
        raise InputError(
            f"The method 'grm' needs at least {degrees[0] + 1} spike-ins with a concentration "
            f"above 1, not all the same, but has {usable.sum():,}, with "
            f"{np.unique(amounts[usable]).size} distinct. Give `spike_concentration` in a smaller "
            f"unit, such as molecules, or {INSTEAD}."
        )
    log_amounts = np.log(amounts[usable])
    cells = spikes.cells_with_counts(get_factors=False)
    spike_counts = stored(counts).taking(spikes.columns[usable]).on_host(np.float64)[cells]

    supported = _highest_degree(spike_counts, cells, degrees[0])
    fit = partial(_fit_curves, counts.device, family, spike_counts, log_amounts)
    candidates = {each: fit(each) for each in degrees if each <= supported}
    noise = {each: curves.noise() for each, curves in candidates.items() if curves.converged.all()}
    if not noise:
        failed = cells[~candidates[degrees[0]].converged]
        raise ConvergenceError(
            f"The regression of 'grm' on the spike-ins did not converge in {len(failed):,} of "
            f"{len(cells):,} cells, first cell {failed[0]}. Drop those cells, or {INSTEAD}."
        )
    degree = min(noise, key=noise.__getitem__)
    curves = candidates[degree]

    coefficients = np.full((counts.n_cells, degree + 1), np.nan)
    coefficients[cells] = curves.in_powers_of_log_count()
    n_used = np.zeros(counts.n_cells, np.int64)
    n_used[cells] = np.count_nonzero(spike_counts, axis=1)
    normalized = _amounts(counts, cells, curves, extrapolate, log)
    return GrmFit(normalized, coefficients, n_used, degree, noise)


def _highest_degree(spike_counts: np.ndarray, cells: np.ndarray, needed: int) -> int:
    """The highest degree for which every cell has enough distinct counts of spike-ins."""
    rises = np.diff(np.sort(spike_counts, axis=1), axis=1, prepend=0)
    n_distinct = np.count_nonzero(rises, axis=1)
    if (short := n_distinct <= needed).any():
        raise InputError(
            f"The method 'grm' needs {needed + 1} different positive counts among a cell's "
            f"spike-ins with a concentration above 1. {short.sum():,} of {len(cells):,} cells have "
            f"fewer, first cell {cells[np.argmax(short)]}. Drop those cells, or {INSTEAD}."
        )
    return int(n_distinct.min()) - 1


def _fit_curves(
    device: Device, family: Family, spike_counts: np.ndarray, log_amounts: np.ndarray, degree: int
) -> Curves:
    """Fits each row of `spike_counts`, which needs over `degree` distinct positive values."""
    used = spike_counts > 0
    largest = spike_counts.max(axis=1, keepdims=True)
    logs = np.log(np.where(used, spike_counts, largest))
    centres, radii = (logs.max(axis=1) + logs.min(axis=1)) / 2, np.ptp(logs, axis=1) / 2
    places = (logs - centres[:, None]) / radii[:, None]

    def fit(cells: slice) -> list[np.ndarray]:
        arrays = map(device.asarray, (places[cells], used[cells], log_amounts))
        found = _fit_polynomials(device.xp, family, degree, *arrays)
        return [device.to_host(each) for each in found]

    most = device.tile_bytes() // (SCRATCH_BYTES_PER_SPIKE_IN * len(log_amounts))
    parts = device.map(fit, slices_of(len(places), most))
    coefficients, converged = map(np.concatenate, zip(*parts, strict=True))
    fitted = np.where(used, _polynomial_values(list(coefficients.T[:, :, None]), places), np.nan)
    return Curves(coefficients, centres, radii, fitted, converged, log_amounts)


def _fit_polynomials(
    xp: Any, family: Family, degree: int, places: Array, used: Array, log_amounts: Array
) -> tuple[Array, Array]:
    """Each cell's coefficients, from the constant up, and whether its fit converged.

    `places` and the mask `used` are cells x spike-ins. Unused spike-ins must have a used place.
    """
    powers = xp.stack([places**power for power in range(degree + 1)], axis=2)
    coefficients = xp.zeros((len(places), degree + 1))
    coefficients[:, 0] = (used * log_amounts).sum(axis=1) / used.sum(axis=1)
    converged, cells = xp.zeros(len(places), bool), xp.arange(len(places))
    for _ in range(MOST_STEPS):
        current = coefficients[cells]
        steps, moves = _step(xp, family, powers[cells], used[cells], log_amounts, current)
        coefficients[cells] += steps
        converged[cells] = moves <= SMALL_STEP
        cells = cells[moves > SMALL_STEP]  # synchronizes
        if len(cells) == 0:
            break
    return coefficients, converged


def _step(
    xp: Any, family: Family, powers: Array, used: Array, log_amounts: Array, coefficients: Array
) -> tuple[Array, Array]:
    """Steps that lower the loss, and the largest move of a fitted value under the full step."""
    fitted = (powers @ coefficients[:, :, None])[:, :, 0]
    slopes, weights = family.slope_and_weight(xp, log_amounts, fitted)
    transposed = powers.transpose(0, 2, 1)
    normal = (transposed * (used * weights)[:, None, :]) @ powers
    # Places that nearly coincide must not make it singular. This moves no optimum.
    normal += 1e-14 * normal[:, :1, :1] * xp.eye(powers.shape[2])
    steps = xp.linalg.solve(normal, transposed @ (used * slopes)[:, :, None])
    moves = (powers @ steps)[:, :, 0]
    largest = xp.abs(moves).max(axis=1)

    before = family.loss(xp, log_amounts, fitted) * used
    limits = before.sum(axis=1) + NOISE * xp.abs(before).sum(axis=1)
    lengths = LONGEST_STEP / xp.maximum(largest, LONGEST_STEP)
    for _ in range(MOST_HALVINGS):
        after = family.loss(xp, log_amounts, fitted + lengths[:, None] * moves) * used
        too_long = after.sum(axis=1) > limits
        if not too_long.any():  # synchronizes
            break
        lengths = xp.where(too_long, lengths / 2, lengths)
    return lengths[:, None] * steps[:, :, 0], largest


def _polynomial_values(coefficients: list[Array], places: Array) -> Array:
    """Evaluates polynomials by Horner's rule, from coefficients that start with the constant."""
    values = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        values = values * places + coefficient
    return values


def _amounts(counts: Counts, cells: Array, curves: Curves, extrapolate: bool, log: bool) -> View:
    """The amounts that the curves of `cells` give for their counts. Zeros stay zeros.

    Without `extrapolate`, amounts are proportional to counts beyond the spike-ins at either end,
    and between them stay within the spike-ins' known and fitted amounts.
    """
    lowest = np.minimum(np.nanmin(curves.fitted, axis=1), curves.known.min())
    highest = np.maximum(np.nanmax(curves.fitted, axis=1), curves.known.max())
    rows = np.column_stack([curves.centres, curves.radii, lowest, highest, curves.coefficients])
    table = np.ones((counts.n_cells, rows.shape[1]))
    table[cells] = rows
    device, dtype = counts.device, counts.source.float_dtype.name
    largest = float(np.log(np.finfo(dtype).max)) - 1

    def amounts(entries: Entries, table: Array) -> Array:
        xp, values = device.xp, entries.values
        columns = (each[entries.rows] for each in xp.ascontiguousarray(table.T))
        centres, radii, lowest, highest, *coefficients = columns
        places = (xp.log(xp.where(values > 0, values, 1)) - centres) / radii
        if extrapolate:
            logs = _polynomial_values(coefficients, places)
        else:
            within = xp.clip(places, -1, 1)
            logs = xp.clip(_polynomial_values(coefficients, within), lowest, highest)
            logs += (places - within) * radii
        return xp.exp(xp.minimum(logs, largest)) * (values > 0)

    return View.sparse(counts, Entrywise, amounts, log, per_cell=(table,))
