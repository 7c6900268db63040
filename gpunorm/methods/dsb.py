"""dsb (Mulè, Martins and Tsang 2022): antibodies, denoised and scaled by the empty droplets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import CellOption, GeneOption, Labels, as_gene_mask
from gpunorm.device import Array
from gpunorm.matrix import CellArrays, Chunk, Counts, Rows, Transform, View, columns_of
from gpunorm.matrix.scaling import divided, fill_as_stored
from gpunorm.stats.fit import InObs, InVar, ValueFit, require_any_counts
from gpunorm.stats.moments import ROUNDING, as_batches, group_sums, power_sums

PSEUDOCOUNT = 10
#: Fewer empty droplets give no deviation to speak of, and two Gaussians need two values each.
FEWEST_EMPTIES, FEWEST_FOR_MIXTURE = 10, 4
#: The least variance, in the background's, keeps a Gaussian from collapsing on tied values.
N_STEPS, LEAST_VARIANCE = 30, 0.01


@dataclass(frozen=True)
class Background:
    """The empty droplets' moments of log(1 + count / 10), as samples x features."""

    samples: np.ndarray
    means: np.ndarray
    deviations: np.ndarray
    #: The barcodes that are no cells, if the counts hold any.
    empties: np.ndarray | None = None

    @classmethod
    def of(cls, counts: Counts, empties: np.ndarray, batch: Any) -> "Background":
        """That of the masked barcodes, for each sample that has enough of them."""
        samples = as_batches(batch, counts.n_cells)
        sizes = np.bincount(samples.codes, empties)[:, None]
        enough = sizes[:, 0] >= FEWEST_EMPTIES
        logs = divided(counts, np.full(counts.n_cells, float(PSEUDOCOUNT)), log=True)
        sums = power_sums(logs, samples, empties.astype(float)) * counts.genes[:, None]
        means, squares = np.moveaxis(sums[enough], 2, 0) / (sizes := sizes[enough])
        variances = np.where(squares - means**2 > ROUNDING * squares, squares - means**2, 0)
        deviations = np.sqrt(variances * sizes / (sizes - 1))
        return cls(samples.names[enough].astype(str), means, deviations)


@dataclass(frozen=True)
class DsbFit(ValueFit):
    #: The technical component, which was regressed out; and the isotypes that went into it.
    noise: InObs
    isotype: InVar
    empties: np.ndarray | None


def dsb(
    counts: Counts,
    *,
    background: Any = None,
    isotypes: GeneOption = None,
    denoise: bool = True,
    batch: CellOption = None,
    log: bool = True,
) -> DsbFit:
    """Each sample's antibodies, in deviations above its `Background`. They are always logs."""
    require_any_counts(counts)
    samples, antibodies = as_batches(batch, counts.n_cells), np.flatnonzero(counts.genes)
    is_isotype = np.zeros(counts.n_genes, bool)
    if isotypes is not None and len(isotypes):
        is_isotype = as_gene_mask(isotypes, counts.n_genes, "isotypes")
    if (is_isotype & ~counts.genes).any():
        raise InputError("`isotypes` must be among the antibodies.")
    if denoise and len(antibodies) < FEWEST_FOR_MIXTURE:
        raise InputError(
            f"dsb cannot find a cell's noise among {len(antibodies)} antibodies. Set denoise=False."
        )
    means, deviations = _for_samples(background, samples, counts)
    # An antibody that the empty droplets lack is measured in steps of one count.
    scales = counts.genes / np.where(deviations > 0, deviations, np.log1p(1 / PSEUDOCOUNT))
    terms = np.stack([scales, means * scales, 0 * means]).astype(counts.source.float_dtype)
    noise, everything = np.zeros(counts.n_cells), np.arange(counts.n_genes, dtype=np.int32)
    values = View(counts, _Corrected(everything, everything, terms), (samples.codes, noise))
    if denoise:
        is_cell = counts.totals > 0
        is_cell &= True if background.empties is None else ~background.empties
        scaled, seen = values.taking(antibodies), deviations[:, antibodies] > 0
        covariates = _covariates(scaled, is_cell, seen, np.flatnonzero(is_isotype[antibodies]))
        places = np.cumsum(is_cell) - 1
        for cells in samples.members(is_cell):
            noise[cells] = _first_component(covariates[places[cells]])
        squares = np.bincount(samples.codes, noise**2)[:, None]
        terms[2][:, antibodies] = group_sums(scaled, samples, noise) / np.maximum(squares, 1)
    return DsbFit(values, noise, is_isotype, background.empties)


