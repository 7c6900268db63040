"""Fits sctransform's model to each sample, and the PCA of its residuals.

One pass surveys all genes. Some of them are then fitted one by one, in some of the cells, and every
gene gets the parameters that are usual at its abundance.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunorm.base.errors import InputError
from gpunorm.base.options import CellOption, Labels, Seed, as_count, as_generator
from gpunorm.device import Array, slices_of
from gpunorm.embeddings.fit import PCAFit, Projection, Sizes
from gpunorm.embeddings.sctransform import _cpu, _cuda
from gpunorm.embeddings.sctransform._cpu import Summaries
from gpunorm.embeddings.sctransform.residuals import (
    Corrected,
    Residuals,
    median_of_samples,
    residual_moments,
)
from gpunorm.matrix import Chunk, Counts, Rows, View, columns_of, stored, sums_by_group
from gpunorm.matrix.counts import map_sample, rows_on_host
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.matrix.subset import restricted_view
from gpunorm.stats.fit import InUns, InVar, ValueFit, cells_with_counts
from gpunorm.stats.moments import as_batches, sums_in_passes
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import Regressors, regressed, regressed_apart, with_average
from gpunorm.stats.smoothers import DepthNodes, density_at_values, sheather_jones

N_CELLS, N_GENES = 5000, 2000
#: Residuals are clipped to sqrt(cells / this).
CELLS_PER_CLIP = 30
NO_FLOOR = 1e-30
#: A gene is kept if so many cells detect it.
FEWEST_CELLS = 5
#: Below this mean, a gene is taken as Poisson.
SMALLEST_MEAN = 0.001
#: The memory that all tables of a fit take for each sample and gene.
BYTES_PER_ENTRY = 160


@dataclass(frozen=True)
class Sctransform(ValueFit):
    #: NaN for dropped genes. With several samples, the medians of those that keep the gene.
    theta: InVar
    intercept: InVar
    residual_variance: InVar
    clip: InUns[float]


def sctransform(
    counts: Counts,
    *,
    batch: CellOption = None,
    n_cells: int = N_CELLS,
    n_genes: int = N_GENES,
    rng: Seed = 0,
    log: bool = True,
) -> Sctransform:
    """With `log`, the values are the residuals, and otherwise the corrected counts.

    `n_cells` and `n_genes` are the most that are drawn from a sample, to be fitted one by one.
    """
    samples = as_batches(batch, counts.n_cells)
    models = fit_samples(counts, samples, random_draws(n_cells, n_genes, rng))
    values = (models.residuals if log else models.corrected)(counts, samples.codes)
    tables = models.theta, models.intercept, models.residual_variance
    theta, intercept, variance = map(median_of_samples, tables)
    return Sctransform(values, theta, intercept, variance, models.clip)


@dataclass(frozen=True)
class SampleModels:
    """Each sample's fitted model, as host arrays."""

    #: Samples x all columns, with NaN for a gene that the sample drops.
    theta: np.ndarray
    intercept: np.ndarray
    #: The variances of residuals that are clipped to the root of the sample's number of cells.
    residual_variance: np.ndarray
    #: The means of residuals that are clipped to `clip`; 0 for dropped genes.
    centres: np.ndarray
    #: Each sample's least variance.
    floors: np.ndarray
    clip: float
    #: Each column's share of all counts that are in the totals.
    gene_shares: np.ndarray

    def residuals(self, counts: Counts, samples: np.ndarray) -> View:
        """The residuals of all columns, clipped and centred by sample: Seurat's `scale.data`."""
        uncentred = Residuals.of(self.theta, self.intercept, self.floors, self.clip)
        return View(counts, replace(uncentred, centres=self.centres), (counts.totals, samples))

    def corrected(self, counts: Counts, samples: np.ndarray) -> View:
        """The corrected counts, at the shallowest sample's depth as by `PrepSCTFindMarkers`."""
        members = Labels(samples, np.arange(len(self.floors))).members(counts.totals > 0)
        totals = [counts.totals[own] for own in members]
        floors, total = self.floors, np.exp(np.median(np.log(totals[0])))
        if len(totals) > 1:
            floors, total = np.full(len(totals), NO_FLOOR), min(map(np.median, totals))
        residuals = Residuals.of(self.theta, self.intercept, floors, np.inf)
        return View(counts, Corrected(residuals, float(total)), (counts.totals, samples))


