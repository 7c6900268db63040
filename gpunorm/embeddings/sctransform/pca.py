"""The PCA of the variable genes' residuals, with what it takes to place new cells."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.embeddings.fit import Model, NewCells, Sizes, StoredFit, linear_scores
from gpunorm.embeddings.sctransform.fit import SampleModels
from gpunorm.embeddings.sctransform.residuals import Residuals, parameters_of
from gpunorm.matrix import Counts, Matrix, View
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.subset import restricted_view
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import (
    LEAST_NEW_SHARE,
    Affine,
    Regressors,
    regressed,
    regressed_apart,
    shifted,
)

# Places new cells by a fitted sctransform.


@dataclass(frozen=True, kw_only=True)
class SctProjection(Model):
    """A value is the clipped residual - centre + covariates @ slopes + offset.

    The tables have a row for each batch, and a last one of their average. The batches are the
    samples or, with one sample, the labels that were regressed out.
    """

    gene_columns: np.ndarray
    theta: np.ndarray
    intercept: np.ndarray
    floors: np.ndarray
    clip: float
    centres: np.ndarray
    batches: np.ndarray | None
    #: The covariates have their means taken off.
    covariate_names: list[str]
    covariate_means: np.ndarray
    #: Batches x (covariates + 1) x columns: the slopes, and then the offset.
    shifts: np.ndarray
    mean: np.ndarray
    loadings: np.ndarray

    @property
    def columns(self) -> np.ndarray:
        return self.gene_columns

    @property
    def batch_names(self) -> np.ndarray | None:
        return self.batches

    @property
    def covariates(self) -> list[str]:
        return self.covariate_names

    def scores(self, cells: NewCells) -> np.ndarray:
        device, clips = cells.counts.device, np.full(len(self.floors), self.clip)
        model = parameters_of(device, self.theta, self.intercept, self.floors, clips)
        residuals = Residuals.of(device, model, self.centres)
        layout = residuals.layout._replace(columns=device.asarray(cells.columns, np.int32))
        values = View(cells.counts, replace(residuals, layout=layout), (cells.sizes, cells.batches))
        covariates = cells.regressed(self.covariate_names) - self.covariate_means
        terms = np.column_stack([covariates, np.ones(len(covariates))])
        values = shifted(values, self.shifts, terms, cells.batches)
        return linear_scores(cells, values, self.loadings, self.mean)


@dataclass(frozen=True)
class SctransformPCA(StoredFit):
    """The fit of `gpunorm.pp.sctransform`, as `load_fit` returns it."""

    #: Cells x components, centred.
    scores: np.ndarray
    #: Used genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: Of the scores, one a component.
    variance: np.ndarray
    #: The share of the total variance of the used genes' residuals.
    variance_ratio: np.ndarray
    #: The used genes' column numbers.
    genes: np.ndarray
    _model: SctProjection = field(repr=False)
    kind = "sctransform"

    @property
    def model(self) -> SctProjection:
        return self._model

    @on_gpu_of_data
    def transform(
        self, X: Matrix, *, batch: Any = None, covariates: Any = None, device: DeviceLike = "auto"
    ) -> np.ndarray:
        """The scores of new cells. Each depends on its own counts alone.

        Parameters
        ----------
        X
            Raw counts, with the columns of the fitted matrix.
        batch
            Needed if the fit had several samples or, with one, regressed out labels. A new batch
            gets the average of the fitted ones' parameters.
        covariates
            What else the fit regressed out, in the order of `.model.covariates`.
        device
            `"auto"`, `"cpu"` or `"cuda"`.

        Examples
        --------
        >>> import gpunorm as gn
        >>> adata = gn.simulate(n_cells=200, n_genes=500)
        >>> gn.pp.sctransform(adata, n_comps=3)
        >>> gn.load_fit(adata).transform(adata.X[:5]).shape
        (5, 3)
        """
        return self.model.transform(X, device, None, batch, covariates)


def fit_pca(
    counts: Counts,
    samples: Labels,
    models: SampleModels,
    variable: np.ndarray,
    n_comps: int | None,
    regressors: Regressors | None,
    rng: np.random.Generator,
) -> SctransformPCA:
    """Of those `variable` genes that every sample keeps."""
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
    of_batch = np.arange(len(n_cells)) * apart

    def with_average(table: np.ndarray) -> np.ndarray:
        return np.concatenate([table, np.average(table, 0, n_cells)[None]])

    with np.errstate(divide="ignore"):
        theta = 1 / with_average(1 / models.theta[:, genes][of_batch])
    model = SctProjection(
        genes_in_totals=counts.genes,
        with_size_factors=False,
        sizes=Sizes(models.gene_shares),
        gene_columns=columns_of(genes, counts.n_genes),
        theta=theta,
        intercept=with_average(models.intercept[:, genes][of_batch]),
        floors=with_average(models.floors[of_batch]),
        clip=models.clip,
        centres=with_average(models.centres[:, genes][of_batch]),
        batches=design.groups.names if apart or design.grouping else None,
        covariate_names=design.names,
        covariate_means=design.values.mean(axis=0),
        shifts=with_average(_shifts(values, design, samples.codes, of_batch)),
        mean=found.mean,
        loadings=found.loadings,
    )
    summary = found.scores, found.loadings, found.variance, found.variance_ratio
    return SctransformPCA(*summary, genes, model)


def _within(samples: Labels, design: Regressors) -> Regressors:
    """The samples become the groups, and the former groups indicators."""
    codes, labels = design.groups.codes, design.groups.names
    values = np.column_stack([design.values, codes[:, None] == np.arange(1, len(labels))])
    names = [*design.names, *(f"{design.grouping}={label}" for label in labels[1:])]
    return Regressors(values, names, samples, None)


def _shifts(
    values: View, design: Regressors, samples: np.ndarray, of_batch: np.ndarray
) -> np.ndarray:
    """Those of the fitted view, in terms of the covariates as they were given."""
    shifts = np.zeros((len(of_batch), len(design.names) + 1, values.shape[1]))
    if not isinstance(values.transform, Affine):
        return shifts
    coefficients = values.device.to_host(values.transform.coefficients)
    terms, codes = values.per_cell[-2:]
    covariates = design.values - design.values.mean(axis=0)
    in_batch = np.zeros((len(of_batch), len(design.names)))
    np.add.at(in_batch, codes, covariates / np.bincount(codes)[codes, None])
    for sample in np.unique(of_batch):
        cells, batches = samples == sample, of_batch == sample
        own = covariates[cells]
        spreads = np.where(np.ptp(own, axis=0) > 0, own.std(axis=0), np.inf)
        within = (own - in_batch[codes[cells]]) / spreads
        mixing = np.linalg.lstsq(within, terms[cells, :-1], LEAST_NEW_SHARE)[0] / spreads[:, None]
        shifts[batches, :-1] = mixing @ coefficients[batches, :-1]
    shifts[:, -1] = coefficients[:, -1] - (in_batch[:, None] @ shifts[:, :-1])[:, 0]
    return shifts
