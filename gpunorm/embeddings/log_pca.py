"""The PCA of log values, which may be regressed, scaled and clipped; and new cells' place in it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.embeddings.fit import Model, NewCells, Sizes, StoredFit, linear_scores
from gpunorm.matrix import Counts, Matrix, View
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.scaling import Scaled, divided
from gpunorm.matrix.subset import restricted_view
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import Affine, Regressors, regressed, scaled, shifted, standardized


@dataclass(frozen=True, kw_only=True)
class LogProjection(Model):
    """A value is (log(1 + count / divisor) + covariates @ slopes + intercept) * scale, clipped."""

    gene_columns: np.ndarray
    #: A cell's divisor for each unit of its size.
    divisor_per_size: float
    #: The covariates have their means taken off.
    covariate_names: list[str]
    covariate_means: np.ndarray
    slopes: np.ndarray
    #: A row for each batch, and a last one of their average.
    intercepts: np.ndarray
    batches: np.ndarray | None
    scales: np.ndarray
    limit: float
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
        counts, n_batches = cells.counts, len(self.intercepts)
        logs = divided(counts, cells.sizes * self.divisor_per_size, log=True)
        genes = np.zeros(len(self.mean), np.intp)  # any will do for a column that was not measured
        genes[cells.columns[cells.columns >= 0]] = np.flatnonzero(cells.columns >= 0)
        columns = counts.device.asarray(cells.columns)
        logs = replace(logs, transform=Scaled(genes, columns, log=True))

        covariates = cells.regressed(self.covariate_names) - self.covariate_means
        terms = np.column_stack([covariates, np.ones(counts.n_cells)])
        coefficients = np.array([np.vstack([self.slopes, each]) for each in self.intercepts])
        values = shifted(logs, coefficients, terms, cells.batches)
        values = scaled(
            values, np.tile(self.scales, (n_batches, 1)), np.full(n_batches, self.limit)
        )
        return linear_scores(cells, values, self.loadings, self.mean)


@dataclass(frozen=True)
class LogPCA(StoredFit):
    """The fit of `gpunorm.pp.log_pca`, as `load_fit` returns it."""

    #: Cells x components, centred.
    scores: np.ndarray
    #: Chosen genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: Of the scores, one a component.
    variance: np.ndarray
    #: The share of the total variance of the chosen genes' values.
    variance_ratio: np.ndarray
    #: The chosen genes' column numbers.
    genes: np.ndarray
    _model: LogProjection | None = field(repr=False)
    kind = "log_pca"

    @property
    def model(self) -> LogProjection:
        if self._model is None:
            raise InputError(
                "The fitted method does more than divide by size factors, and cannot be applied to "
                "new cells. Embed the reference with size factors, or with gpunorm.pp.embed."
            )
        return self._model

    @on_gpu_of_data
    def transform(
        self,
        X: Matrix,
        *,
        size_factors: Any = None,
        batch: Any = None,
        covariates: Any = None,
        device: DeviceLike = "auto",
    ) -> np.ndarray:
        """The scores of new cells. Each depends on its own counts alone.

        Parameters
        ----------
        X
            Raw counts, with the columns of the fitted matrix.
        size_factors
            Give them unless the fit used the cells' totals, and on the fit's scale.
        batch, covariates
            The labels and the numbers that the fit regressed out, if any. A new batch is taken to
            be the fitted ones' average.
        device
            `"auto"`, `"cpu"` or `"cuda"`.

        Examples
        --------
        >>> import gpunorm as gn
        >>> adata = gn.simulate(n_cells=200, n_genes=500)
        >>> gn.pp.log_pca(adata, 3)
        >>> gn.load_fit(adata).transform(adata.X[:5]).shape
        (5, 3)
        """
        return self.model.transform(X, device, size_factors, batch, covariates)


def fit_log_pca(
    counts: Counts,
    logs: View,
    genes: np.ndarray,
    n_comps: int | None,
    *,
    size_factors: np.ndarray | None,
    regressors: Regressors | None,
    limit: float | None,
    rng: np.random.Generator,
) -> LogPCA:
    """`logs` has all genes. Without a `limit`, which may be infinite, they are not scaled."""
    values = logs.taking(genes)
    if isinstance(logs.transform, Scaled):  # other methods may read a cell's other genes
        values = restricted_view(values, genes)
    if regressors is not None:
        values = regressed(values, regressors.values, regressors.groups)
    if limit is not None:
        values = standardized(values, limit).values
    found, model = components_of(values, n_comps, rng), None
    if isinstance(logs.transform, Scaled):
        sizes = counts.totals if size_factors is None else size_factors
        largest = np.argmax(sizes)
        model = LogProjection(
            genes_in_totals=counts.genes,
            with_size_factors=size_factors is not None,
            sizes=Sizes.of(counts, size_factors),
            gene_columns=columns_of(genes, counts.n_genes),
            divisor_per_size=float(1 / (logs.per_cell[0][largest] * sizes[largest])),
            limit=np.inf if limit is None else limit,
            mean=found.mean,
            loadings=found.loadings,
            **_shifts_and_scales(values, regressors or Regressors.none(counts.n_cells)),
        )
    return LogPCA(found.scores, found.loadings, found.variance, found.variance_ratio, genes, model)


def _shifts_and_scales(values: View, regressors: Regressors) -> dict[str, Any]:
    """Those of the fitted view, in terms of the covariates as they were given."""
    if not isinstance(values.transform, Affine):
        values = shifted(values, np.zeros((1, 1, values.shape[1])))
    affine = values.transform
    assert isinstance(affine, Affine)
    coefficients, (terms, codes) = values.device.to_host(affine.coefficients), values.per_cell[-2:]
    means, sizes = regressors.values.mean(axis=0), np.bincount(codes)
    covariates, in_batch = regressors.values - means, np.zeros((len(sizes), len(means)))
    np.add.at(in_batch, codes, covariates / sizes[codes, None])
    spreads = np.where(np.ptp(covariates, axis=0) > 0, covariates.std(axis=0), np.inf)
    within = (covariates - in_batch[codes]) / spreads
    slopes = (
        np.linalg.lstsq(within, terms[:, :-1], 1e-7)[0] / spreads[:, None] @ coefficients[0, :-1]
    )
    intercepts = coefficients[:, -1] - in_batch @ slopes
    return {
        "covariate_names": regressors.names,
        "covariate_means": means,
        "slopes": slopes,
        "intercepts": np.vstack([intercepts, np.average(intercepts, 0, sizes)]),
        "batches": None if regressors.grouping is None else regressors.groups.names,
        "scales": values.device.to_host(affine.scales)[0],
    }
