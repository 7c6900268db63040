"""Places new cells by a fitted sctransform."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import on_host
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
        covariates = self._covariates(cells.covariates, cells.counts.n_cells)
        terms = np.column_stack([covariates, np.ones(len(covariates))])
        values = shifted(values, self.shifts, terms, cells.batches)
        return linear_scores(cells, values, self.loadings, self.mean)

    def _covariates(self, given: Any, n_cells: int) -> np.ndarray:
        names = self.covariate_names
        if hasattr(given, "columns") and set(names) <= set(given.columns):
            given = given[names]
        values = np.empty((n_cells, 0)) if given is None else on_host(given)
        values = values[:, None] if values.ndim == 1 else values
        if values.shape != (n_cells, len(names)) or not np.isfinite(values.astype(float)).all():
            raise InputError(
                "`covariates` must have a finite number for each cell, of those that were "
                f"regressed out: {listed(names)}."
            )
        return values.astype(float) - self.covariate_means