@dataclass(frozen=True)
class RandomDraws:
    """Draws the cells and the genes that are fitted one by one.

    Every sample draws from the same seed, so its model does not depend on the other samples.
    """

    n_cells: int
    n_genes: int
    seed: int

    def cells(self, members: np.ndarray) -> np.ndarray:
        if len(members) <= self.n_cells:
            return members
        rng = np.random.default_rng([self.seed, 0])
        return np.sort(rng.choice(members, self.n_cells, replace=False))

    def genes(self, candidates: np.ndarray, abundances: np.ndarray) -> np.ndarray:
        """Genes that are spread evenly over the range of abundance, in the order drawn."""
        if len(candidates) <= self.n_genes:
            return candidates
        # The order of exponential waiting times is that of weighted draws without replacement.
        waits = np.random.default_rng([self.seed, 1]).exponential(size=len(candidates))
        return candidates[np.argsort(waits * density_at_values(abundances))[: self.n_genes]]


def random_draws(n_cells: int, n_genes: int, rng: Seed) -> RandomDraws:
    limits = as_count(n_cells, "n_cells", 5), as_count(n_genes, "n_genes", 2)
    return RandomDraws(*limits, int(as_generator(rng).integers(2**63)))


@dataclass(frozen=True)
class Survey:
    """What sctransform needs to know of every column's raw counts, in some cells with counts."""

    means: np.ndarray
    variances: np.ndarray
    #: Each is exp(mean log(1 + count)) - 1.
    geometric_means: np.ndarray
    kept: np.ndarray
    #: Whether most non-zero counts of the kept genes are 1.
    mostly_ones: bool

    @classmethod
    def of(cls, sums: np.ndarray, n_cells: int, genes: np.ndarray) -> "Survey":
        totals, squares, logs, detections, ones = sums.T
        # In this order, it is exact for whole counts whose variance equals their mean.
        variances = (n_cells * squares - totals**2) / (n_cells * max(n_cells - 1, 1))
        kept = genes & (detections >= FEWEST_CELLS)
        mostly_ones = bool(2 * ones[kept].sum() > detections[kept].sum())
        return cls(totals / n_cells, variances, np.expm1(logs / n_cells), kept, mostly_ones)

    @property
    def overdispersed(self) -> np.ndarray:
        return self.kept & (self.variances > self.means)

    @property
    def poisson(self) -> np.ndarray:
        return self.kept & (~self.overdispersed | (self.means < SMALLEST_MEAN))


def fit_samples(counts: Counts, samples: Labels, draws: RandomDraws) -> SampleModels:
    cells_with_counts(counts, get_factors=False)
    members = samples.members(counts.totals > 0)
    n_cells, found = np.array([len(own) for own in members]), []
    require_for_groups(len(n_cells), BYTES_PER_ENTRY * len(n_cells) * counts.n_genes)
    passes = sums_in_passes(stored(counts), samples, _gene_survey, np.ones(counts.n_cells))
    sums = zip(chain.from_iterable(passes), n_cells, strict=True)
    surveys = [Survey.of(own, max(int(n), 1), counts.genes) for own, n in sums]
    for name, own, survey in zip(samples.names, members, surveys, strict=True):
        try:
            found.append(_fit_sample(counts, own, survey, draws))
        except InputError as error:
            if len(members) == 1:
                raise
            raise InputError(
                f"Sample {str(name)!r} of `batch`, which has {len(own):,} cells with counts, "
                f"cannot be fitted. Drop it, or join it to another. {error}"
            ) from None

    theta, intercept, floors = map(np.array, zip(*found, strict=True))
    model = Residuals.of(theta, intercept, floors, np.sqrt(n_cells))
    clip, dropped = float(np.sqrt(n_cells.sum() / CELLS_PER_CLIP)), np.isnan(theta)
    variances, centres = residual_moments(counts, samples, members, model, clip)
    variances[dropped], centres[dropped] = np.nan, 0
    shares = n_cells @ [survey.means for survey in surveys] * counts.genes / counts.totals.sum()
    return SampleModels(theta, intercept, variances, centres, floors, clip, shares)


