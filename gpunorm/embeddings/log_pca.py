"""The PCA of log values, which may be regressed, scaled and clipped; and new cells' place in it."""

from dataclasses import replace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array
from gpunorm.embeddings.fit import PCAFit, Placeable, Projection, Sizes
from gpunorm.embeddings.tfidf import TfIdf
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
    if isinstance(values.transform, TfIdf):
        if regressors is not None or limit is not None:
            raise InputError(
                "LSI neither scales nor regresses. Leave out `scale` and `regress_out`."
            )
        return _lsi(counts, values, genes, n_comps, rng)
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


def _lsi(
    counts: Counts, values: View, genes: np.ndarray, n_comps: int | None, rng: np.random.Generator
) -> LogPCA:
    """The truncated SVD of the uncentred values, with standardized scores."""
    found = components_of(values, n_comps, rng, centre=False)
    centre, spread = found.scores.mean(axis=0, dtype=float), found.scores.std(axis=0, dtype=float)
    # Cells that are all alike have components of nothing but rounding.
    shrinkage = np.divide(1, spread, out=0 * spread, where=spread > 1e-5 * np.abs(centre).max())
    scores = ((found.scores - centre) * shrinkage).astype(np.float32)
    fields = {"transform": values.transform, "shrinkage": shrinkage}
    model = Projection.of(counts, Sizes.of(counts, None), found, **fields)
    return LogPCA.of(replace(found, scores=scores), genes, model)


class LogValues(Scaled, Placeable):
    """log(1 + count / size)"""

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        transform = replace(self, genes=self.genes_of(columns), columns=columns)
        return replace(divided(counts, sizes, log=True), transform=transform)
