"""Fits sctransform's model to each sample."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import CellOption, Labels, Seed, as_count, as_generator
from gpunorm.matrix import Counts, View
from gpunorm.models.sctransform.corrected import Corrected
from gpunorm.models.sctransform.drawing import RandomDraws
from gpunorm.models.sctransform.gene_fits import fit_genes
from gpunorm.models.sctransform.moments import residual_moments
from gpunorm.models.sctransform.ranking import median_of_samples
from gpunorm.models.sctransform.regularizing import regularized, require_genes
from gpunorm.models.sctransform.residuals import Residuals, parameters_of
from gpunorm.models.sctransform.survey import Survey, survey_cells, survey_samples, variance_floor
from gpunorm.stats.batches import as_batches
from gpunorm.stats.fit import InUns, InVar, ValueFit
from gpunorm.stats.sizes import cells_with_counts

N_CELLS, N_GENES = 5000, 2000
#: Residuals are clipped to sqrt(cells / this).
CELLS_PER_CLIP = 30
NO_FLOOR = 1e-30


@dataclass(frozen=True)
class SampleModels:
    """On the host."""

    #: Samples x all columns, with NaN for a gene that the sample drops.
    theta: np.ndarray
    intercept: np.ndarray
    #: Of residuals that are clipped to the root of the sample's number of cells.
    residual_variance: np.ndarray
    #: The means of those that are clipped to `clip`; 0 for dropped genes.
    centres: np.ndarray
    #: Each sample's least variance.
    floors: np.ndarray
    clip: float
    #: Each column's share of all counts that are in the totals.
    gene_shares: np.ndarray

    def residuals(self, counts: Counts, samples: np.ndarray) -> View:
        """Clipped, and centred in each sample: Seurat's `scale.data`, for all columns."""
        transform = self._transform(counts, self.floors, self.clip, self.centres)
        return View(counts, transform, (counts.totals, samples))

    def corrected(self, counts: Counts, samples: np.ndarray) -> View:
        """Several samples come to the shallowest one's depth, as by `PrepSCTFindMarkers`."""
        totals = [counts.totals[own] for own in _members(counts, samples)]
        floors, total = self.floors, np.exp(np.median(np.log(totals[0])))
        if len(totals) > 1:
            floors, total = np.full(len(totals), NO_FLOOR), min(map(np.median, totals))
        residuals = self._transform(counts, floors, np.inf, np.zeros_like(self.centres))
        return View(counts, Corrected(residuals, float(total)), (counts.totals, samples))

    def _transform(
        self, counts: Counts, floors: np.ndarray, clip: float, centres: np.ndarray
    ) -> Residuals:
        clips = np.full(len(floors), clip)
        model = parameters_of(counts.device, self.theta, self.intercept, floors, clips)
        return Residuals.of(counts.device, model, centres)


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


def random_draws(n_cells: int, n_genes: int, rng: Seed) -> RandomDraws:
    limits = as_count(n_cells, "n_cells", 5), as_count(n_genes, "n_genes", 2)
    return RandomDraws(*limits, int(as_generator(rng).integers(2**63)))


def fit_samples(counts: Counts, samples: Labels, draws: RandomDraws) -> SampleModels:
    cells_with_counts(counts, get_factors=False)
    members = _members(counts, samples.codes)
    n_cells, found = np.array([len(own) for own in members]), []
    surveys = survey_samples(counts, samples, np.maximum(n_cells, 1))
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
    model = parameters_of(counts.device, theta, intercept, floors, np.sqrt(n_cells))
    clip, dropped = float(np.sqrt(n_cells.sum() / CELLS_PER_CLIP)), np.isnan(theta)
    moments = residual_moments(counts, samples, members, model, clip)
    variances = np.where(dropped, np.nan, moments.variances)
    centres = np.where(dropped, 0, moments.centres)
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


def _members(counts: Counts, samples: np.ndarray) -> list[np.ndarray]:
    """Each sample's cells with counts."""
    groups = np.split(np.argsort(samples, kind="stable"), np.cumsum(np.bincount(samples))[:-1])
    return [own[counts.totals[own] > 0] for own in groups]
