"""Places new cells by a fitted residual PCA."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.matrix import Counts, View
from gpunorm.models.residuals.model import NullModel, null_model
from gpunorm.stats.batches import as_batches
from gpunorm.stats.model import Model, NewCells, Sizes, linear_scores
from gpunorm.stats.pca import Components
from gpunorm.stats.sizes import cell_sizes


@dataclass(frozen=True, kw_only=True)
class ResidualProjection(Model):
    #: These are as in `NullModel`.
    family: str
    pearson: bool
    theta: float
    clip: float
    gene_columns: np.ndarray
    #: A row for each batch, and a last one of all cells; and likewise, the trials for each unit of
    #: a cell's size.
    shares: np.ndarray
    trials: np.ndarray
    batches: np.ndarray | None
    mean: np.ndarray
    loadings: np.ndarray
    metric = "cosine"  # since residuals grow with depth

    @classmethod
    def of(
        cls, counts: Counts, residuals: View, found: Components, batch: Any, size_factors: Any
    ) -> "ResidualProjection":
        model = residuals.transform
        assert isinstance(model, NullModel)
        given, (trials, codes) = cell_sizes(counts, size_factors), residuals.per_cell
        shares, in_batch = counts.device.to_host(model.shares), np.bincount(codes, trials)
        per_size = np.append(in_batch, in_batch.sum()) / np.maximum(
            np.append(np.bincount(codes, given), given.sum()), np.finfo(float).tiny
        )
        return cls(
            genes_in_totals=counts.genes,
            with_size_factors=size_factors is not None,
            sizes=Sizes.of(counts, None if size_factors is None else given),
            family=model.family,
            pearson=model.pearson,
            theta=model.theta,
            clip=model.clip,
            gene_columns=counts.device.to_host(model.columns),
            shares=np.vstack([shares, np.average(shares, axis=0, weights=in_batch)]),
            trials=per_size,
            batches=None if batch is None else as_batches(batch, counts.n_cells).names,
            mean=found.mean,
            loadings=found.loadings,
        )

    @property
    def columns(self) -> np.ndarray:
        return self.gene_columns

    @property
    def batch_names(self) -> np.ndarray | None:
        return self.batches

    def scores(self, cells: NewCells) -> np.ndarray:
        model = null_model(self.family, self.pearson, self.theta, self.clip, self.shares)
        trials = cells.sizes * self.trials[cells.batches]
        residuals = model.view(cells.counts, cells.columns, trials, cells.batches)
        return linear_scores(cells, residuals, self.loadings, self.mean)
