"""Places new cells by a fitted sctransform."""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.matrix import View
from gpunorm.models.sctransform.residuals import Residuals, parameters_of
from gpunorm.stats.affine import shifted
from gpunorm.stats.model import Model, NewCells, linear_scores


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