def _for_samples(background: Background, samples: Labels, counts: Counts) -> np.ndarray:
    """The means and deviations in the order of the samples. One without antibodies needs none."""
    moments = np.array([background.means, background.deviations])
    if len(samples.names) == len(background.samples) == 1:
        return moments
    known = {name: place for place, name in enumerate(background.samples)}
    places = np.array([known.get(name, -1) for name in samples.names.astype(str)])
    if (lacking := (places < 0) & (np.bincount(samples.codes, counts.totals) > 0)).any():
        which = f" of {listed(samples.names[lacking].tolist())}" * (len(places) > 1)
        raise InputError(
            f"dsb needs at least {FEWEST_EMPTIES} empty droplets of each sample, and the "
            f"background has fewer{which}. Give more, or choose the samples with `batch`."
        )
    return np.pad(moments, ((0, 0), (0, 1), (0, 0)))[:, places]


@dataclass(frozen=True)
class _Corrected(Transform):
    #: The feature of each column; and each feature's column or -1.
    genes: np.ndarray
    columns: Array
    #: 3 x samples x columns: the log's multiplier, the offset, and the slope on a cell's noise.
    terms: Array

    @property
    def width(self) -> int:
        return len(self.genes)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        (samples, noise), (scales, offsets, slopes) = per_cell, self.terms
        fill_as_stored(rows, self.columns, out)
        logs = rows.device.xp.log1p(out / PSEUDOCOUNT)
        out[...] = logs * scales[samples] - offsets[samples] - noise[:, None] * slopes[samples]

    def taking(self, order: np.ndarray) -> "_Corrected":
        genes = self.genes[order]
        return _Corrected(genes, columns_of(genes, len(self.columns)), self.terms[:, :, order])


def _covariates(
    scaled: View, is_cell: np.ndarray, seen: np.ndarray, isotypes: np.ndarray
) -> np.ndarray:
    """A row for each cell: its background among the antibodies that are `seen`, and isotypes."""
    weights, controls = map(scaled.device.asarray, (seen.astype(np.float32), isotypes))

    def of_chunk(chunk: Chunk, is_cell: Array) -> np.ndarray:
        device, xp = chunk.rows.device, chunk.rows.device.xp
        cells = chunk[xp.flatnonzero(is_cell)]

        def of_part(part: slice) -> Array:
            tile = cells[part].tile()
            lower = _lower_means(xp, tile, weights[cells.per_cell[0][part]])
            return xp.concatenate([lower, tile[:, controls]], axis=1)

        none = xp.zeros((0, 1 + len(controls)), np.float32)
        return device.to_host(xp.concatenate([none, *device.map(of_part, cells.parts())]))

    parts = scaled.matrix.map(scaled.on_rows(of_chunk), *scaled.per_cell, is_cell)
    return np.concatenate(parts, dtype=np.float64)


def _lower_means(xp: Any, values: Array, weights: Array) -> Array:
    """Fits two Gaussians to each row by expectation-maximization, from a split at its mean."""

    def moments(shares: Array) -> tuple[Array, Array, Array]:
        size = shares.sum(axis=1, keepdims=True) + 1e-6
        mean = (shares * values).sum(axis=1, keepdims=True) / size
        squares = (values - mean) ** 2
        variance = (shares * squares).sum(axis=1, keepdims=True) / size + LEAST_VARIANCE
        return mean, xp.log(size**2 / variance), squares / variance

    upper = weights * (values > moments(weights)[0])
    for _ in range(N_STEPS):
        (low, of_low, from_low), (high, of_high, from_high) = map(moments, (weights - upper, upper))
        # This is the logistic function of the log odds, in a form that cannot overflow.
        upper = weights * (0.5 + 0.5 * xp.tanh((of_high - of_low + from_low - from_high) / 4))
    return xp.minimum(low, high)


def _first_component(covariates: np.ndarray) -> np.ndarray:
    """The cells' scores with a variance of 1, which rise with the covariates; or else zeros."""
    if len(covariates) < FEWEST_FOR_MIXTURE or not np.ptp(covariates, axis=0).any():
        return np.zeros(len(covariates))
    centred = covariates - covariates.mean(axis=0)
    axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    scores = centred @ axis * np.copysign(1, axis.sum())
    return scores / scores.std()
