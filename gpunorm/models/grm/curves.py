"""Each cell's curve from log count to log amount: fitting it, and reading values off it."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix import Counts
from gpunorm.matrix.entries import Entries
from gpunorm.matrix.transform import Entrywise
from gpunorm.matrix.view import View
from gpunorm.models.grm.regression import Family, fit_polynomials, polynomial_values

SCRATCH_BYTES_PER_SPIKE_IN = 256


@dataclass(frozen=True)
class Curves:
    #: Polynomials in the place (log count - centre) / radius, which spike-ins span from -1 to 1.
    coefficients: np.ndarray
    centres: np.ndarray
    radii: np.ndarray
    #: Cells x spike-ins: the fitted log amounts, NaN for the unused.
    fitted: np.ndarray
    converged: np.ndarray

    def noise(self) -> float:
        """The deviation of a spike-in's fitted value across cells, averaged over spike-ins."""
        repeated = self.fitted[:, np.isfinite(self.fitted).sum(axis=0) > 1]
        return float(np.nanstd(repeated, axis=0, ddof=1).mean()) if repeated.size else np.inf


def fit_curves(
    device: Device, family: Family, spike_counts: np.ndarray, log_amounts: np.ndarray, degree: int
) -> Curves:
    """Each row of `spike_counts` must have more than `degree` distinct positive values."""
    used = spike_counts > 0
    largest = spike_counts.max(axis=1, keepdims=True)
    logs = np.log(np.where(used, spike_counts, largest))
    centres, radii = (logs.max(axis=1) + logs.min(axis=1)) / 2, np.ptp(logs, axis=1) / 2
    places = (logs - centres[:, None]) / radii[:, None]

    def fit(cells: slice) -> list[np.ndarray]:
        arrays = map(device.asarray, (places[cells], used[cells], log_amounts))
        found = fit_polynomials(device.xp, family, degree, *arrays)
        return [device.to_host(each) for each in found]

    most = device.tile_bytes() // (SCRATCH_BYTES_PER_SPIKE_IN * len(log_amounts))
    parts = device.map(fit, slices_of(len(places), most))
    coefficients, converged = map(np.concatenate, zip(*parts, strict=True))
    fitted = polynomial_values(list(coefficients.T[:, :, None]), places)
    return Curves(coefficients, centres, radii, np.where(used, fitted, np.nan), converged)


def amounts_of(
    counts: Counts,
    cells: np.ndarray,
    curves: Curves,
    log_amounts: np.ndarray,
    *,
    extrapolate: bool,
    log: bool,
) -> View:
    """The curves of `cells` at their counts. Zeros stay zeros.

    Without `extrapolate`, amounts are proportional to counts beyond the spike-ins at either end,
    and between them stay within the spike-ins' known and fitted amounts.
    """
    lowest = np.minimum(np.nanmin(curves.fitted, axis=1), log_amounts.min())
    highest = np.maximum(np.nanmax(curves.fitted, axis=1), log_amounts.max())
    known = np.column_stack([curves.centres, curves.radii, lowest, highest, curves.coefficients])
    table = np.ones((counts.n_cells, known.shape[1]))
    table[cells] = known
    device, dtype = counts.device, counts.source.float_dtype.name
    largest = float(np.log(np.finfo(dtype).max)) - 1

    def amounts(entries: Entries, table: Array) -> Array:
        xp, values = device.xp, entries.values
        columns = (each[entries.rows] for each in xp.ascontiguousarray(table.T))
        centres, radii, lowest, highest, *coefficients = columns
        places = (xp.log(xp.where(values > 0, values, 1)) - centres) / radii
        if extrapolate:
            logs = polynomial_values(coefficients, places)
        else:
            within = xp.clip(places, -1, 1)
            logs = xp.clip(polynomial_values(coefficients, within), lowest, highest)
            logs += (places - within) * radii
        return xp.exp(xp.minimum(logs, largest)) * (values > 0)

    return View.sparse(counts, Entrywise, amounts, log, per_cell=(table,))