def _fit_sample(
    counts: Counts, members: np.ndarray, whole: Survey, draws: RandomDraws
) -> tuple[np.ndarray, np.ndarray, float]:
    cells = draws.cells(members)
    drawn = whole if len(cells) == len(members) else survey_cells(counts, cells)
    candidates = np.flatnonzero(whole.overdispersed & drawn.kept)
    require_genes(len(candidates))
    genes = draws.genes(candidates, np.log10(whole.geometric_means[candidates]))
    fits = fit_genes(counts, cells, genes, drawn, whole)
    return *regularized(fits, whole), variance_floor(counts, whole, cells)


def survey_cells(counts: Counts, cells: np.ndarray) -> Survey:
    def drawn_cells(rows: Rows) -> np.ndarray:
        sums = _gene_survey(rows, rows.device.xp.ones(len(rows)), np.array([0, len(rows)]))
        return rows.device.to_host(sums[0])

    sums = np.sum(map_sample(counts, cells, drawn_cells), axis=0)
    return Survey.of(sums, len(cells), counts.genes)


def variance_floor(counts: Counts, survey: Survey, drawn: np.ndarray) -> float:
    """The least variance: (median non-zero count / 5)^2, in the drawn cells unless that is 1."""
    if survey.mostly_ones:
        return 1 / 25
    X = rows_on_host(counts, drawn)
    return float(np.median(X.data[survey.kept[X.indices]]) / 5) ** 2


