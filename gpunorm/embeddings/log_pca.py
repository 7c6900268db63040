"""The PCA of log values, which may be regressed, scaled and clipped; and new cells' place in it."""

from dataclasses import replace

import numpy as np

from gpunorm.device import Array
from gpunorm.embeddings.fit import PCAFit, Placeable, Projection, Sizes
from gpunorm.matrix import Counts, View
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.scaling import Scaled, divided
from gpunorm.matrix.subset import restricted_view
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import Regressors, regressed, standardized


class LogPCA(PCAFit):
    """The fit of `gpunorm.pp.log_pca`, as `load_fit` returns it."""

    kind = "log_pca"
    without_model = (
        "The fitted method does more than divide by size factors, and cannot be applied to new "
        "cells. Embed the reference with size factors, or with gpunorm.pp.embed."
    )


def fit_log_pca(
    counts: Counts,
    logs: View,
    genes: np.ndarray,
    n_comps: int | None,
    size_factors: np.ndarray | None,
    regressors: Regressors | None,
    limit: float | None,
    rng: np.random.Generator,
) -> LogPCA:
    """The PCA of `genes` in `logs`, which are scaled given any `limit`, even an infinite one."""
    values = logs.taking(genes)
    if isinstance(logs.transform, Scaled):  # other methods may read a cell's other genes
        values = restricted_view(values, genes)
    if regressors is not None:
        values = regressed(values, regressors.values, regressors.groups)
    if limit is not None:
        values = standardized(values, limit).values
    found = components_of(values, n_comps, rng)
    if not isinstance(logs.transform, Scaled):
        return LogPCA.of(found, genes, None)

    sizes = counts.totals if size_factors is None else size_factors
    divisor_per_size = 1 / (logs.per_cell[0][largest := np.argmax(sizes)] * sizes[largest])
    transform = LogValues(genes, columns_of(genes, counts.n_genes), log=True)
    model = Projection.of(counts, Sizes.of(counts, size_factors), found, transform=transform)
    model = model.regressed_as(values, regressors or Regressors.none(counts.n_cells))
    return LogPCA.of(found, genes, replace(model, size_scales=np.array([divisor_per_size])))


class LogValues(Scaled, Placeable):
    """log(1 + count / size)"""

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        genes = np.zeros(self.width, np.intp)  # any will do for a column that was not measured
        genes[columns[columns >= 0]] = np.flatnonzero(columns >= 0)
        transform = replace(self, genes=genes, columns=columns)
        return replace(divided(counts, sizes, log=True), transform=transform)