def _gene_survey(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    add_up = partial(rows.device.kernels(_cpu, _cuda).survey_sums, rows, weights)
    return sums_by_group(rows.device, offsets, (rows.n_genes, _cpu.N_SURVEY_SUMS), add_up)


# This is below rounding, since the terms also grow with the square of the total.
INTERPOLATION_ERROR = 1e-18
GENES_PER_TREND, WINDOW = 500, 101
SMALLEST_THETA = 1e-7
#: Theta is infinite if the moments give less than this share of it.
LEAST_MOMENT_SHARE = 0.001


@dataclass(frozen=True)
class GeneFits:
    """Each drawn gene's own theta and intercept, in the drawn cells."""

    genes: np.ndarray
    theta: np.ndarray
    intercept: np.ndarray


def fit_genes(
    counts: Counts, cells: np.ndarray, genes: np.ndarray, drawn: Survey, whole: Survey
) -> GeneFits:
    """`drawn` surveys the given cells, and `whole` all cells of their sample."""
    device, summaries = counts.device, _summarized(counts, cells, genes)
    kernels = device.kernels(_cpu, _cuda)
    mean, variance, depth = drawn.means[genes], drawn.variances[genes], counts.totals[cells].mean()

    intercepts = device.asarray(np.log(mean / depth))
    rough = np.maximum(variance - mean / depth, 0) / mean**2
    kernels.fit_intercepts(device, summaries, device.asarray(rough), intercepts)
    dispersions = device.asarray(np.where(variance > mean, (variance - mean) / mean**2, 0.5))
    kernels.fit_dispersions(device, summaries, intercepts, dispersions)

    own = device.to_host(dispersions)
    trend = dispersion_trend(own, device.to_host(intercepts))
    kernels.fit_intercepts(device, summaries, device.asarray(trend), intercepts)

    mean, variance = whole.means[genes], whole.variances[genes]
    finite = own * mean**2 / (variance - mean) >= LEAST_MOMENT_SHARE
    theta = np.divide(1, own, out=np.full(len(genes), np.inf), where=finite)
    return GeneFits(genes, np.maximum(theta, SMALLEST_THETA), device.to_host(intercepts))


def _summarized(counts: Counts, cells: np.ndarray, genes: np.ndarray) -> Summaries:
    """The cells as weights at a few nodes, so that a step of a fit does not grow with them."""
    nodes = DepthNodes.of(counts.totals[cells], INTERPOLATION_ERROR)

    def drawn_genes(chunk: Chunk, sizes: Array) -> tuple[np.ndarray, np.ndarray]:
        device, xp = chunk.rows.device, chunk.rows.device.xp

        def of_part(part: slice) -> tuple[Array, Array]:
            tile = chunk[part].tile()
            places = xp.flatnonzero((tile != 0) & (tile != 1))
            # A column and a count in one number, so that one sort finds the repeats.
            keys = (places % tile.shape[1] << 32) | tile.ravel()[places].view(np.int32)
            return nodes.polynomials(xp, sizes[part]).T @ tile.astype(np.float64), keys

        products, keys = zip(*device.map(of_part, chunk.parts(np.float64)), strict=True)
        return device.to_host(sum(products)), device.to_host(xp.concatenate(keys))

    view = stored(counts).taking(genes)
    parts = map_sample(counts, cells, view.on_rows(drawn_genes), counts.totals)
    keys, repeats = np.unique(np.concatenate([keys for _, keys in parts]), return_counts=True)
    arrays = (
        nodes.sizes,
        nodes.polynomials(np, counts.totals[cells]).sum(axis=0) @ nodes.to_coefficients,
        np.sum([products for products, _ in parts], axis=0).T @ nodes.to_coefficients,
        keys.astype(np.int32).view(np.float32).astype(np.float64),
        repeats.astype(np.float64),
        np.searchsorted(keys >> 32, np.arange(len(genes) + 1)).astype(np.int64),
    )
    return Summaries._make([*map(counts.device.asarray, arrays), nodes.n_nodes, len(genes)])


def dispersion_trend(dispersions: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A running weighted median along the genes' mean counts, in each run of 500 genes."""
    cuts = np.arange(GENES_PER_TREND, len(levels), GENES_PER_TREND)
    return np.concatenate(list(map(_running, np.split(dispersions, cuts), np.split(levels, cuts))))


def _running(dispersions: np.ndarray, levels: np.ndarray) -> np.ndarray:
    n_genes = len(levels)
    width = min(n_genes, WINDOW)
    weights = np.exp(-0.5 * np.linspace(-3, 3, width) ** 2)
    if width % 2 == 0:  # R then weights the genes as they come, and interpolates
        order = np.argsort(dispersions, kind="stable")
        middles = np.cumsum(weights[order]) - weights[order] / 2
        return np.full(n_genes, np.interp(weights.sum() / 2, middles, dispersions[order]))
    by_level = np.argsort(levels, kind="stable")
    windows = sliding_window_view(dispersions[by_level], width)
    order, rows = np.argsort(windows, axis=1), np.arange(len(windows))
    reached = (np.cumsum(weights[order], axis=1) >= weights.sum() / 2).argmax(axis=1)
    trend = np.empty(n_genes)
    trend[by_level] = np.pad(windows[rows, order[rows, reached]], width // 2, "edge")
    return trend


OUTLIER_SCORE, EPSILON = 10, np.finfo(float).eps
#: The kernel's standard deviation, in Sheather-Jones bandwidths; and its reach, in deviations.
DEVIATION, REACH = 3 * 0.3706506, 4
#: The curves are computed at two genes in each such part of a deviation, and interpolated.
STEPS_PER_DEVIATION = 16
FEWEST_GENES = 2


def regularized(fits: GeneFits, survey: Survey) -> tuple[np.ndarray, np.ndarray]:
    """All columns' theta and intercept as smooth functions of abundance; NaN if not kept."""
    levels = survey.geometric_means
    x, excess = np.log10(levels[fits.genes]), np.log10(1 + levels[fits.genes] / fits.theta)
    support = ~(outliers(x, excess, fits) | survey.poisson[fits.genes])
    require_genes(int(support.sum()))

    theta, intercept = np.full((2, len(levels)), np.nan)
    poisson, others = survey.poisson, survey.kept & ~survey.poisson
    curves = np.stack([excess, fits.intercept])[:, support]
    excess, intercept[others] = _smoothed(x[support], curves, np.log10(levels[others]))
    theta[others], theta[poisson] = levels[others] / np.expm1(np.log(10) * excess), np.inf
    intercept[poisson] = np.log(survey.means[poisson] / survey.means[survey.kept].sum())
    return theta, intercept


def require_genes(n_genes: int) -> None:
    if n_genes < FEWEST_GENES:
        raise InputError(
            f"sctransform learns from genes that {FEWEST_CELLS} or more cells detect and that vary "
            f"more than Poisson counts do. It needs {FEWEST_GENES}, and finds {n_genes}. For so "
            "few cells or genes, use gpunorm.pp.residual_pca."
        )


def outliers(x: np.ndarray, excess: np.ndarray, fits: GeneFits) -> np.ndarray:
    """Genes that are far from those of like abundance, on both of two staggered grids."""
    width = np.ptp(x) * sheather_jones(x) / 2 or 1.0
    values, far = np.stack([excess, fits.intercept]), np.ones((2, len(x)), bool)
    for start in x.min() - 10 * EPSILON - np.array([0, width / 2]):
        bins = np.ceil((x - start) / width)
        for number in np.unique(bins):
            own = values[:, members := bins == number]
            distances = np.abs(own - np.median(own, axis=1, keepdims=True))
            spread = 1.4826 * np.median(distances, axis=1, keepdims=True) + EPSILON
            far[:, members] &= distances > OUTLIER_SCORE * spread
    return far.any(axis=0) | np.isinf(fits.theta)


def _smoothed(x: np.ndarray, curves: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    """Gaussian kernel regression. Out of all genes' reach, it takes the nearest one's value."""
    deviation, wanted = DEVIATION * sheather_jones(x), np.clip(wanted, x.min(), x.max())
    points = np.unique(wanted)
    is_new = np.diff(np.floor(points * STEPS_PER_DEVIATION / deviation)) > 0
    points = points[np.append(True, is_new) | np.append(is_new, True)]

    found = np.empty((len(curves), len(points)))
    for part in slices_of(len(points), 32):
        squares = ((x[:, None] - points[part]) / deviation) ** 2
        nearest = squares.min(axis=0)
        weights = np.exp(np.maximum(nearest - squares, -2 * REACH**2) / 2)
        weights *= squares <= np.maximum(nearest, REACH**2)
        found[:, part] = curves @ weights / weights.sum(axis=0)
    return [np.interp(wanted, points, curve) for curve in found]


class SctransformPCA(PCAFit):
    """The fit of `gpunorm.pp.sctransform`, as `load_fit` returns it.

    Its batches are the samples or, with one sample, the labels that were regressed out.
    """

    kind = "sctransform"


def fit_pca(
    counts: Counts,
    samples: Labels,
    models: SampleModels,
    variable: np.ndarray,
    n_comps: int | None,
    regressors: Regressors | None,
    rng: np.random.Generator,
) -> SctransformPCA:
    """The PCA of those `variable` genes that every sample keeps."""
    genes = np.sort(variable[~np.isnan(models.theta[:, variable]).any(axis=0)])
    if not len(genes):
        raise InputError(
            f"None of the {len(variable):,} variable genes is detected in 5 cells of every sample "
            "of `batch`. Drop the smallest samples, or raise `n_top_genes`."
        )
    values, apart = models.residuals(counts, samples.codes).taking(genes), len(samples.names) > 1
    values = restricted_view(values, genes)
    design = regressors or Regressors.none(counts.n_cells)
    design = _within(samples, design) if apart else design
    if regressors is not None:
        values = (regressed_apart if apart else regressed)(values, design.values, design.groups)
    found = components_of(values, n_comps, rng)

    n_cells = np.bincount(design.groups.codes)
    sample_of_batch = np.arange(len(n_cells)) * apart
    tables = 1 / models.theta[:, genes], models.intercept[:, genes], models.centres[:, genes]
    averaged = (with_average(table[sample_of_batch], n_cells) for table in (*tables, models.floors))
    dispersions, intercept, centres, floors = averaged
    with np.errstate(divide="ignore"):
        residuals = Residuals.of(1 / dispersions, intercept, floors, models.clip)
    residuals = replace(residuals, columns=columns_of(genes, counts.n_genes), centres=centres)
    model = Projection.of(counts, Sizes(models.gene_shares), found, transform=residuals)
    return SctransformPCA.of(found, genes, model.regressed_as(values, design, apart))


def _within(samples: Labels, design: Regressors) -> Regressors:
    """The design with the samples as its groups, and its former groups as indicators."""
    codes, labels = design.groups.codes, design.groups.names
    values = np.column_stack([design.values, codes[:, None] == np.arange(1, len(labels))])
    names = [*design.names, *(f"{design.grouping}={label}" for label in labels[1:])]
    return Regressors(values, names, samples, None)
